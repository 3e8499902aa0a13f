import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests import tiny
from tests.published import bare_outputs, normal, parsed
from toolkit.errors import InputError
from toolkit.graph import storage
from toolkit.graph.storage import load_model, save_model

WEIGHTS, X = normal(64, 32), normal(3, 64)


@pytest.fixture
def external(tmp_path, monkeypatch):
    """A model that was saved as if it were too large for one file."""
    model = load_model(tiny.save(tiny.dense(WEIGHTS), tmp_path / "source.onnx"))
    (path := tmp_path / "saved/model.onnx").parent.mkdir()
    monkeypatch.setattr(storage, "MAX_SINGLE_FILE_BYTES", 1000)
    save_model(model, path)
    return path


def files_beside(path):
    return sorted(own.name for own in path.parent.iterdir())


def test_a_large_model_keeps_its_weights_in_a_second_file(external):
    assert files_beside(external) == ["model.onnx", "model.onnx.data"]
    assert external.stat().st_size < 1000
    np.testing.assert_allclose(tiny.bare_run(external, {"x": X}), X @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize(
    ("limit", "files"), [(1000, ["model.onnx", "model.onnx.data"]), (10**6, ["model.onnx"])]
)
def test_a_model_can_be_saved_over_the_files_that_it_maps(external, monkeypatch, limit, files):
    model = load_model(external)
    monkeypatch.setattr(storage, "MAX_SINGLE_FILE_BYTES", limit)
    save_model(model, external)
    assert files_beside(external) == files
    for own in (model, load_model(external)):
        np.testing.assert_array_equal(own.graph.initializers["w"].const_value.numpy(), WEIGHTS)


def test_weights_that_are_cut_off_are_reported(external):
    storage.data_file(external).write_bytes(bytes(100))
    with pytest.raises(InputError, match=r"model\.onnx is damaged"):
        load_model(external)


def test_sparse_weights_are_kept(tmp_path):
    model = parsed("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = numpy_helper.from_array(np.array([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    onnx.save(model, path := tmp_path / "model.onnx")
    save_model(load_model(path), path)
    assert bare_outputs(path, x=np.zeros((2, 2), np.float32))["y"].tolist() == [[0, 5], [7, 0]]
