"""Synthetic inputs for a served model, made from the metadata that its server reports."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.backends import Tensors
from toolkit.backends.checks.shapes import usual_setting
from toolkit.bundle import TEXT
from toolkit.errors import InputError
from toolkit.protocol.tensors import DTYPES, MAX_ELEMENTS

_DEFAULT_LENGTH = 128


def synthetic_inputs(
    metadata: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], batch: int, length: int | None
) -> tuple[Tensors, int]:
    """Return inputs for the model, and the number of samples that they hold."""
    try:
        specs = {
            entry["name"]: (DTYPES[entry["datatype"]], list(map(int, entry["shape"])))
            for entry in metadata["inputs"]
        }
    except (LookupError, TypeError, ValueError):
        specs = {}
    specs = specs or {name: ("float32", [-1] * len(shape)) for name, shape in shapes.items()}
    if not specs or not specs.keys() >= shapes.keys():
        raise InputError(
            f"The server lists the model's inputs as: {', '.join(specs) or 'none'}.",
            "Give each with --shape.",
        )
    has_free_batch = any(declared[:1] == [-1] for _, declared in specs.values())
    random, tensors = np.random.default_rng(0), {}
    for name, (dtype, declared) in specs.items():
        # The protocol does not name axes, so an input's first free axis is taken to be its batch.
        free_axes = [axis for axis, size in enumerate(declared) if size < 0]
        batch_axis = free_axes[0] if has_free_batch and free_axes else None
        given = [*declared[:1], *shapes[name][1:]] if name in shapes else declared
        shape = [batch if axis == batch_axis else size for axis, size in enumerate(given)]
        if len(shape) == 2 and shape[1] < 0 and "int" in dtype:
            shape[1] = length or _DEFAULT_LENGTH
        if min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"The input {name} is {shape}: not fixed, or too large.",
                f"Give its size with --shape {name}=1x...",
            )
        if dtype == TEXT:
            tensors[name] = np.full(shape, "a")
        elif "float" in dtype:
            tensors[name] = random.standard_normal(shape).astype(dtype)
        else:
            # 1 is a valid token and an open attention mask. Token types are 0.
            value = usual_setting(name) or (0 if "type" in name else 1)
            tensors[name] = np.full(shape, value).astype(dtype)
    if has_free_batch:
        return tensors, batch
    first = next(iter(tensors.values()))
    return tensors, len(first) if first.ndim > 1 else 1
