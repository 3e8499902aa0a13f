"""Applying the graph optimizations to a Bundle, keeping only those that pass a parity check."""

import gc
from collections.abc import Sequence

import onnx_ir as ir

from toolkit import progress
from toolkit.backends.checks.parity import Case, read_cases, require_parity
from toolkit.bundle import Bundle, seal
from toolkit.errors import first_words, plural
from toolkit.graph.optimizations import attention
from toolkit.graph.optimizations.first_token import keep_first_token
from toolkit.graph.optimizations.folding import simplified
from toolkit.graph.runtime import open_model
from toolkit.graph.storage import load_model, save_model

_TOLERANCE = 1e-4


def optimize_bundle(bundle: Bundle) -> Bundle:
    """Optimize a float Bundle that is still being made, in its own folder.

    The result lists what was done in `info.savings`. An optimization that fails is left out with a
    warning, because the model works without it.
    """
    model, cases = load_model(bundle.model_path), read_cases(bundle.path)
    if not any(node.op_type in ("Softmax", "Attention") for node in model.graph[:-1]):
        return bundle
    for title, fuses in (("attention fusion", True), ("the first-token optimization", False)):
        try:
            optimized, done = _optimized(model, cases, fuses)
        except Exception as error:
            # ONNX's converter and ONNX Runtime raise errors with no common base.
            cause = first_words(error).rstrip(".")
            progress.warn(f"{bundle.info.name} goes without {title}, which failed: {cause}.")
            continue
        if done:
            del model
            gc.collect()
            save_model(optimized, bundle.model_path)
            return seal(bundle.path, bundle.info.model_copy(update={"savings": tuple(done)}))
    return bundle


def _optimized(source: ir.Model, cases: Sequence[Case], fuses: bool) -> tuple[ir.Model, list[str]]:
    """Return an optimized copy of the model, and a description of each change."""
    model = (simplified(source, attention.OPSET) if fuses else simplified(source)).clone()
    # The second case has several rows, and padding.
    inputs, done = cases[1].inputs, []
    if fuses:
        if not (count := attention.fuse_attention(model, inputs)):
            return source, []
        done.append(f"{plural(count, 'attention')} fused")
    if count := keep_first_token(model, inputs):
        done.append(f"the last {plural(count, 'product')} for the first token only")
    if done:
        require_parity(open_model(model), cases, _TOLERANCE)
    return model, done
