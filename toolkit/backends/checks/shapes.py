"""Checking a caller's tensors against a model's inputs."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from toolkit.backends import Tensors
from toolkit.bundle import TEXT, BundleInfo, TensorSpec
from toolkit.errors import InputError

# A small model runs in less time than checking takes, so valid types and shapes are remembered.
_REMEMBERED = 256
_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_?rate", re.IGNORECASE)


class InputValidator:
    """Applies `conform` for one model, and skips it for types and shapes it has seen before."""

    def __init__(self, info: BundleInfo) -> None:
        self._info, self._count = info, len(info.inputs)
        self._known: set[tuple[str, Any, tuple[int, ...]]] = set()
        # For a model with one input: the type that a float array of a known shape is cast to.
        self._casts: dict[tuple[str, Any, tuple[int, ...]], str] = {}

    def __call__(self, given: Any) -> Tensors:
        if type(given) is dict and len(given) == self._count:
            for name, value in given.items():
                if (
                    type(value) is not np.ndarray
                    or (name, value.dtype, value.shape) not in self._known
                ):
                    break
            else:
                return given
            # Rows of another float type, say, need only the cast that they needed before.
            if type(value) is np.ndarray and (
                dtype := self._casts.get((name, value.dtype, value.shape))
            ):
                return {name: value.astype(dtype)}
        tensors = conform(self._info, given)
        if len(self._known) > _REMEMBERED:
            self._known.clear()
            self._casts.clear()
        if self._count == 1:
            ((name, value),) = tensors.items()
            before = given[name]
            is_float = type(before) is np.ndarray and before.dtype.kind == value.dtype.kind == "f"
            if is_float and before.shape == value.shape and before.dtype != value.dtype:
                self._casts[name, before.dtype, before.shape] = value.dtype.name
        self._known.update((name, value.dtype, value.shape) for name, value in tensors.items())
        return tensors


def conform(info: BundleInfo, given: Mapping[str, ArrayLike]) -> Tensors:
    """Convert the inputs to arrays of the model's own types, or say what does not fit."""
    if not isinstance(given, Mapping):
        raise _mismatch(info, f"The inputs are a {type(given).__name__}, not a dict of arrays.")
    if len(given) != len(info.inputs) or any(spec.name not in given for spec in info.inputs):
        raise _mismatch(info, f"The inputs are named {', '.join(map(str, given)) or 'nothing'}.")
    tensors = {}
    for spec in info.inputs:
        value = _cast(info, spec, np.asarray(given[spec.name]))
        if not _fits(spec, value):
            may_move = spec.name in info.channels_last and value.ndim == 4
            if not (may_move and _fits(spec, moved := value.transpose(0, 2, 3, 1))):
                raise _mismatch(
                    info, f"The input {spec.name} is {'x'.join(map(str, value.shape))}."
                )
            value = np.ascontiguousarray(moved)
        tensors[spec.name] = value
    return tensors


def usual_setting(name: str) -> int | None:
    """Return the value to time with for an input that is a known setting, such as a sample rate."""
    return 16_000 if _SAMPLE_RATE.fullmatch(name) else None


def _cast(info: BundleInfo, spec: TensorSpec, value: NDArray[Any]) -> NDArray[Any]:
    if spec.dtype == TEXT:
        return value.astype(str, copy=False)
    if value.dtype == spec.dtype:
        return value
    if spec.quantized and value.dtype == spec.quantized.dtype:
        return np.asarray(spec.quantized.to_floats(value))
    if not np.can_cast(value.dtype, spec.dtype, "same_kind"):
        raise _mismatch(info, f"The input {spec.name} is {value.dtype}.")
    cast = value.astype(spec.dtype)
    if cast.dtype.kind in "iu" and not np.array_equal(value, cast):
        raise _mismatch(info, f"The input {spec.name} has values too large for its type.")
    return cast


def _fits(spec: TensorSpec, value: NDArray[Any]) -> bool:
    # ONNX does not tell a scalar from a tensor of unknown rank.
    return not spec.shape or (
        value.ndim == len(spec.shape)
        and all(
            size == wanted or (size > 0 and isinstance(wanted, str))
            for size, wanted in zip(value.shape, spec.shape, strict=True)
        )
    )


def _mismatch(info: BundleInfo, cause: str) -> InputError:
    return InputError(cause, f"{info.name} takes {', '.join(map(str, info.inputs))}.")
