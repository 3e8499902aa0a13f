"""Marks on a graph's layers, which tell the int8 passes to treat them with more care.

A mark is the node's doc string, so it survives every pass and shows in a graph viewer.
"""

from collections.abc import Mapping
from typing import Literal

import onnx_ir as ir

from toolkit.graph.nodes import name_of

Mark = Literal["float", "unclipped"]
# By the name of the layer's output.
LayerMarks = Mapping[str, Mark]

_TEXTS: dict[Mark, str] = {
    "float": "Kept in float by toolkit.",
    "unclipped": "Its int8 ranges are not clipped.",
}
# Such a layer stays in float in every clone, whatever the other marks are.
MINOR = "Kept in float by toolkit, as it is too little of the work to be worth any error."


def marked_clone(source: ir.Model, marks: LayerMarks) -> ir.Model:
    """Return a clone of the model in which these layers, and no others, have marks."""
    model = source.clone()
    for node in model.graph:
        if mark := marks.get(name_of(node.outputs[0])):
            node.doc_string = _TEXTS[mark]
        elif node.doc_string in _TEXTS.values():
            node.doc_string = None
    return model


def has_mark(node: ir.Node, mark: Mark) -> bool:
    return node.doc_string == _TEXTS[mark] or (mark == "float" and node.doc_string == MINOR)
