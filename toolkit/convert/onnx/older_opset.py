"""Making a Bundle whose ONNX graphs are in an older opset, checked against the graphs before."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from toolkit.backends.checks.loading import ROUNDED_TOLERANCE
from toolkit.backends.checks.parity import read_cases, require_parity, write_cases
from toolkit.backends.onnxruntime import open_session
from toolkit.bundle import Bundle, seal
from toolkit.bundle.info import MAIN_COMPONENT
from toolkit.convert.importing import CONVERSION_TOLERANCE, record_repeatable_cases
from toolkit.errors import Unsupported, explain, first_words
from toolkit.graph.downgrade.opsets import downgraded
from toolkit.graph.downgrade.signatures import TooNew
from toolkit.graph.optimizations import attention
from toolkit.graph.properties import opset
from toolkit.graph.requirements import state_requirement
from toolkit.graph.runtime import exact_settings
from toolkit.graph.storage import load_model, save_model


def bundle_in_opset(source: Bundle, folder: Path, version: int) -> Bundle:
    info = source.info
    parts = [source.component(name) for name in (MAIN_COMPONENT, *info.components)]
    parts = [part for part in parts if part.info.format == "onnx"]
    models = [load_model(part.model_path) for part in parts]
    try:
        older = [downgraded(model, version) for model in models]
    except TooNew as error:
        lowest = _lowest_opset(models, version)
        raise Unsupported(
            f"{info.name} cannot be written in opset {version}, which has no {error}.",
            f"The lowest that works is --opset {lowest}." if lowest else "Leave out --opset.",
        ) from error
    source.copy_files(folder, skip=info.onnx_files)
    for part, model in zip(parts, older, strict=True):
        save_model(model, path := folder / part.model_path.relative_to(source.path))
        _check(part, path, version)
    savings = [
        own for own in info.savings if version >= attention.OPSET or not own.endswith(" fused")
    ]
    changes = {
        "recipe": (*info.recipe, {"step": "opset", "version": version}),
        "savings": tuple(savings),
        # What was measured on the other graph does not hold for this one.
        "accuracy": None,
        "tuning": None,
    }
    return state_requirement(seal(folder, info.model_copy(update=changes)))


def _lowest_opset(models: Sequence[ir.Model], refused: int) -> int | None:
    # A model of a low opset may still use newer operators of ai.onnx.ml.
    for version in range(refused + 1, max(attention.OPSET, *map(opset, models)) + 1):
        try:
            for model in models:
                downgraded(model, version)
        except TooNew:
            continue
        return version
    return None


def _check(before: Bundle, path: Path, version: int) -> None:
    """Refuse the model at `path` unless it gives the outputs of the one that it was made from."""
    inputs = [case.inputs for case in read_cases(before.path)]
    is_rounded = before.info.quantization is not None
    try:
        cases = record_repeatable_cases(open_session(before.model_path, exact_settings()), inputs)
        session = open_session(path, exact_settings())
        require_parity(session, cases, ROUNDED_TOLERANCE if is_rounded else CONVERSION_TOLERANCE)
    except Exception as error:
        cause = first_words(error).rstrip(".")
        raise explain(error) or Unsupported(
            f"{before.info.name} cannot be written in opset {version}: {cause}.",
            "Try a higher --opset.",
        ) from error
    if is_rounded:
        # Later parity checks then allow for the rounding of one change, and not of two.
        write_cases(path.parent, record_repeatable_cases(session, inputs))
