"""Constant folding and batch normalization folding, by ONNX Runtime's basic optimizations."""

import gc
import tempfile
from pathlib import Path

import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from toolkit.backends import Settings
from toolkit.backends.onnxruntime import session_options
from toolkit.graph.detached import convert_opset, detach_weights, whole_graph
from toolkit.graph.properties import opset
from toolkit.graph.runtime import GraphSession
from toolkit.graph.storage import data_file, load_model
from toolkit.graph.upgrade.old_opsets import MIN_OPSET

# These would hide a matmul's weights, or bring in operators that only ONNX Runtime has.
_UNWANTED_FUSIONS = ["MatMulAddFusion", "LayerNormFusionL1", "GeluFusionL1"]


def load_simplified(path: Path) -> ir.Model:
    """Load a model in the form that quantization and pruning work on."""
    model = simplified(load_model(path))
    # The graph that was loaded has reference cycles, and holds a second copy of the weights.
    gc.collect()
    return model


def simplified(model: ir.Model, min_opset: int = MIN_OPSET, *, always: bool = False) -> ir.Model:
    """Return the model with its weights as initializers, and batch normalization folded into them.

    The model itself is returned if there is nothing to do. It is never changed.
    """
    if opset(model) < min_opset:
        model = convert_opset(model, min_opset)
    return _folded(model) if always or any(map(_can_fold, model.graph)) else model


def _can_fold(node: ir.Node) -> bool:
    is_constant = all(value and value.is_initializer() for value in node.inputs)
    return is_constant or node.op_type == "BatchNormalization"


def _folded(model: ir.Model) -> ir.Model:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        options = session_options(Settings(1))
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", data_file(path).name
        )
        # This session never runs, so it needs no copy of the weights in its kernels' layout.
        options.add_session_config_entry("session.disable_prepacking", "1")
        GraphSession(*detach_weights(model, whole_graph(model), {}), options, _UNWANTED_FUSIONS)
        return RemoveUnusedOpsetsPass()(load_model(path)).model
