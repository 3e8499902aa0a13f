"""Rebuilding an ONNX graph from TensorFlow's own operators.

Images are channels-last from the input on, as in a model that was written for TensorFlow. They are
transposed back only for an operator that needs ONNX's channels-first layout.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from toolkit.bundle import BundleInfo
from toolkit.convert.tensorflow.operators import ELEMENTWISE, ON_IMAGES, PLAIN
from toolkit.graph.nodes import name_of

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def rebuild_graph(model: ir.Model, info: BundleInfo) -> tuple[Any, tuple[str, ...]]:
    """Return the frozen TensorFlow graph, and the inputs whose channels have moved last."""
    graph = model.graph
    known = {"Concat", "Constant", "ReduceMean", "Pad", *ELEMENTWISE, *ON_IMAGES, *PLAIN}
    if missing := sorted({node.op_type for node in graph} - known):
        raise ValueError(f"the operator {', '.join(missing[:5])} has no TensorFlow form here")
    has_images = any(node.op_type == "Conv" for node in graph)
    moved = tuple(
        s.name for s in info.inputs if has_images and len(s.shape) == 4 and s.fixed(3) != 3
    )
    values = _Values({name: own.numpy() for name, own in graph.initializers.tensor_items()})
    with tf.Graph().as_default() as built:
        for spec in info.inputs:
            axes = _TO_LAST if spec.name in moved else range(len(spec.shape))
            fed = tf.compat.v1.placeholder(spec.dtype, list(map(spec.fixed, axes)), spec.name)
            values.put(spec.name, fed, spec.name in moved)
        with tf.name_scope("model"):
            for node in graph:
                _add_node(node, values)
            ends = [tf.convert_to_tensor(values.plain(spec.name)) for spec in info.outputs]
        for spec, end in zip(info.outputs, ends, strict=True):
            tf.identity(end, spec.name)
    names = [spec.name for spec in (*info.inputs, *info.outputs)]
    return tf.compat.v1.graph_util.extract_sub_graph(built.as_graph_def(), names), moved


class _Values:
    """The tensors by their ONNX names. Constants stay arrays, for operators to read."""

    def __init__(self, constants: dict[str, Any]) -> None:
        self._values: dict[str, Any] = {"": None, **constants}
        # The names of the tensors that are held channels-last.
        self.last: set[str] = set()

    def put(self, name: str, value: Any, is_last: bool = False) -> None:
        self._values[name] = value
        if is_last:
            self.last.add(name)

    def plain(self, name: str) -> Any:
        """Return a tensor in ONNX's layout."""
        value = self._values[name]
        if name not in self.last:
            return value
        is_pooled = value.shape[1:3] == (1, 1) and value.shape[3]
        return (
            tf.reshape(value, (-1, value.shape[3], 1, 1))
            if is_pooled
            else tf.transpose(value, _TO_FIRST)
        )

    def channels_last(self, name: str) -> Any:
        """Return a tensor in a form that broadcasts against a channels-last image."""
        value = self._values[name]
        if value is None or name in self.last or not len(value.shape):
            return value
        if isinstance(value, np.ndarray):
            value = value.reshape((1,) * (4 - value.ndim) + value.shape).transpose(_TO_LAST)
            return value.ravel() if value.size == value.shape[-1] else value
        return tf.transpose(value[(None,) * (4 - len(value.shape))], _TO_LAST)


def _add_node(node: ir.Node, values: _Values) -> None:
    kind, inputs = node.op_type, [name_of(value) if value else "" for value in node.inputs]
    attributes = {name: own.value for name, own in node.attributes.items()}
    is_last = not values.last.isdisjoint(inputs)
    read: Callable[[str], Any] = values.channels_last if is_last else values.plain
    if kind == "Constant":
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        assert tensor is not None
        result: Any = tensor.numpy()
    elif kind in ON_IMAGES:
        rest, is_last = map(values.plain, inputs[1:]), True
        result = ON_IMAGES[kind](attributes, values.channels_last(inputs[0]), *rest)
    elif kind in ELEMENTWISE:
        result = ELEMENTWISE[kind](attributes, *map(read, inputs))
    elif kind == "Concat":
        axis = _TO_FIRST[attributes["axis"]] if is_last else attributes["axis"]
        result = tf.concat(list(map(read, inputs)), axis)
    elif kind == "Pad":
        pads, *fill = (
            [attributes["pads"]] if "pads" in attributes else map(values.plain, inputs[1:3])
        )
        pairs = np.reshape(pads, (2, -1)).T[list(_TO_LAST) if is_last else slice(None)]
        mode = attributes.get("mode", "constant")
        result = tf.pad(read(inputs[0]), pairs, mode, next((v for v in fill if v is not None), 0))
    elif kind == "ReduceMean":
        axes = values.plain(inputs[1]) if inputs[1:] else attributes.get("axes")
        keeps = bool(attributes.get("keepdims", 1))
        if is_last and axes is not None and sorted(np.mod(axes, 4)) == [2, 3]:
            result, is_last = tf.reduce_mean(read(inputs[0]), [1, 2], keeps), keeps
        else:
            result, is_last = tf.reduce_mean(values.plain(inputs[0]), axes, keeps), False
    else:
        result, is_last = PLAIN[kind](attributes, *map(values.plain, inputs)), False
    results = result if isinstance(result, list) else [result]
    for name, value in zip(map(name_of, node.outputs), results, strict=False):
        values.put(name, value, is_last)
