"""Rewriting a published ONNX model as an ordinary float32 graph of a recent opset."""

from collections.abc import Sequence

import onnx
from onnx import inliner

from toolkit import progress
from toolkit.backends import Session, Settings
from toolkit.backends.checks.parity import Case, replay
from toolkit.backends.onnxruntime import open_session
from toolkit.backends.onnxruntime_errors import RUNTIME_ERRORS
from toolkit.convert.importing import CONVERSION_TOLERANCE
from toolkit.errors import first_words
from toolkit.graph.editing import standard_opset
from toolkit.graph.onnx_files import MAX_MODEL_BYTES
from toolkit.graph.optimizations.streamline import simplified
from toolkit.graph.upgrade.half_precision import half_precision_bytes, widen
from toolkit.graph.upgrade.old_opsets import MIN_OPSET, upgraded
from toolkit.hardware import default_threads, detect

_UPGRADE_ERRORS: tuple[type[Exception], ...] = (
    *RUNTIME_ERRORS,
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
)


def session_for(model: onnx.ModelProto) -> Session:
    settings = Settings(default_threads(detect()), exact_int8=True)
    return open_session(model.SerializeToString(), settings)


def in_float32(model: onnx.ModelProto, name: str) -> tuple[onnx.ModelProto, bool]:
    """Return the model with float32 in place of any 16-bit floats, and whether it had any."""
    if (added := half_precision_bytes(model)) and model.ByteSize() + added > MAX_MODEL_BYTES:
        progress.warn(f"{name} stays in half precision, as it would pass 2 GB in float32.")
        return model, False
    if added and model.functions:
        model = inliner.inline_local_functions(model)
    return model, widen(model)


def runnable(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Session]:
    """Return the model and a session of it, upgraded if it is too old for ONNX Runtime."""
    try:
        return model, session_for(model)
    except RUNTIME_ERRORS:
        if standard_opset(model) >= MIN_OPSET:
            raise
    model = _upgraded(model)
    return model, session_for(model)


def in_recent_opset(model: onnx.ModelProto, cases: Sequence[Case], name: str) -> onnx.ModelProto:
    """Return the model upgraded if it then reproduces `cases`, and otherwise as it is."""
    if (version := standard_opset(model)) >= MIN_OPSET:
        return model
    try:
        trial = _upgraded(model)
        if (found := replay(session_for(trial), cases)) <= CONVERSION_TOLERANCE:
            return trial
        cause = f"its outputs would be off by {found:.2g} of their spread"
    except _UPGRADE_ERRORS as error:
        cause = first_words(error).rstrip(".")
    progress.warn(
        f"{name} stays in opset {version}, as it could not be upgraded: {cause}. It runs in float; "
        f"for int8, export it again in opset {MIN_OPSET} or later."
    )
    return model


def without_spare_casts(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drop the Casts that `in_float32` left with nothing to do. They would hide the weights."""
    return simplified(model, always=True) if standard_opset(model) >= MIN_OPSET else model


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    # The converter leaves a model's own functions in their old opset.
    return upgraded(inliner.inline_local_functions(model) if model.functions else model)
