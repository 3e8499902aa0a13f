"""Loading and saving ONNX models of any size.

A loaded model's weights are read-only arrays, which its clones share. Those in external files are
memory-mapped, and stay valid even if the files are later replaced or removed.
"""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx_ir.passes import common as passes

from toolkit.bundle import WEIGHTS_SUFFIX
from toolkit.graph.onnx_files import damaged, parse_model

# A model with more weights than this keeps them in a second file, as protobuf stops at 2 GiB.
MAX_SINGLE_FILE_BYTES = 1_900_000_000
# Smaller tensors stay in the graph, because shape inference reads the values of some.
MIN_EXTERNAL_BYTES = 1024
_PAGE_BYTES = 4096
# A mapped file holds a file descriptor, and some exporters write a file for every tensor.
_MAX_MAPPED_FILES = 128

Tensor = ir.TensorProtocol


def data_file(path: Path) -> Path:
    """Return the file in which `save_model` puts the weights of a large model."""
    return path.with_name(path.name + WEIGHTS_SUFFIX)


def load_model(path: Path) -> ir.Model:
    """Load an ONNX file, with any weights that it keeps in files beside it."""
    proto = parse_model(path)
    try:
        model = from_proto(proto)
        ir.external_data.set_base_dir(model.graph, path.absolute().parent)
        mapped_files: dict[str, mmap.mmap] = {}
        replace_tensors(model, lambda tensor: _as_array(tensor, mapped_files))
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        raise damaged(path, error) from error
    lift_weights_if_large(model)
    return model


def lift_weights_if_large(model: ir.Model) -> None:
    """Make a large model's Constant nodes and subgraph weights initializers of its main graph.

    Those are the only tensors that ONNX Runtime can be given outside the protobuf message.
    """
    if weight_bytes(model) > MAX_SINGLE_FILE_BYTES:
        passes.LiftConstantsToInitializersPass(size_limit=MIN_EXTERNAL_BYTES)(model)
        passes.LiftSubgraphInitializersToMainGraphPass()(model)


def save_model(model: ir.Model, path: Path) -> None:
    """Save a model as one file, or with its weights in `data_file(path)` if it is too large."""
    if weight_bytes(model) <= MAX_SINGLE_FILE_BYTES:
        ir.save(ir.external_data.load_to_model(model), path, format="protobuf")
        data_file(path).unlink(missing_ok=True)
        return
    ir.save(
        model,
        path,
        format="protobuf",
        external_data=data_file(path).name,
        size_threshold_bytes=MIN_EXTERNAL_BYTES,
        alignment=_PAGE_BYTES,
        align_threshold=0,
        convert_attributes=True,
    )


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Convert a parsed model, after rewriting in place what onnx-ir cannot represent."""
    _remove_maps_and_sparse_tensors(proto.graph)
    for entry in proto.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    model = ir.from_proto(proto)
    graph = model.graph
    graph.sort()
    # Old exporters list weights as inputs too, which stops runtimes from treating them as constant.
    passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 4)
    for value in (value for own in model.graphs() for value in own.initializers.values()):
        if not value.is_graph_output():
            # The tensor says both, and these copies would go stale when a pass replaces it.
            value.type = value.shape = None
    return model


def tensors_in(model: ir.Model) -> Iterator[Tensor]:
    """Yield the model's initializers and tensor attributes, including those in subgraphs."""
    for graph in model.graphs():
        yield from graph.initializers.tensors()
    yield from (attribute.as_tensor() for _, attribute in _tensor_attributes(model))


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(model))


def replace_tensors(model: ir.Model, replace: Callable[[Tensor], Tensor]) -> None:
    """Put `replace(tensor)` in the place of each tensor that `tensors_in` yields."""
    for graph in model.graphs():
        for name, tensor in graph.initializers.tensor_items():
            graph.initializers[name].const_value = replace(tensor)
    for node, attribute in list(_tensor_attributes(model)):
        node.attributes.add(ir.AttrTensor(attribute.name, replace(attribute.as_tensor())))


def release_weights(model: ir.Model) -> None:
    """Free the weights of a model that will not be used again.

    A graph has reference cycles, so otherwise they would wait for the garbage collector.
    """
    for value in model.graph.initializers.values():
        value.const_value = None


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield node, attribute


def _as_array(tensor: Tensor, mapped_files: dict[str, mmap.mmap]) -> Tensor:
    """Return the tensor in a form that does not keep the parsed file alive."""
    shape = ir.Shape(tensor.shape.numpy())
    if isinstance(tensor, ir.StringTensor):
        return ir.StringTensor(list(tensor.string_data()), shape=shape, name=tensor.name)
    if isinstance(tensor, ir.ExternalTensor) and tensor.size:
        data = _external_bytes(tensor, mapped_files)
    else:
        data = np.frombuffer(tensor.tobytes(), np.uint8)
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(data, tensor.dtype, shape=shape, name=tensor.name)
    array = np.require(data.view(tensor.dtype.numpy()), requirements=["ALIGNED"])
    return ir.Tensor(array.reshape(shape.numpy()), tensor.dtype, name=tensor.name)


def _external_bytes(tensor: ir.ExternalTensor, mapped_files: dict[str, mmap.mmap]) -> NDArray[Any]:
    """Return a view of the tensor's part of its file, or a copy if too many files are mapped."""
    if tensor.path not in mapped_files:
        if len(mapped_files) >= _MAX_MAPPED_FILES:
            data = np.frombuffer(tensor.tobytes(), np.uint8)
            tensor.release()
            return data
        # onnx-ir checks the path and maps the file. Its tensors share that one file descriptor.
        tensor.numpy()
        assert tensor.raw is not None
        mapped_files[tensor.path] = tensor.raw
    return np.frombuffer(mapped_files[tensor.path], np.uint8, tensor.nbytes, tensor.offset or 0)


def _remove_maps_and_sparse_tensors(graph: onnx.GraphProto) -> None:
    """Leave the types of maps for the runtime to infer, and make sparse tensors dense."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        if "map_type" in (own.WhichOneof("value") for own in _nested_types(value.type)):
            value.ClearField("type")
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _remove_maps_and_sparse_tensors(attribute.g)
        elif attribute.name == "sparse_value":
            attribute.CopyFrom(helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _nested_types(outer: onnx.TypeProto) -> tuple[onnx.TypeProto, ...]:
    return outer, outer.sequence_type.elem_type, outer.optional_type.elem_type


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    # The indices are either flat, or a row of coordinates for each value.
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = (
        values
    )
    return numpy_helper.from_array(dense, sparse.values.name)
