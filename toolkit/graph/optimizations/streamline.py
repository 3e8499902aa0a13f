"""Rewrites that leave a float model's answers as they are."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime

from toolkit.backends import Settings
from toolkit.backends.checks.parity import Case, read_cases, replay
from toolkit.backends.onnxruntime import open_session, session_options
from toolkit.bundle import Bundle, seal
from toolkit.errors import plural
from toolkit.graph.index import all_nodes, copy_of, opset
from toolkit.graph.onnx_files import read_model
from toolkit.graph.optimizations import attention
from toolkit.graph.optimizations.first_token import keep_first_token
from toolkit.hardware import default_threads, detect

# Scales for each channel need it.
_MIN_OPSET = 13
# These would hide a product's weights, or bring in operators that only ONNX Runtime has.
_UNWANTED_FUSIONS = ["MatMulAddFusion", "LayerNormFusionL1", "GeluFusionL1"]
_TOLERANCE = 1e-4


def streamline(bundle: Bundle) -> Bundle:
    """Rewrite a float Bundle that is still being made, in its folder."""
    model, savings = with_savings(read_model(bundle.model_path), read_cases(bundle.path))
    if not savings:
        return bundle
    bundle.model_path.write_bytes(model.SerializeToString())
    return seal(bundle.path, bundle.info.model_copy(update={"savings": tuple(savings)}))


def with_savings(
    model: onnx.ModelProto, cases: Sequence[Case]
) -> tuple[onnx.ModelProto, list[str]]:
    """The model with every exact saving that reproduces `cases`, and those savings in words."""
    if not any(node.op_type in ("Softmax", "Attention") for node in model.graph.node[:-1]):
        return model, []
    # The second case has several rows, and padding.
    inputs = cases[1].inputs
    for fusing in (True, False):
        # ONNX's converter and runtime raise all sorts, and the model works without a saving.
        with suppress(Exception):
            trial, savings = copy_of(simplified(model, attention.OPSET if fusing else 0)), []
            if fusing:
                if not (count := attention.fuse_attention(trial, inputs)):
                    continue
                savings.append(f"{plural(count, 'attention')} fused")
            if count := keep_first_token(trial, inputs):
                savings.append(f"the last {plural(count, 'product')} for the first token only")
            session = open_session(trial.SerializeToString(), Settings(default_threads(detect())))
            if savings and replay(session, cases) <= _TOLERANCE:
                return trial, savings
    return model, []


def simplified(
    model: onnx.ModelProto, min_opset: int = 0, *, always: bool = False
) -> onnx.ModelProto:
    """The model with its weights as plain constants, and batch normalization folded into them."""
    if opset(model) < (version := max(min_opset, _MIN_OPSET)):
        model = onnx.version_converter.convert_version(model, version)
    constants = {tensor.name for tensor in model.graph.initializer}
    if not always and not any(
        node.op_type == "BatchNormalization" or constants.issuperset(node.input)
        for node in model.graph.node
    ):
        return model
    with tempfile.TemporaryDirectory() as folder:
        options = session_options(Settings(1))
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path := Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(
            model.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=_UNWANTED_FUSIONS,
        )
        model = read_model(path)
    domains = {"", *(node.domain for node in all_nodes(model.graph))}
    used = [entry for entry in model.opset_import if entry.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(used)
    return model
