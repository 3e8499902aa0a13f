"""Each technique on a model that is treated as too large for one file, against the same in one."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests import redundant, ruined, tiny
from toolkit.bundle import Target, open_bundle
from toolkit.compression import jobs
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.jobs import PositionSettings, PruneSettings, QuantizeSettings
from toolkit.convert.describe import Description
from toolkit.convert.onnx.jobs import import_onnx
from toolkit.graph import storage

PLAIN = QuantizeSettings(Target(name="any"))
STATIC = replace(PLAIN, method="static")


def encoder(_):
    return redundant.encoder(), redundant.encode(redundant.sentences(40, 1))


def residual_net(_):
    return redundant.residual_net(), {"photo": redundant.photos(40, 1)}


def spectrogram(folder):
    return onnx.load(ruined.spectrogram(folder)), {"x": ruined.sounds(100, 0)}


def without_data(source, folder, _):
    return jobs.quantize(source, folder, PLAIN, None)


def repaired(source, folder, calibration):
    made = jobs.quantize(source, folder, PLAIN, calibration)
    assert made.info.quantization.check.repairs
    return made


def pruned_int8(source, folder, calibration):
    cuts = jobs.analyze_pruning(source, calibration).cuts(0.2)
    return jobs.prune(source, folder, PruneSettings(cuts, STATIC), calibration)


def smaller_image(source, folder, _):
    return jobs.reduce_positions(source, folder, PositionSettings(0.3, source.model_path))


@pytest.mark.parametrize(
    ("build", "technique"),
    [
        (encoder, without_data),
        (encoder, pruned_int8),
        (residual_net, pruned_int8),
        (residual_net, smaller_image),
        (spectrogram, repaired),
    ],
)
def test_external_weights_give_the_same_model(tmp_path, monkeypatch, build, technique):
    model, inputs = build(tmp_path)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    np.savez(data := tmp_path / "inputs.npz", **inputs)
    calibration = Calibration(data, len(next(iter(inputs.values()))))

    def make(name):
        (folder := tmp_path / name / "float").mkdir(parents=True)
        source = import_onnx(path, folder, Description(), "float")
        return open_bundle(technique(source, folder.with_name("changed"), calibration).path)

    single = make("single")
    monkeypatch.setattr(storage, "MAX_SINGLE_FILE_BYTES", 0)
    external = make("external")
    assert external.info.files.keys() - single.info.files.keys() == {"model.onnx.data"}
    found, want = (tiny.bare_run(own.model_path, inputs) for own in (external, single))
    np.testing.assert_array_equal(found, want)


def test_a_command_can_name_the_jobs_without_importing_onnx():
    modules = "toolkit.compression.jobs, toolkit.convert.onnx.jobs"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('onnx' in sys.modules)"],
        check=True,
    )
