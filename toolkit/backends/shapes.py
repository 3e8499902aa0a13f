"""Checking a caller's tensors against a model's inputs."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from toolkit.backends import Tensors
from toolkit.bundle import BundleInfo
from toolkit.errors import InputError


def conform(info: BundleInfo, given: Mapping[str, ArrayLike]) -> Tensors:
    """The inputs as arrays of the model's own types, or an error that says what does not fit."""
    if not isinstance(given, Mapping):
        raise _misfit(info, f"The inputs are a {type(given).__name__}, not a dict of arrays.")
    if len(given) != len(info.inputs) or any(spec.name not in given for spec in info.inputs):
        raise _misfit(info, f"The inputs are named {', '.join(map(str, given)) or 'nothing'}.")
    tensors = {}
    for spec in info.inputs:
        value = np.asarray(given[spec.name])
        if value.dtype != spec.dtype:
            if not np.can_cast(value.dtype, spec.dtype, "same_kind"):
                raise _misfit(info, f"The input {spec.name} is {value.dtype}.")
            given_value, value = value, value.astype(spec.dtype)
            if value.dtype.kind in "iu" and not np.array_equal(given_value, value):
                raise _misfit(info, f"The input {spec.name} has values too large for its type.")
        # ONNX does not tell a scalar from a tensor of unknown rank.
        fits = not spec.shape or (
            value.ndim == len(spec.shape)
            and all(
                size == wanted or (size > 0 and isinstance(wanted, str))
                for size, wanted in zip(value.shape, spec.shape, strict=True)
            )
        )
        if not fits:
            raise _misfit(info, f"The input {spec.name} is {'x'.join(map(str, value.shape))}.")
        tensors[spec.name] = value
    return tensors


def _misfit(info: BundleInfo, cause: str) -> InputError:
    return InputError(cause, f"{info.name} takes {', '.join(map(str, info.inputs))}.")
