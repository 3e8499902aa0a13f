"""Pruning a vision model's positions: a lower resolution for convolutions, fewer tokens for a ViT.

No weight changes, so it needs no data, and works on an int8 or pruned model as on a float one.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.backends import Tensors
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, BundleInfo, Pruning
from toolkit.compression.costs import count_flops, count_parameters
from toolkit.compression.jobs import PositionSettings
from toolkit.compression.pruning.token_merging import TokenMerger
from toolkit.compression.saving import save_variant
from toolkit.errors import InputError
from toolkit.graph.optimizations.folding import load_simplified
from toolkit.graph.runtime import shape_of, trace_shapes
from toolkit.graph.storage import load_model
from toolkit.graph.writer import GraphWriter, clean_up, replace_inputs

# A side shrinks in steps of this fraction: 16 of 224 pixels, which most strides divide.
_STEPS = 14


@dataclass(frozen=True)
class _Reduced:
    """A changed model with its operations, and its positions before and after in words."""

    model: ir.Model
    flops: int
    before: str
    after: str


def prune_positions(source: Bundle, folder: Path, settings: PositionSettings) -> Bundle:
    info, inputs = source.info, read_cases(source.path)[0].inputs
    parameters = count_parameters(load_model(settings.float_model))
    with blaming_the_model(f"prune the positions of {info.name}"):
        model = (load_model if info.quantization else load_simplified)(source.model_path)
        trace_shapes(model, inputs)
        flops = count_flops(model)
        reduce = _reduce_resolution if info.convolutional else _merge_tokens
        reduced = reduce(info, model, inputs, (1 - settings.ratio) * flops)
    earlier = info.pruning or Pruning(
        ratio=0,
        flops_before=flops,
        flops_after=flops,
        parameters_before=parameters,
        parameters_after=parameters,
        shape=inputs[info.main_input.name].shape,
        removed="",
        calibration="no data",
    )
    removed = f"from {reduced.before} to {reduced.after}"
    changes = {
        "ratio": round(1 - reduced.flops / earlier.flops_before, 4),
        "flops_after": reduced.flops,
        "removed": f"{earlier.removed}, {removed}" if earlier.removed else removed,
        "positions": reduced.after,
    }
    info = info.model_copy(update={"pruning": earlier.model_copy(update=changes)})
    return save_variant(source, folder, reduced.model, info)


def _unsuitable(info: BundleInfo) -> InputError:
    return InputError(
        f"The positions of {info.name} cannot be pruned. That takes a convolutional network "
        "that ends in a global pool, or a vision transformer with a class token.",
        "Leave out --prune-by.",
    )


def _too_much(share: float) -> InputError:
    return InputError(
        f"At most {math.floor(100 * share)}% of this model can be pruned by its positions.",
        "Lower --prune.",
    )


def _checked_flops(info: BundleInfo, original: ir.Model, changed: ir.Model, inputs: Tensors) -> int:
    """Count a changed model's operations, after checking that its outputs keep their shapes."""
    try:
        trace_shapes(changed, inputs)
    # ONNX Runtime raises all sorts of errors where a later step has the old size built in.
    except Exception as error:
        raise _unsuitable(info) from error
    if list(map(shape_of, changed.graph.outputs)) != list(map(shape_of, original.graph.outputs)):
        raise _unsuitable(info)
    return count_flops(changed)


def _reduce_resolution(
    info: BundleInfo, model: ir.Model, inputs: Tensors, flops: float
) -> _Reduced:
    """Resize the input inside the graph, so that callers go on giving the size that they gave."""
    name = info.main_input.name
    if inputs[name].ndim != 4 or inputs[name].dtype != np.float32:
        raise _unsuitable(info)
    axes = [1, 2] if inputs[name].shape[3] in (1, 3) else [2, 3]
    sides = np.array(inputs[name].shape)[axes]
    for steps in range(_STEPS - 1, _STEPS // 2 - 1, -1):
        smaller, scales = np.maximum(sides * steps // _STEPS, 1), np.ones(4, np.float32)
        # Resize rounds sizes down.
        scales[axes] = (smaller + 0.01) / sides
        trial = model.clone()
        nodes, image = list(trial.graph), next(v for v in trial.graph.inputs if v.name == name)
        writer = GraphWriter(trial).before(nodes[0])
        resized = writer.add("Resize", image, None, scales, name=f"{name}.small", mode="linear")
        for node in nodes:
            replace_inputs(node, {image: resized})
        clean_up(trial)
        if (left := _checked_flops(info, model, trial, inputs)) <= flops:
            before, after = ("x".join(map(str, own)) for own in (sides, smaller))
            return _Reduced(trial, left, before, f"{after} pixels")
    raise _too_much(1 - left / count_flops(model))


def _merge_tokens(info: BundleInfo, model: ir.Model, inputs: Tensors, flops: float) -> _Reduced:
    # The counts are built into the graph, and the length of a sequence of ids varies.
    if info.main_input.dtype.startswith("int"):
        raise _unsuitable(info)
    merger = TokenMerger(trial := model.clone(), inputs)
    if not merger.points:
        raise _unsuitable(info)
    for share in np.linspace(0.005, 0.5, 100):
        if merger.estimate_flops(counts := merger.token_counts(share)) <= flops:
            merger.merge(counts)
            left = _checked_flops(info, model, trial, inputs)
            return _Reduced(trial, left, str(merger.tokens), f"{counts[-1]} tokens")
    raise _too_much(1 - merger.estimate_flops(counts) / count_flops(model))
