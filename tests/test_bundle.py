import json
import shutil

import numpy as np
import pytest

import toolkit
from tests import tiny
from toolkit.bundle import open_bundle
from toolkit.errors import InputError
from toolkit.files import file_digest


@pytest.fixture
def folder(colour_bundle, tmp_path):
    return shutil.copytree(colour_bundle.path, tmp_path / "moved")


def edit(folder, **changes):
    path = folder / "bundle.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_bundle_is_movable_and_names_no_path(folder, colour_bundle, colours):
    assert open_bundle(folder).checksum == colour_bundle.checksum
    assert str(colours.model.parent) not in (folder / "bundle.json").read_text()


@pytest.mark.parametrize("name", ["model.onnx", "labels.json", "reference.npz"])
def test_a_changed_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes() + b" ")
    with pytest.raises(InputError, match=f"{name} does not match its checksum"):
        open_bundle(folder)
    (folder / name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        open_bundle(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"model_file": "../model.onnx"}, "model_file"),
        ({"files": {}}, "checksum"),
        ({"inputs": []}, "at least one input"),
        ({"files": {"a/../../b": "0"}}, "files"),
    ],
)
def test_a_bad_description_is_refused(folder, changes, message):
    edit(folder, **changes)
    with pytest.raises(InputError, match=message):
        open_bundle(folder)


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000, " " * 2_000_000], ids=len)
def test_what_is_not_a_description_is_refused(folder, text):
    (folder / "bundle.json").write_text(text)
    with pytest.raises(InputError, match="damaged"):
        open_bundle(folder)


def test_format_version_1_opens(tmp_path):
    """Written out by hand, so that a change to the format cannot pass unnoticed."""
    tiny.save(tiny.dense(np.eye(2) * 3), tmp_path / "model.onnx")
    x = np.array([[1, 2]], np.float32)
    np.savez(tmp_path / "reference.npz", **{"0/in/x": x, "0/out/y": 3 * x})
    document = {
        "format_version": 1,
        "name": "triple",
        "variant": "float",
        "format": "onnx",
        "model_file": "model.onnx",
        "source": {"name": "triple.onnx"},
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 2]}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": ["batch", 2]}],
        "files": {path.name: file_digest(path) for path in tmp_path.iterdir()},
    }
    (tmp_path / "bundle.json").write_text(json.dumps(document))
    assert toolkit.load(tmp_path).infer({"x": [[2, 5]]})["y"].tolist() == [[6, 15]]


def test_a_format_that_no_backend_takes_is_named(folder):
    edit(folder, format="caffe")
    with pytest.raises(InputError, match="caffe"):
        toolkit.load(folder)


@pytest.fixture
def two_graphs(colour_bundle, tmp_path):
    tiny.save(tiny.dense(np.eye(3) * 2), tmp_path / "double.onnx")
    double = toolkit.get(tmp_path / "double.onnx", variant="float").bundle
    return colour_bundle.with_components(tmp_path / "two", {"double": double})


def test_a_new_bundle_has_format_2_and_one_graph_is_model_onnx(folder):
    saved = json.loads((folder / "bundle.json").read_text())
    assert (saved["format_version"], saved["model_file"]) == (2, "model.onnx")
    assert "model.onnx" in saved["files"]


@pytest.mark.parametrize("name", ["copy", "copy.zip"])
def test_components_are_kept_when_a_bundle_is_written(two_graphs, name, tmp_path):
    toolkit.get(two_graphs.path, variant="float", output=tmp_path / name)
    copy = toolkit.get(tmp_path / name, variant="float").bundle
    assert copy.checksum == two_graphs.checksum
    assert copy.component("double").model_path == copy.path / "double/model.onnx"


def test_a_damaged_component_is_named(two_graphs):
    (two_graphs.path / "double/model.onnx").write_bytes(b"")
    with pytest.raises(InputError, match=r"double/model\.onnx does not match"):
        open_bundle(two_graphs.path)


def test_a_bare_file_cannot_hold_several_components(two_graphs, tmp_path):
    with pytest.raises(InputError, match="several components"):
        toolkit.get(two_graphs.path, variant="float", output=tmp_path / "bare.onnx")
    assert not (tmp_path / "bare.onnx").exists()
