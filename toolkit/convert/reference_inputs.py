"""Synthetic inputs for a model, on which its reference outputs are recorded."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.checks.shapes import usual_setting
from toolkit.bundle import TEXT, Bundle, BundleInfo, TensorSpec
from toolkit.errors import InputError
from toolkit.processors.runner import fit_batch
from toolkit.tasks import task_type_of

_BATCHES = (1, 3)
_TOKENS = 16
# The usual frame of a streaming audio model at 16 kHz.
_FRAME = 512
_STATE_NAMES = re.compile(r"state|cache|hidden|^[hc](_?in|_?\d)?$", re.IGNORECASE)
_TEXTS = np.array(["a warm and funny film", "dull", "prices rose in March"])

Expected = Mapping[str, NDArray[Any]]


def reference_inputs(bundle: Bundle, expected: Expected) -> list[Tensors]:
    """Return batches of inputs. Those named in `expected` are drawn from the values there."""
    info = bundle.info
    if (processor_type := task_type_of(info).processor_type).defines_inputs:
        return [fit_batch(info, tensors) for tensors in processor_type(bundle).reference_inputs()]
    random = np.random.default_rng(0)
    return [
        {
            spec.name: _values(spec, _shape(info, spec, batch), expected, random)
            for spec in info.inputs
        }
        for batch in _BATCHES
    ]


def _shape(info: BundleInfo, spec: TensorSpec, batch: int) -> list[int]:
    """Choose a size for each of an input's axes, or ask the user where there is no default."""
    sizes = [spec.size(axis) for axis in range(len(spec.shape))]
    if spec.shape and (axis := spec.batch_axis) is not None:
        sizes[axis] = spec.fixed(axis) or info.fixed_batch or batch
    if all(sizes):
        return [size or 1 for size in sizes]
    is_signal = spec.dtype.startswith("float") and "mask" not in spec.name.lower()
    # The second axis of token ids or of a mask is the sequence length, and any length will do.
    if not is_signal and len(sizes) <= 2:
        return [size or _TOKENS for size in sizes]
    is_streaming = any(
        _STATE_NAMES.search(other.name) for other in info.inputs if other is not spec
    )
    if is_streaming and spec is info.batched_input and len(sizes) == 2:
        return [size or _FRAME for size in sizes]
    usual = 1 if _STATE_NAMES.search(spec.name) else 224 if len(sizes) > 3 else _FRAME
    example = (1 if a == spec.batch_axis else spec.fixed(a) or usual for a in range(len(sizes)))
    raise InputError(
        f"The size of the input {spec} is not fixed in the model.",
        f"Give a size to measure at, such as --shape {spec.name}={'x'.join(map(str, example))}",
    )


def _values(
    spec: TensorSpec, shape: list[int], expected: Expected, random: np.random.Generator
) -> NDArray[Any]:
    if "mask" in spec.name.lower():
        return np.ones(shape, spec.dtype)
    if spec.name in expected or spec.dtype == TEXT:
        return np.asarray(random.choice(expected.get(spec.name, _TEXTS), shape)).astype(spec.dtype)
    if setting := usual_setting(spec.name):
        return np.full(shape, setting, spec.dtype)
    # A lone number is often a divisor or a count, which should not be zero or negative.
    if spec.batch_axis is None and max(shape, default=1) == 1:
        return np.ones(shape, spec.dtype)
    if spec.dtype.startswith("float"):
        return np.asarray(random.standard_normal(shape)).astype(spec.dtype)
    limit = 256 if spec.dtype == "uint8" else 1
    return np.asarray(random.integers(0, limit, shape)).astype(spec.dtype)
