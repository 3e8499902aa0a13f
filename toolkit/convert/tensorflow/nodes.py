"""An ONNX graph, rebuilt from TensorFlow's own operators.

Images stay channels-last from the input on, as in a model that was written for TensorFlow, and are
turned back only for an operator that needs it.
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


def rebuilt(model: ir.Model, info: BundleInfo) -> tuple[Any, tuple[str, ...]]:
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
    """Each tensor by its ONNX name. A constant stays an array, so that axes can be read."""

    def __init__(self, constants: dict[str, Any]) -> None:
        self._values: dict[str, Any] = {"": None, **constants}
        self.last: set[str] = set()

    def put(self, name: str, value: Any, is_last: bool = False) -> None:
        self._values[name] = value
        if is_last:
            self.last.add(name)

    def plain(self, name: str) -> Any:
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
        value = self._values[name]
        if value is None or name in self.last or not len(value.shape):
            return value
        if isinstance(value, np.ndarray):
            value = value.reshape((1,) * (4 - value.ndim) + value.shape).transpose(_TO_LAST)
            return value.ravel() if value.size == value.shape[-1] else value
        return tf.transpose(value[(None,) * (4 - len(value.shape))], _TO_LAST)


def _add_node(node: ir.Node, values: _Values) -> None:
    kind, reads = node.op_type, [name_of(value) if value else "" for value in node.inputs]
    given = {name: own.value for name, own in node.attributes.items()}
    is_last = not values.last.isdisjoint(reads)
    read: Callable[[str], Any] = values.channels_last if is_last else values.plain
    if kind == "Constant":
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        assert tensor is not None
        found: Any = tensor.numpy()
    elif kind in ON_IMAGES:
        rest, is_last = map(values.plain, reads[1:]), True
        found = ON_IMAGES[kind](given, values.channels_last(reads[0]), *rest)
    elif kind in ELEMENTWISE:
        found = ELEMENTWISE[kind](given, *map(read, reads))
    elif kind == "Concat":
        axis = _TO_FIRST[given["axis"]] if is_last else given["axis"]
        found = tf.concat(list(map(read, reads)), axis)
    elif kind == "Pad":
        pads, *fill = [given["pads"]] if "pads" in given else map(values.plain, reads[1:3])
        pairs = np.reshape(pads, (2, -1)).T[list(_TO_LAST) if is_last else slice(None)]
        mode = given.get("mode", "constant")
        found = tf.pad(read(reads[0]), pairs, mode, next((v for v in fill if v is not None), 0))
    elif kind == "ReduceMean":
        axes = values.plain(reads[1]) if reads[1:] else given.get("axes")
        keeps = bool(given.get("keepdims", 1))
        if is_last and axes is not None and sorted(np.mod(axes, 4)) == [2, 3]:
            found, is_last = tf.reduce_mean(read(reads[0]), [1, 2], keeps), keeps
        else:
            found, is_last = tf.reduce_mean(values.plain(reads[0]), axes, keeps), False
    else:
        found, is_last = PLAIN[kind](given, *map(values.plain, reads)), False
    results = found if isinstance(found, list) else [found]
    for name, value in zip(map(name_of, node.outputs), results, strict=False):
        values.put(name, value, is_last)
