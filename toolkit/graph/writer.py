"""Adding nodes to a graph, and removing what a pass has left unused."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import RemoveUnusedNodesPass

from toolkit.graph.nodes import name_of, set_constant


class GraphWriter:
    """Inserts nodes at a chosen position, by default the end of the main graph.

    Activation ranges and calibration find tensors by name. So each new value gets an unused name
    at once, where onnx-ir's own pass would settle clashes later by renaming either value.
    """

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._insert: Callable[[ir.Node], None] = model.graph.append
        self._names = set(ir.convenience.create_value_mapping(model.graph))
        self._names.update(node.name or "" for node in model.graph.all_nodes())

    def before(self, node: ir.Node) -> Self:
        self._insert = node.prepend
        return self

    def after(self, node: ir.Node) -> Self:
        self._insert = partial(self._append_to, node)
        return self

    def at_end(self, graph: ir.Graph) -> Self:
        self._insert = graph.append
        return self

    def _append_to(self, last: ir.Node, node: ir.Node) -> None:
        last.append(node)
        self.after(node)

    def unique_name(self, stem: str) -> str:
        name, copy = stem, 1
        while name in self._names:
            name, copy = f"{stem}_{copy}", copy + 1
        self._names.add(name)
        return name

    def initializer(self, name: str, array: ArrayLike) -> ir.Value:
        value = ir.Value(name=self.unique_name(name))
        set_constant(value, array)
        self._graph.register_initializer(value)
        return value

    def constant_node(self, array: ArrayLike) -> ir.Value:
        return self.add("Constant", value=ir.Tensor(np.asarray(array)))

    def add(
        self, op_type: str, *inputs: ir.Value | ArrayLike | None, name: str = "", **attributes: Any
    ) -> ir.Value:
        """Insert a node, and return its output. Inputs that are arrays become initializers."""
        name = self.unique_name(name or f"toolkit.{op_type}")
        values = [
            own if own is None or isinstance(own, ir.Value) else self.initializer(f"{name}.c", own)
            for own in inputs
        ]
        output, node_name = ir.Value(name=name), self.unique_name(f"{name}.{op_type}")
        self._insert(ir.node(op_type, values, attributes, outputs=[output], name=node_name))
        return output

    def second_output(self, first: ir.Value, name: str) -> ir.Value:
        """Give the node that makes `first` another output, and return that."""
        node = first.producer()
        assert node is not None
        node.resize_outputs(2)
        node.outputs[1].name = self.unique_name(name)
        return node.outputs[1]

    def replace(self, old: ir.Value, new: ir.Value, old_suffix: str = "replaced") -> None:
        """Give `new` the name and the consumers of `old`. The node that makes it may read `old`."""
        name = name_of(old)
        old.name = self.unique_name(f"{name}.{old_suffix}")
        new.name, new.type, new.shape = name, old.type, old.shape
        own_uses = [use for use in old.uses() if use.node is new.producer()]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        for node, index in own_uses:
            node.replace_input_with(index, old)


def replace_inputs(node: ir.Node, replacements: dict[ir.Value, ir.Value]) -> None:
    for index, value in enumerate(node.inputs):
        if value in replacements:
            node.replace_input_with(index, replacements[value])


def clean_up(model: ir.Model) -> None:
    """Remove what no output depends on, and the inferred shapes that a pass may have outdated."""
    RemoveUnusedNodesPass()(model)
    forget_inferred_types(model.graph)


def forget_inferred_types(graph: ir.Graph) -> None:
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
