"""`:predict`: texts, photos or rows in, and what the model's pipeline makes of them out."""

import base64
import binascii
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.batch_axes import sample_of
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import TensorSpec
from toolkit.errors import InputError
from toolkit.protocol.bodies import check_nesting, member, parse_object
from toolkit.protocol.tensors import DATATYPES, flattened, from_values
from toolkit.serving.api import unused_keys
from toolkit.serving.served import Served
from toolkit.tasks.raw_outputs import as_given

MAX_INSTANCES = 100_000

# One grey pixel, as PNG.
_PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)
_EXAMPLES: dict[str | None, dict[str, Any]] = {
    "question-answering": {"instances": [{"question": "Who sings?", "context": "Ada sings."}]},
    "zero-shot-classification": {
        "instances": ["The soup was cold."],
        "parameters": {"candidate_labels": ["food", "travel"]},
    },
}


async def predict(served: Served, body: bytes, query: Mapping[str, str]) -> dict[str, list[Any]]:
    """`body` is JSON, or a photo's file. Options come in its "parameters", or in the query.

    The answer has `predictions`, and `warnings` if the request has keys that nothing reads.
    """
    options: dict[str, Any] = {name: _value(text) for name, text in query.items()}
    check_nesting(options)
    if served.info.image and body and not re.match(rb"\s*[{\[]", body):
        return {"predictions": list(await served.predict([body], options))}
    document = parse_object(body)
    check_nesting(document)
    options |= member(document, "parameters", dict)
    warnings = unused_keys.of_predict_body(served.info, document, options)
    instances = member(document, "instances", list)
    if not 0 < len(instances) <= MAX_INSTANCES:
        raise InputError(f"The body needs 'instances': a list of 1 to {MAX_INSTANCES:,} inputs.")
    warnings += unused_in(served, instances)
    if served.info.task is None:
        found = await _of_tensors(served, instances)
    else:
        instances = list(map(_photo, instances)) if served.info.image else instances
        found = list(await served.predict(instances, options))
    return {"predictions": found, "warnings": warnings} if warnings else {"predictions": found}


def unused_in(served: Served, instances: list[Any]) -> list[str]:
    inputs = [served.plan.aliases.get(spec.name, spec.name) for spec in served.info.inputs]
    return unused_keys.of_instances(served.info, instances, inputs)


def example(served: Served) -> dict[str, Any] | None:
    """A body that works, if a short one does."""
    info = served.info
    if info.image or info.text:
        return _EXAMPLES.get(
            info.task, {"instances": [{"b64": _PIXEL} if info.image else "What a lovely day."]}
        )
    if info.table and info.table.width <= 50 and not info.table.unread_columns:
        first = read_cases(served.plan.bundle.path)[0].inputs
        cells = dict(zip(info.table.number_columns, first.get("X", [[]])[0], strict=True))
        row: dict[int, Any] = {at: float(f"{cell:.3g}") for at, cell in cells.items()}
        row |= dict(
            zip(info.table.text_columns, map(str, first.get("texts", [[]])[0]), strict=True)
        )
        return {"instances": [[row[at] for at in sorted(row)]]}
    return None


def _value(text: str) -> Any:
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    return text


def _photo(instance: Any) -> Any:
    """Never a path or an address, which a pipeline would open: only the content itself."""
    if isinstance(instance, list):
        return from_values(
            "instances", "UINT8", list(flattened("instances", instance)[0]), instance
        )
    while isinstance(instance, dict) and len(instance) == 1:
        (instance,) = instance.values()
    with suppress(binascii.Error, ValueError):
        if isinstance(instance, str):
            return base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", instance), validate=True)
    raise InputError(
        'A photo must be {"b64": "..."} with its file in base64, or lists of pixels.',
        "Or send the file itself as the body.",
    )


async def _of_tensors(served: Served, instances: list[Any]) -> list[Any]:
    """With no task, an instance is one row of the input, or of each input by its name."""
    info = served.info
    tensors = {spec.name: _tensor(served, spec, instances) for spec in info.inputs}
    count, axes = len(instances), [spec.batch_axis for spec in info.outputs]
    has_rows = all(spec.batch_axis == 0 for spec in info.inputs)
    # An output with no batch axis, beside others that have one, cannot be shared out afterwards.
    is_mixed = None in axes and set(axes) != {None} and info.fixed_batch in (None, 1)
    if (has_rows and is_mixed) or not all(
        spec.batch_axis == 0 or _is_whole(spec, tensors[spec.name]) for spec in info.inputs
    ):
        return [await _of_one_call(served, tensors, at) for at in range(count)]
    outputs = await served.infer(tensors)
    if has_rows and all(_has_samples(spec, outputs[spec.name], count) for spec in info.outputs):
        return [_of_sample(served, outputs, at, count) for at in range(count)]
    found = {served.plan.aliases.get(name, name): own.tolist() for name, own in outputs.items()}
    if has_rows or not all(isinstance(own, list) and len(own) == count for own in found.values()):
        return [found]
    # The instances together were one vector, and each output is as long.
    if len(found) == 1:
        return list(*found.values())
    return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]


def _has_samples(spec: TensorSpec, value: NDArray[Any], count: int) -> bool:
    axis = spec.batch_axis
    return axis is not None and value.shape[axis : axis + 1] == (count,)


def _tensor(served: Served, spec: TensorSpec, instances: list[Any]) -> NDArray[Any]:
    """Return every instance's value for one input, with the instances on the first axis."""
    name = served.plan.aliases.get(spec.name, spec.name)
    if any(isinstance(own, dict) and name not in own for own in instances):
        raise InputError(f"An instance lacks the input {name}.")
    rows = [own[name] if isinstance(own, dict) else own for own in instances]
    return from_values(name, DATATYPES[spec.dtype], list(flattened(name, rows)[0]), rows)


def _is_whole(spec: TensorSpec, value: NDArray[Any]) -> bool:
    """Whether the instances together are one value of an input that has no batch axis."""
    return spec.batch_axis is None and value.ndim == len(spec.shape)


async def _of_one_call(served: Served, tensors: Tensors, at: int) -> Any:
    """Run one instance alone, as it has its own state or settings."""
    inputs = {}
    for spec in served.info.inputs:
        value = tensors[spec.name][at, ...]
        lacks_batch = value.ndim < len(spec.shape) and (spec.batch_axis or 0) <= value.ndim
        inputs[spec.name] = np.expand_dims(value, spec.batch_axis or 0) if lacks_batch else value
    return _of_sample(served, await served.infer(inputs), 0, 1)


def _of_sample(served: Served, outputs: Tensors, at: int, count: int) -> Any:
    found = {}
    for spec in served.info.outputs:
        own = as_given(spec, sample_of(served.info, spec.name, outputs[spec.name], at, count))
        name = served.plan.aliases.get(spec.name, spec.name)
        found[name] = own if isinstance(own, dict) else own.tolist()
    return next(iter(found.values())) if len(found) == 1 else found
