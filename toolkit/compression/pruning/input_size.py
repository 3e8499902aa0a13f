"""Giving a detector, a segmenter or an image encoder a smaller input. It needs no data."""

import math
from pathlib import Path

import numpy as np
import onnx_ir as ir
from PIL import Image

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, BundleInfo, ImageSettings
from toolkit.compression.saving import save_variant
from toolkit.convert.reference_inputs import reference_inputs
from toolkit.errors import Unsupported
from toolkit.graph.nodes import (
    constant,
    float_shape,
    is_op,
    operands,
    optional_operand,
    set_constant,
)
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
    sizes = list(spec.shape)
    if spec.fixed(at):
        grids = {(height // s, width // s): (new[0] // s, new[1] // s) for s in strides}
        _change_shapes(model, grids)
        if not info.convolutional:
            _resize_position_embeddings(model, min(grids), grids[min(grids)])
        sizes[at : at + 2] = new
        next(v for v in model.graph.inputs if v.name == spec.name).shape = ir.Shape(sizes)
    changed = spec.model_copy(update={"shape": tuple(sizes), "measured_at": ()})
    return info.model_copy(
        update={
            "inputs": tuple(changed if own is spec else own for own in info.inputs),
            "image": _settings_for(settings, new),
        }
    )


def _settings_for(settings: ImageSettings, size: _Size) -> ImageSettings:
    """Return the preprocessing that shows the same part of a photo at this size."""
    if not settings.crop:
        return settings.model_copy(update={"resize": size})
    sides = np.rint(np.multiply(settings.resize, size) / settings.crop).astype(int).tolist()
    resize = max(sides) if isinstance(settings.resize, int) else tuple(sides)
    return settings.model_copy(update={"resize": resize, "crop": size})


def _resize_position_embeddings(model: ir.Model, old: _Size, new: _Size) -> None:
    """Interpolate the table that a vision transformer adds to its patches, as DINOv2 does."""
    patches = math.prod(old)
    for value in {own for node in model.graph if is_op(node, "Add") for own in operands(node)}:
        shape = float_shape(value) or ()
        if len(shape) != 3 or shape[0] != 1 or not 0 <= shape[1] - patches < min(old):
            continue
        # The class token and its like stand before the patches.
        special, table = np.split(constant(value)[0], [shape[1] - patches])
        planes = (Image.fromarray(own.reshape(old)) for own in table.T)
        resized = (own.resize(new[::-1], Image.Resampling.BICUBIC) for own in planes)
        columns = [np.asarray(own).ravel() for own in resized]
        set_constant(value, np.vstack([special, np.column_stack(columns)])[None])
        value.shape = ir.Shape(constant(value).shape)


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
