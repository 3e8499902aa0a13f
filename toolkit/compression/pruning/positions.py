"""Pruning a vision model's positions: a smaller photo for convolutions, fewer tokens for a ViT.

No weight changes, so it needs no data, and works on an int8 or pruned model as on a float one.
"""

import math
from pathlib import Path

import numpy as np
import onnx

from toolkit.backends import Tensors
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, Pruning
from toolkit.compression.costs import count_flops, count_parameters
from toolkit.compression.pruning.token_merging import Merger
from toolkit.compression.quantization.quantize import derive
from toolkit.errors import InputError
from toolkit.graph.index import Graph, copy_of
from toolkit.graph.onnx_files import read_model
from toolkit.graph.optimizations.streamline import simplified
from toolkit.graph.subgraphs import Shapes, shapes_in

# A side shrinks in these shares: of 224 pixels 16, which most strides divide.
_STEPS = 14


def thin(bundle: Bundle, float_model: Path, folder: Path, ratio: float) -> Bundle:
    """Without about `ratio` of the compute that `bundle` has."""
    info, inputs = bundle.info, read_cases(bundle.path)[0].inputs
    with blaming_the_model(f"prune the positions of {info.name}"):
        model = read_model(bundle.model_path)
        model = model if info.quantization else simplified(model)
        shapes = shapes_in(graph := Graph(model), inputs)
        before = count_flops(graph, shapes)
        change = _resized if info.convolutional else _merged
        model, whole, left = change(bundle, model, inputs, shapes, (1 - ratio) * before)
        after = count_flops(Graph(model), _shapes_if_sound(bundle, model, inputs, shapes))
    parameters = count_parameters(read_model(float_model))
    earlier = info.pruning or Pruning(
        ratio=0,
        flops_before=before,
        flops_after=before,
        parameters_before=parameters,
        parameters_after=parameters,
        shape=inputs[info.main_input.name].shape,
        removed="",
        calibration="no data",
    )
    changes = {
        "ratio": round(1 - after / earlier.flops_before, 4),
        "flops_after": after,
        "removed": ", ".join(filter(None, [earlier.removed, f"from {whole} to {left}"])),
        "positions": left,
    }
    return derive(bundle, folder, model, pruning=earlier.model_copy(update=changes))


def _unfit(bundle: Bundle) -> InputError:
    return InputError(
        f"The positions of {bundle.info.name} cannot be pruned. That takes a convolutional network "
        "that ends in a global pool, or a vision transformer with a class token.",
        "Leave out --prune-by.",
    )


def _too_much(share: float) -> InputError:
    return InputError(
        f"At most {math.floor(100 * share)}% of this model can be pruned by its positions.",
        "Lower --prune.",
    )


def _shapes_if_sound(
    bundle: Bundle, model: onnx.ModelProto, inputs: Tensors, old: Shapes
) -> Shapes:
    try:
        shapes = shapes_in(Graph(model), inputs)
    # ONNX Runtime raises all sorts where a later step has the old size built in.
    except Exception as error:
        raise _unfit(bundle) from error
    if any(shapes[spec.name] != old[spec.name] for spec in bundle.info.outputs):
        raise _unfit(bundle)
    return shapes


def _resized(
    bundle: Bundle, model: onnx.ModelProto, inputs: Tensors, shapes: Shapes, flops: float
) -> tuple[onnx.ModelProto, str, str]:
    """The graph resizes its input, so that callers go on giving the size that they gave."""
    name = bundle.info.main_input.name
    if len(shape := shapes[name]) != 4 or inputs[name].dtype != np.float32:
        raise _unfit(bundle)
    axes = [1, 2] if shape[3] in (1, 3) else [2, 3]
    sides, whole = np.array(shape)[axes], count_flops(Graph(model), shapes)
    for steps in range(_STEPS - 1, _STEPS // 2 - 1, -1):
        smaller, scales = np.maximum(sides * steps // _STEPS, 1), np.ones(4, np.float32)
        # Sizes are rounded down.
        scales[axes] = (smaller + 0.01) / sides
        graph = Graph(trial := copy_of(model))
        arguments = [name, "", graph.add_constant("resize.scales", scales)]
        resized = graph.emit("Resize", arguments, graph.fresh(f"{name}.small"), mode="linear")
        for node in graph.nodes:
            node.input[:] = [resized if own == name else own for own in node.input]
            graph.keep(node)
        graph.finish()
        left = count_flops(Graph(trial), _shapes_if_sound(bundle, trial, inputs, shapes))
        if left <= flops:
            return trial, "x".join(map(str, sides)), f"{'x'.join(map(str, smaller))} pixels"
    raise _too_much(1 - left / whole)


def _merged(
    bundle: Bundle, model: onnx.ModelProto, inputs: Tensors, shapes: Shapes, flops: float
) -> tuple[onnx.ModelProto, str, str]:
    merger = None if bundle.info.text else Merger(model, inputs)
    if not (merger and merger.points):
        raise _unfit(bundle)
    for share in np.linspace(0.005, 0.5, 100):
        if merger.flops(counts := merger.counts(share)) <= flops:
            merger.merge(counts)
            return model, str(merger.tokens), f"{counts[-1]} tokens"
    raise _too_much(1 - merger.flops(counts) / merger.flops(merger.counts(0)))
