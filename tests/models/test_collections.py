"""Folders and zips of models, and folders of manifests."""

import os
import shutil
import zipfile

import pytest

import toolkit
from tests import tiny
from tests.tuning.timings import AMPLE_BUDGET, brief_timings, without_search
from toolkit import progress
from toolkit.errors import InputError
from toolkit.models.archives import write_output
from toolkit.models.sources import zips
from toolkit.models.sources.model_files import models_at


@pytest.fixture
def folder(colours, tmp_path):
    (tmp_path / "models/deep").mkdir(parents=True)
    shutil.copy(colours.model, tmp_path / "models/net.onnx")
    small = tmp_path / "models/deep/small.onnx"
    toolkit.get(
        colours.model, variant="int8", calibration=colours.data, output=small, **colours.description
    )
    return tmp_path / "models"


@pytest.mark.parametrize("packed", [False, True])
def test_several_models_become_variants_and_int8_is_left_alone(folder, colours, packed):
    model = shutil.make_archive(folder, "zip", folder) if packed else folder
    result = toolkit.evaluate(model, colours.data, variant="float,int8", **colours.description)
    assert [(row.variant, row.value) for row in result.rows] == [("float", 90), ("int8", 90)]
    given = toolkit.get(model, variant="int8")
    assert given.bundle.info.quantization.recipe == "quantized elsewhere"
    assert given.model_file.read_bytes() == (folder / "deep/small.onnx").read_bytes()


def test_tune_scores_and_times_a_variant_that_came_with_the_model(folder, colours):
    options = {"budget": AMPLE_BUDGET, "backend": "onnxruntime", **colours.description}
    with without_search(), brief_timings():
        result = toolkit.tune(folder, colours.data, **options)
    rows = [row for row in result.candidates if row.variant == "int8"]
    assert {row.name for row in rows} == {"int8 as given"}
    assert rows[0].search.agreement == 100
    assert rows[0].throughput > 0
    assert rows[0].control is not None


def test_models_that_are_not_variants_are_all_benchmarked_and_get_lists_them(folder):
    shutil.copy(folder / "net.onnx", folder / "other.onnx")
    rows = toolkit.bench(folder, duration=0.1).rows
    assert sorted(row.model for row in rows) == ["deep/small.onnx", "net.onnx", "other.onnx"]
    with pytest.raises(InputError, match=r"net\.onnx, other\.onnx"):
        toolkit.get(folder)


@pytest.mark.parametrize(
    "name", ["../outside.onnx", "/outside.onnx", "a/../../outside.onnx", "..\\outside.onnx"]
)
def test_a_zip_cannot_write_outside_its_folder(colours, home, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "sly.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), colours.model.read_bytes())
    with pytest.raises(InputError, match="outside its folder"):
        toolkit.get(tmp_path / "sly.zip")
    assert not list(tmp_path.rglob("*outside*"))


def test_a_zip_cannot_unpack_past_the_limit(home, tmp_path, monkeypatch):
    monkeypatch.setattr(zips, "MAX_ZIP_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.onnx", bytes(1001))
    with pytest.raises(InputError, match="over the limit"):
        toolkit.get(tmp_path / "big.zip")
    assert not list(home.rglob("*.onnx"))


def test_the_weights_in_a_torch_file_do_not_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(zips, "MAX_ZIP_BYTES", 1000)

    def script_with(large_member):
        with zipfile.ZipFile(path := tmp_path / "net.pt", "w") as archive:
            archive.writestr("net/constants.pkl", b"")
            archive.writestr(large_member, bytes(1001))
        return path

    (found,) = models_at(script_with("net/data/0"), tmp_path)
    assert (found.format, found.variant) == ("torch", "float")
    with pytest.raises(InputError, match="over the limit"):
        models_at(script_with("net/code/net.py"), tmp_path)


def test_writing_a_zip_that_is_too_large_to_read_back_warns(colour_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "warn", (warnings := []).append)
    write_output(colour_bundle, tmp_path / "fits.zip")
    monkeypatch.setattr(zips, "MAX_ZIP_BYTES", 1000)
    write_output(colour_bundle, tmp_path / "large.zip")
    (warning,) = warnings
    assert "large.zip is larger than" in warning


def test_an_unknown_operator_is_named(tmp_path):
    model = tiny.build([tiny.node("Frobnicate", ["x"], ["y"])], {"x": [1, 2]}, {"y": [1, 2]}, {})
    with pytest.raises(InputError, match="operator Frobnicate"):
        toolkit.get(tiny.save(model, tmp_path / "odd.onnx"))


def test_a_folder_of_manifests_extends_the_zoo(cli, colours, tmp_path):
    base = os.path.relpath(colours.model.parent, tmp_path)
    (tmp_path / "hues.toml").write_text(
        f'path = "{base}/colours.onnx"\nlabels = "{base}/labels.txt"\nlicense = "mit"\n'
        f'preprocess = "{base}/preprocessor_config.json"\n'
    )
    (tmp_path / "broken.toml").write_text('path = "x.onnx"\ntrust_pickle = true\n')
    env = {"TOOLKIT_ZOO": str(tmp_path)}
    listed = cli("list", "--json", env=env)
    verified = {model["name"]: model["verified"] for model in listed.json["models"]}
    assert (verified["hues"], verified["resnet18"], verified["vgg16"]) == (True, True, False)
    assert "broken.toml" in listed.err
    cli("get", "broken", env=env).refused(2, "broken.toml", "trust_pickle")
    (row,) = cli("eval", "hues", "--data", colours.data, "--json", env=env).json["rows"]
    assert (row["model"], row["value"]) == ("hues", 90)
