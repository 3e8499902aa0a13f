import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest
from onnx import helper, numpy_helper

from tests import tiny
from tests.published import bare_outputs, normal, parsed
from toolkit.errors import InputError
from toolkit.graph import detached, storage
from toolkit.graph.onnx_files import external_files
from toolkit.graph.runtime import open_model
from toolkit.graph.storage import load_model, save_model
from toolkit.graph.upgrade.half_precision import widen_to_float32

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


def in_constant_node(weights):
    """A matmul whose weights are an attribute, as some exporters write them."""
    kind = {"float32": "float", "float16": "float16"}[weights.dtype.name]
    model = parsed(f"g ({kind}[?, 64] x) => ({kind}[?, 32] y) {{ y = MatMul(x, w) }}")
    constant = tiny.node("Constant", [], ["w"], value=numpy_helper.from_array(weights))
    model.graph.node.insert(0, constant)
    return model


def serialized_bytes(model):
    return detached.detach_weights(model, detached.whole_graph(model), {})[0].ByteSize()


def test_a_file_for_each_tensor_does_not_use_up_the_file_descriptors(tmp_path, monkeypatch):
    weights = {f"w{index}": normal(400, seed=index) for index in range(30)}
    text = f"g (float[400] x) => (float[400] y) {{ y = Sum(x, {', '.join(weights)}) }}"
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False}
    onnx.save(parsed(text, **weights), path := tmp_path / "model.onnx", **options)
    monkeypatch.setattr(storage, "_MAX_MAPPED_FILES", 5)
    before = psutil.Process().num_fds()
    model = load_model(path)
    assert psutil.Process().num_fds() - before <= 5
    found = open_model(model).infer({"x": np.zeros(400, np.float32)})["y"]
    np.testing.assert_allclose(found, sum(weights.values()), atol=1e-4)


def test_the_file_of_a_constant_node_counts_as_part_of_the_model(tmp_path):
    options = {"save_as_external_data": True, "convert_attribute": True, "location": "weights"}
    onnx.save(in_constant_node(WEIGHTS), path := tmp_path / "model.onnx", **options)
    assert external_files(path) == [tmp_path / "weights"]


def test_constants_that_become_too_large_in_float32_stay_out_of_protobuf(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_SINGLE_FILE_BYTES", WEIGHTS.nbytes - 1)
    onnx.save(in_constant_node(WEIGHTS.astype(np.float16)), path := tmp_path / "model.onnx")
    widen_to_float32(model := load_model(path))
    assert serialized_bytes(model) < 1000
    found = open_model(model).infer({"x": X.astype(np.float16)})["y"]
    np.testing.assert_allclose(found, X @ WEIGHTS, atol=0.05)


def test_a_large_table_of_integers_stays_out_of_protobuf(tmp_path):
    text = "g (int64[?] x) => (int64[?] y) { y = Gather(table, x) }"
    onnx.save(parsed(text, table=2 * np.arange(200_000)), path := tmp_path / "model.onnx")
    assert serialized_bytes(model := load_model(path)) < 1000
    assert open_model(model).infer({"x": np.array([199_999])})["y"].tolist() == [399_998]


def test_too_many_4_bit_weights_are_refused_by_name(external, monkeypatch):
    monkeypatch.setattr(detached, "MAX_MESSAGE_BYTES", 1000)
    detached.check_detachable(model := load_model(external), "net")
    packed = ir.PackedTensor(np.zeros(1024, np.uint8), ir.DataType.INT4, shape=ir.Shape([64, 32]))
    model.graph.initializers["w"].const_value = packed
    with pytest.raises(InputError, match=r"net has .* of int4 weights"):
        detached.check_detachable(model, "net")
