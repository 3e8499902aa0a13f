"""Upgrading a published ONNX model to a recent opset, as far as that keeps its outputs."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from toolkit import progress
from toolkit.backends import Session
from toolkit.backends.checks.parity import Case, require_parity
from toolkit.backends.onnxruntime_errors import RUNTIME_ERRORS
from toolkit.convert.importing import CONVERSION_TOLERANCE
from toolkit.errors import first_words
from toolkit.graph.properties import opset
from toolkit.graph.runtime import open_model
from toolkit.graph.upgrade.old_opsets import MIN_OPSET, upgraded

_UPGRADE_ERRORS: tuple[type[Exception], ...] = (
    *RUNTIME_ERRORS,
    RuntimeError,
    ValueError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
)


def runnable(model: ir.Model) -> tuple[ir.Model, Session]:
    """Return the model and a session of it, upgraded if it is too old for ONNX Runtime."""
    try:
        return model, open_model(model)
    except RUNTIME_ERRORS:
        if opset(model) >= MIN_OPSET:
            raise
    model = upgraded(model)
    return model, open_model(model)


def in_recent_opset(model: ir.Model, cases: Sequence[Case], name: str) -> ir.Model:
    """Return the model upgraded if it then reproduces `cases`, and otherwise as it is."""
    if (version := opset(model)) >= MIN_OPSET:
        return model
    try:
        trial = upgraded(model)
        require_parity(open_model(trial), cases, CONVERSION_TOLERANCE)
    except _UPGRADE_ERRORS as error:
        cause = first_words(error).rstrip(".")
        progress.warn(
            f"{name} stays in opset {version}, as it could not be upgraded: {cause}. It runs in "
            f"float; for int8, export it again in opset {MIN_OPSET} or later."
        )
        return model
    return trial
