"""The `:predict` route, which takes texts, images or rows and returns a prediction for each."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.batch_axes import sample_of
from toolkit.bundle import TensorSpec
from toolkit.errors import InputError
from toolkit.processors.raw_outputs import as_given
from toolkit.protocol.bodies import Document, check_nesting, member, parse_object
from toolkit.protocol.tensors import DATATYPES, from_nested
from toolkit.serving.api.unused_keys import instance_warnings, predict_warnings
from toolkit.serving.served_model import ServedModel

MAX_INSTANCES = 100_000


async def predict(model: ServedModel, body: bytes, query: Mapping[str, str]) -> Document:
    """Answer a body that is JSON or a file. Options come in its "parameters", or in the query.

    The answer has `predictions`, and `warnings` if the request has keys that nothing reads.
    """
    options = {name: _parse_query_value(text) for name, text in query.items()}
    check_nesting(options)
    takes_files = model.task.processor.takes_files
    if takes_files and body and not re.match(rb"\s*[{\[]", body):
        return {"predictions": await model.predict([body], options)}
    document = parse_object(body)
    check_nesting(document)
    options |= member(document, "parameters", dict)
    warnings = predict_warnings(model, document, options)
    instances = member(document, "instances", list)
    if not 0 < len(instances) <= MAX_INSTANCES:
        raise InputError(f"The body needs 'instances': a list of 1 to {MAX_INSTANCES:,} inputs.")
    warnings += instance_warnings(model, instances)
    if model.info.task is None:
        predictions = await _predict_tensors(model, instances)
    else:
        instances = list(map(_decode_file, instances)) if takes_files else instances
        predictions = await model.predict(instances, options)
    return {"predictions": predictions} | ({"warnings": warnings} if warnings else {})


def _decode_file(instance: Any) -> Any:
    """Return pixels or a file's bytes. Never return a string, which a pipeline would open."""
    if isinstance(instance, list):
        return from_nested("instances", "UINT8", instance)
    while isinstance(instance, dict) and len(instance) == 1:
        (instance,) = instance.values()
    with suppress(ValueError):
        if isinstance(instance, str):
            return base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", instance), validate=True)
    raise InputError(
        'An image must be {"b64": "..."} with its file in base64, or lists of pixels.',
        "Or send the file itself as the body.",
    )


def _parse_query_value(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return text


async def _predict_tensors(model: ServedModel, instances: list[Any]) -> list[Any]:
    """Run a model with no task. An instance is one row of its input, or of each input by name."""
    info, count = model.info, len(instances)
    tensors = {spec.name: _stack(name, spec, instances) for name, spec in model.inputs.items()}
    has_rows = all(spec.batch_axis == 0 for spec in info.inputs)
    # An output with no batch axis, beside others that have one, cannot be divided afterwards.
    axes = {spec.batch_axis for spec in info.outputs}
    is_mixed = None in axes and len(axes) > 1 and info.fixed_batch in (None, 1)
    if (has_rows and is_mixed) or not all(
        spec.batch_axis == 0 or _is_whole_input(spec, tensors[spec.name]) for spec in info.inputs
    ):
        return [await _predict_alone(model, tensors, index) for index in range(count)]
    outputs = await model.infer(tensors)
    if has_rows and all(_has_samples(spec, outputs[spec.name], count) for spec in info.outputs):
        return [_sample_to_json(model, outputs, index, count) for index in range(count)]
    lists = {model.plan.aliases.get(name, name): value.tolist() for name, value in outputs.items()}
    if has_rows or not all(isinstance(v, list) and len(v) == count for v in lists.values()):
        return [lists]
    # The instances together were one vector, and each output is as long.
    if len(lists) == 1:
        return list(*lists.values())
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _stack(name: str, spec: TensorSpec, instances: list[Any]) -> NDArray[Any]:
    """Return every instance's value for one input, with the instances on the first axis."""
    if any(isinstance(item, dict) and name not in item for item in instances):
        raise InputError(f"An instance lacks the input {name}.")
    rows = [item[name] if isinstance(item, dict) else item for item in instances]
    return from_nested(name, DATATYPES[spec.dtype], rows)


def _is_whole_input(spec: TensorSpec, value: NDArray[Any]) -> bool:
    """Whether the instances together are one value of an input that has no batch axis."""
    return spec.batch_axis is None and value.ndim == len(spec.shape)


def _has_samples(spec: TensorSpec, value: NDArray[Any], count: int) -> bool:
    axis = spec.batch_axis
    return axis is not None and value.shape[axis : axis + 1] == (count,)


async def _predict_alone(model: ServedModel, tensors: Tensors, index: int) -> Any:
    """Run one instance in a call of its own, because it has its own state or settings."""
    inputs = {}
    for spec in model.info.inputs:
        value = tensors[spec.name][index, ...]
        lacks_batch = value.ndim < len(spec.shape) and (spec.batch_axis or 0) <= value.ndim
        inputs[spec.name] = np.expand_dims(value, spec.batch_axis or 0) if lacks_batch else value
    return _sample_to_json(model, await model.infer(inputs), 0, 1)


def _sample_to_json(model: ServedModel, outputs: Tensors, index: int, count: int) -> Any:
    """Return one sample's part of each output by name, or by itself if there is only one output."""
    sample = {}
    for name, spec in model.outputs.items():
        value = as_given(spec, sample_of(model.info, spec.name, outputs[spec.name], index, count))
        sample[name] = value if isinstance(value, dict) else value.tolist()
    return next(iter(sample.values())) if len(sample) == 1 else sample
