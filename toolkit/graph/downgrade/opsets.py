"""Rewriting a model in an older opset, with the IR version that goes with it."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir.passes import common as passes

from toolkit.graph.detached import detach_weights, whole_graph
from toolkit.graph.downgrade.expansions import expand
from toolkit.graph.downgrade.signatures import TooNew, adapt
from toolkit.graph.element_types import element_types, schema_of
from toolkit.graph.nodes import is_op, name_of, operand, operands, optional_operand
from toolkit.graph.requirements import limits_of
from toolkit.graph.upgrade.functions import inline_functions
from toolkit.graph.writer import GraphWriter, clean_up


def downgraded(source: ir.Model, version: int) -> ir.Model:
    """Return a copy of the model that needs nothing newer than opset `version`, or raise TooNew."""
    model, (ir_version, limits) = source.clone(), limits_of(version)
    inline_functions(model)
    passes.RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    for function in model.functions.values():
        raise TooNew(f"its own function {function.name}")
    passes.RemoveUnusedOpsetsPass()(model)
    wanted = {name: min(own, limits.get(name, own)) for name, own in model.opset_imports.items()}

    _expand_missing(model, wanted)
    writer = GraphWriter(model)
    for node in list(model.graph.all_nodes()):
        now, old = _schema(node, model.opset_imports), _schema(node, wanted)
        if now and old and now.since_version != old.since_version:
            adapt(writer, node, now, old)
        if is_op(node, "LayerNormalization"):
            _give_bias(writer, node)
    model.opset_imports.update(wanted)
    model.ir_version = min(model.ir_version, ir_version)
    clean_up(model)
    for value in model.graph.initializers.values():
        if not value.is_graph_output():
            value.type = value.shape = None
    return model


def _expand_missing(model: ir.Model, wanted: Mapping[str, int]) -> None:
    """Replace the operators that the older opsets lack. A definition may use others of those."""
    while True:
        _add_types(model)
        missing = [
            node
            for node in model.graph.all_nodes()
            if _schema(node, model.opset_imports) and not _schema(node, wanted)
        ]
        if not missing:
            return
        if not expand(model, missing):
            raise TooNew(missing[0].op_type)


def _add_types(model: ir.Model) -> None:
    passes.NameFixPass()(model)
    types = element_types(detach_weights(model, whole_graph(model), {})[0])
    for node in model.graph.all_nodes():
        for value in (*operands(node), *node.outputs):
            if value.type is None and (kind := types.get(name_of(value))):
                value.dtype = ir.DataType(kind)


def _give_bias(writer: GraphWriter, node: ir.Node) -> None:
    """Add a bias of zeros, as ONNX Runtime before 1.19 may abort on a node that has none."""
    scale = operand(node, 1).const_value
    if scale is not None and optional_operand(node, 2) is None:
        node.resize_inputs(3)
        node.replace_input_with(2, writer.initializer("zero.bias", np.zeros_like(scale.numpy())))


def _schema(node: ir.Node, versions: Mapping[str, int]) -> OpSchema | None:
    """Return the standard operator that a node is in these opsets, if it is one."""
    schema = schema_of(node.op_type, versions.get(node.domain, 1), node.domain)
    return None if schema is None or schema.deprecated else schema
