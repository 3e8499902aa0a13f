"""Marks on a graph's layers, which tell the int8 passes to treat them with more care.

A mark is the node's doc string, so it survives every pass and shows in a graph viewer.
"""

from collections.abc import Mapping
from typing import Literal

import onnx
from onnx import NodeProto

Mark = Literal["float", "unclipped"]
# By the name of the layer's output.
LayerMarks = Mapping[str, Mark]

_TEXTS: dict[Mark, str] = {
    "float": "Kept in float by toolkit.",
    "unclipped": "Its int8 ranges are not clipped.",
}


def set_marks(model: onnx.ModelProto, marks: LayerMarks) -> None:
    """Give these layers their marks, and take any mark off the others."""
    for node in model.graph.node:
        if mark := marks.get(node.output[0]):
            node.doc_string = _TEXTS[mark]
        elif node.doc_string in _TEXTS.values():
            node.ClearField("doc_string")


def has_mark(node: NodeProto, mark: Mark) -> bool:
    return bool(node.doc_string == _TEXTS[mark])
