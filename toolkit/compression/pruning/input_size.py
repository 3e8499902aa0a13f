"""Giving a detector or a segmenter a smaller input. No weight changes, so it needs no data."""

import math
from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, BundleInfo, ImageSettings
from toolkit.compression.saving import save_variant
from toolkit.convert.reference_inputs import reference_inputs
from toolkit.errors import Unsupported
from toolkit.graph.nodes import is_op, optional_operand
from toolkit.graph.runtime import shape_of, trace_shapes
from toolkit.graph.storage import load_model
from toolkit.graph.writer import GraphWriter, clean_up

# The input of each operator that holds the shape of its result.
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
_MAX_STRIDE = 64

_Size = tuple[int, int]


def reduce_input(source: Bundle, folder: Path, scale: float) -> Bundle:
    """Write a Bundle whose photos are resized to about `scale` times their sides."""
    info, settings = source.info, source.info.image
    assert settings
    model, inputs = load_model(source.model_path), read_cases(source.path)[0].inputs
    try:
        if settings.longest and isinstance(settings.resize, int):
            sides = {
                "resize": round(settings.resize * scale),
                "longest": round(settings.longest * scale),
            }
            info = info.model_copy(update={"image": settings.model_copy(update=sides)})
        else:
            info = _with_smaller_size(model, info, settings, inputs, scale)
        batches = reference_inputs(Bundle(source.path, info), {})
        trace_shapes(model, batches[0])
    # ONNX Runtime raises all sorts of errors where a later step has the old size built in.
    except Exception as error:
        raise Unsupported(
            f"{info.name} has its input size built in, so no smaller one was tried.",
            "Export it at a smaller size, or with free axes.",
        ) from error
    outputs = []
    for value, spec in zip(model.graph.outputs, info.outputs, strict=True):
        pairs = zip(spec.shape, shape_of(value), strict=False)
        shape = tuple(new if isinstance(old, int) else old for old, new in pairs)
        value.shape = ir.Shape(shape) if shape else None
        outputs.append(spec.model_copy(update={"shape": shape}))
    return save_variant(
        source, folder, model, info.model_copy(update={"outputs": tuple(outputs)}), batches
    )


def _with_smaller_size(
    model: ir.Model, info: BundleInfo, settings: ImageSettings, inputs: Tensors, scale: float
) -> BundleInfo:
    """Change the size in the graph's input and in its shapes, and return the new description."""
    spec = info.main_input
    at = 1 if spec.size(3) == 3 else 2
    trace_shapes(model, inputs)
    height, width = settings.size
    # ONNX's convolutions have their channels first, whatever the input has.
    maps = {settings.size, *(shape_of(n.outputs[0])[2:] for n in model.graph if is_op(n, "Conv"))}
    strides = [s for s in range(1, _MAX_STRIDE + 1) if (height / s, width / s) in maps]
    step = settings.stride or math.lcm(*strides)
    new = max(round(height * scale / step), 1) * step, max(round(width * scale / step), 1) * step
    if settings.crop:
        raise ValueError("its photos are cropped")
    sizes = list(spec.shape)
    if spec.fixed(at):
        _change_shapes(
            model, {(height // s, width // s): (new[0] // s, new[1] // s) for s in strides}
        )
        sizes[at : at + 2] = new
        next(v for v in model.graph.inputs if v.name == spec.name).shape = ir.Shape(sizes)
    changed = spec.model_copy(update={"shape": tuple(sizes), "measured_at": ()})
    return info.model_copy(
        update={
            "inputs": tuple(changed if own is spec else own for own in info.inputs),
            "image": settings.model_copy(update={"resize": new}),
        }
    )


def _change_shapes(model: ir.Model, sizes: dict[_Size, _Size]) -> None:
    """Replace each feature map's sides, and their product, where the graph has them built in."""
    writer, areas = GraphWriter(model), {math.prod(a): math.prod(b) for a, b in sizes.items()}
    for node in model.graph:
        index = _SHAPE_INPUTS.get(node.op_type, 0)
        value = optional_operand(node, index) if is_op(node, *_SHAPE_INPUTS) else None
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        if tensor is None:
            continue
        shape = tensor.numpy().tolist()
        pairs = (
            at for at in reversed(range(len(shape) - 1)) if (shape[at], shape[at + 1]) in sizes
        )
        if (at := next(pairs, None)) is not None:
            shape[at : at + 2] = sizes[shape[at], shape[at + 1]]
        else:
            shape = [areas.get(size, size) for size in shape]
        node.replace_input_with(
            index, writer.initializer("smaller.shape", np.array(shape, np.int64))
        )
    clean_up(model)
    for value in model.graph.outputs:
        value.shape = None
