"""The shapes that Triton's model configuration declares, and the requests that depend on them."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import InputError, SystemFault
from toolkit.protocol.tensors import DTYPES, from_raw, tensor_error

# The size of an axis that can vary.
FREE = -1


@dataclass(frozen=True)
class DeclaredShape:
    """A tensor's shape for clients, and its shape for the model if that differs."""

    dims: tuple[int, ...]
    reshape: tuple[int, ...] | None = None
    # Whether a batch axis comes before both.
    has_batch: bool = False

    @property
    def for_clients(self) -> tuple[int, ...]:
        return (FREE, *self.dims) if self.has_batch else self.dims

    @property
    def for_model(self) -> tuple[int, ...]:
        sizes = self.dims if self.reshape is None else self.reshape
        return (FREE, *sizes) if self.has_batch else sizes

    def to_model(self, name: str, value: NDArray[Any]) -> NDArray[Any]:
        """Give a client's input the shape that the model takes."""
        if (reshaped := _reshaped(value, self.for_clients, self.for_model)) is None:
            expected = list(self.for_clients)
            raise tensor_error(name, f"has the shape {list(value.shape)}, and must be {expected}")
        return reshaped

    def to_client(self, name: str, value: NDArray[Any]) -> NDArray[Any]:
        """Give the model's output the shape that clients expect."""
        if (reshaped := _reshaped(value, self.for_model, self.for_clients)) is None:
            raise SystemFault(
                f"The output {name} has the shape {list(value.shape)}, and the model's "
                f"configuration says {list(self.for_model)}.",
                "Correct its `reshape` in config.pbtxt.",
            )
        return reshaped

    def read_raw(self, name: str, datatype: str, body: bytes) -> NDArray[Any]:
        """Decode the body of a raw binary request, which is one tensor with no header.

        As in Triton, a batch has one row, and the body's length gives the size of one free axis.
        """
        shape = [1, *self.dims] if self.has_batch else list(self.dims)
        fixed = math.prod(size for size in shape if size != FREE)
        if shape.count(FREE) > 1 or (datatype == "BYTES" and fixed != 1):
            raise InputError(
                f"The shape of the input {name}, {list(self.for_clients)}, cannot be worked out "
                "from a raw binary request.",
                "Send the tensor with a JSON header that gives its shape.",
            )
        if datatype == "BYTES":
            return from_raw(name, datatype, [1] * len(shape), struct.pack("<I", len(body)) + body)
        if FREE in shape:
            step = fixed * np.dtype(DTYPES[datatype]).itemsize
            if not body or not step or len(body) % step:
                raise tensor_error(
                    name,
                    f"has {len(body):,} bytes, and {datatype} {shape} takes a multiple of {step:,}",
                )
            shape[shape.index(FREE)] = len(body) // step
        return from_raw(name, datatype, shape, body)


def _reshaped(
    value: NDArray[Any], source: tuple[int, ...], target: tuple[int, ...]
) -> NDArray[Any] | None:
    """Reshape a value that fits `source`. The free axes keep their sizes and their order."""
    pairs = list(zip(value.shape, source, strict=False))
    if value.ndim != len(source) or any(wanted not in (FREE, size) for size, wanted in pairs):
        return None
    free = (size for size, wanted in pairs if wanted == FREE)
    return value.reshape([next(free) if size == FREE else size for size in target])
