"""Shortening DETR's decoder. Its heads were trained on every layer, so any can be the last."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.saving import save_variant
from toolkit.errors import Unsupported
from toolkit.graph.nodes import (
    constant,
    is_op,
    name_of,
    nodes_between,
    operand,
    operands,
    set_constant,
)
from toolkit.graph.runtime import open_model, trace_shapes
from toolkit.graph.storage import load_model
from toolkit.graph.writer import clean_up
from toolkit.tasks.common.task import softmax

_NORM = "LayerNormalization"
# A layer normalizes after its self-attention, its cross-attention and its feed-forward network.
_NORMS_IN_LAYER = 3
_RANKING_SAMPLES = 48


def drop_layers(source: Bundle, folder: Path, count: int) -> Bundle:
    model = load_model(source.model_path)
    before_heads = nodes_between(model.graph, (), [source.info.main_output.name])
    last = next((node for node in reversed(before_heads) if is_op(node, _NORM)), None)
    norm = last and operand(last, 0).producer()
    for _ in range(count * _NORMS_IN_LAYER):
        residual = operand(norm, 0).producer() if is_op(norm, _NORM) else None
        added = (value.producer() for value in operands(residual)) if is_op(residual, "Add") else ()
        norm = next((node for node in added if is_op(node, _NORM)), None)
    if last is None or norm is None:
        raise _unlike_detr(source)
    last.replace_input_with(0, norm.outputs[0])
    clean_up(model)
    return save_variant(source, folder, model, source.info)


def keep_queries(source: Bundle, folder: Path, count: int, calibration: Calibration) -> Bundle:
    """Keep the queries that find most in the calibration photos."""
    model, info = load_model(source.model_path), source.info
    session, scores = open_model(model), info.main_output.name
    samples = calibration.first(_RANKING_SAMPLES).inputs(source)
    found = sum(1 - softmax(session.infer(own)[scores][0])[:, -1] for own in samples)
    total, kept = np.size(found), np.sort(np.argsort(-np.asarray(found))[:count])
    for value in list(model.graph.initializers.values()):
        array = constant(value)
        if array.dtype == np.int64 and array.ndim <= 1 and (array == total).any():
            set_constant(value, np.where(array == total, count, array))
        elif array.ndim > 1 and total in array.shape:
            for axis in np.flatnonzero(np.array(array.shape) == total):
                array = array.take(kept, axis)
            set_constant(value, array)
            value.shape = ir.Shape(array.shape)
    outputs = {
        own.name: own.model_copy(update={"shape": (own.shape[0], count, *own.shape[2:])})
        for own in info.outputs
    }
    for value in model.graph.outputs:
        value.shape = ir.Shape(outputs[name_of(value)].shape)
    clean_up(model)
    try:
        trace_shapes(model, read_cases(source.path)[-1].inputs)
    # ONNX Runtime raises all sorts of errors where a step still has the old number built in.
    except Exception as error:
        raise _unlike_detr(source) from error
    return save_variant(
        source, folder, model, info.model_copy(update={"outputs": (*outputs.values(),)})
    )


def _unlike_detr(source: Bundle) -> Unsupported:
    return Unsupported(f"The decoder of {source.info.name} is not laid out as DETR's is.")
