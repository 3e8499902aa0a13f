import logging

import numpy as np
import pytest

import toolkit
from tests import tiny
from tests.marks import without_vnni
from toolkit.backends import BACKENDS, Settings
from toolkit.backends.checks import loading
from toolkit.backends.checks.parity import Case, deviation, read_cases, write_cases
from toolkit.bundle import seal
from toolkit.errors import SystemFault


def skewed(bundle, folder, factor):
    bundle.copy_files(folder)
    cases = read_cases(bundle.path)
    write_cases(folder, [Case(c.inputs, {"logits": c.outputs["logits"] * factor}) for c in cases])
    return seal(folder, bundle.info)


def test_float_is_refused_past_its_tolerance(text_bundle, tmp_path):
    assert toolkit.load(skewed(text_bundle, tmp_path / "near", 1.0001).path).variant == "float"
    with pytest.raises(SystemFault, match=r"wrong answers.*tolerance is 0\.01"):
        toolkit.load(skewed(text_bundle, tmp_path / "far", 1.1).path)


def test_the_parity_check_runs_once_for_each_kind_of_cpu(text_bundle, home, monkeypatch):
    checks, real = [], loading.run_parity_check
    monkeypatch.setattr(loading, "run_parity_check", lambda *a: checks.append(1) or real(*a))
    toolkit.load(text_bundle.path)
    toolkit.load(text_bundle.path)
    assert len(checks) == 1
    monkeypatch.setattr(loading, "detect", lambda: toolkit.detect("zen5"))
    toolkit.load(text_bundle.path)
    assert len(checks) == 2


@without_vnni
def test_a_model_that_overflows_here_is_refused_by_every_command(tmp_path, cli):
    path = tiny.save(tiny.overflowing_net(), tmp_path / "wide.onnx")
    with pytest.raises(SystemFault, match="8-bit weights overflow"):
        toolkit.load(path)
    cli("bench", path).refused(3, "wrong answers")


@without_vnni
def test_a_bundle_for_vnni_runs_exactly_or_not_at_all(tmp_path, caplog):
    path = tiny.save(tiny.dense(np.ones((256, 16))), tmp_path / "ones.onnx")
    got, x = toolkit.get(path, variant="int8", target="zen4"), np.ones((2, 256), np.float32)
    assert tiny.bare_run(got.model_file, {"x": x}).max() < 200
    with caplog.at_level(logging.WARNING):
        np.testing.assert_allclose(toolkit.load(got.path).infer({"x": x})["y"], 256, rtol=1e-5)
    assert "slower kernels" in caplog.text
    with pytest.raises(SystemFault, match="could overflow on openvino"):
        loading.open_checked(got.bundle, BACKENDS["openvino"], Settings(1))


@pytest.mark.parametrize(
    ("got", "expected"),
    [([1, 3], 0), ([2, 4], 1), ([1, np.nan], np.inf), ([1, 3, 5], np.inf)],
)
def test_deviation(got, expected):
    want, got = ([Case({}, {"y": np.array(values, float)})] for values in ([1, 3], got))
    assert deviation(want, got) == expected
