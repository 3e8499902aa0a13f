"""Tensors as the protocol carries them: a datatype, a shape, and bytes or a list of values."""

import math
import struct
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.bundle import TEXT
from toolkit.errors import InputError

MAX_RANK = 8
MAX_ELEMENTS = 1 << 28
# NumPy pads every text in an array to the longest, at four bytes a character.
MAX_TEXT_BYTES = 1 << 28

# The NumPy dtype for each of the protocol's datatypes.
DTYPES = {
    "BOOL": "bool",
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": TEXT,
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_BY_DTYPE = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
# The Python types that may stand for a value of each kind of dtype.
_ALLOWED: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}

Buffer = bytes | memoryview


class TooLarge(InputError):
    """A request is over the limit on its size."""

    def __init__(self, limit: int, what: str = "The body") -> None:
        super().__init__(f"{what} is over the limit of {limit:,} bytes.")


def tensor_error(name: str, cause: str) -> InputError:
    return InputError(f"The tensor {name[:100]!r} {cause}.")


def datatype_of(array: NDArray[Any]) -> str:
    return "BYTES" if array.dtype.kind in "OU" else _BY_DTYPE[array.dtype]


def from_raw(name: str, datatype: object, shape: object, raw: Buffer) -> NDArray[Any]:
    """Decode little-endian, row-major bytes. Each text follows its length in four bytes."""
    dtype, sizes = _check_header(name, datatype, shape)
    if dtype == TEXT:
        return _text_array(name, _split_texts(name, raw, math.prod(sizes)), sizes)
    little_endian = np.dtype(dtype).newbyteorder("<")
    if len(raw) != (needed := math.prod(sizes) * little_endian.itemsize):
        raise tensor_error(
            name, f"has {len(raw):,} bytes, and {datatype} {list(sizes)} takes {needed:,}"
        )
    if dtype == "bool":
        return np.frombuffer(raw, np.uint8).astype(bool).reshape(sizes)
    return np.frombuffer(raw, little_endian).reshape(sizes)


def from_values(name: str, datatype: object, shape: object, data: object) -> NDArray[Any]:
    """Decode a flat list of values, or lists that are nested as the shape says."""
    dtype, sizes = _check_header(name, datatype, shape)
    nesting, flat = _flatten(name, data if isinstance(data, list) or sizes else [data])
    if len(flat) != math.prod(sizes) or nesting not in (sizes, (len(flat),)):
        given = f"{len(flat):,} values" if len(nesting) < 2 else f"data nested as {list(nesting)}"
        raise tensor_error(name, f"has {given}, which does not fit its shape {list(sizes)}")
    allowed = {str, bytes} if dtype == TEXT else _ALLOWED[np.dtype(dtype).kind]
    if not allowed.issuperset(map(type, flat)):
        wrong = next(value for value in flat if type(value) not in allowed)
        raise tensor_error(name, f"holds {_describe(wrong)}, which is not {datatype}")
    if dtype == TEXT:
        return _text_array(name, flat, sizes)
    try:
        with np.errstate(over="raise"):
            return np.array(flat, dtype).reshape(sizes)
    except (OverflowError, FloatingPointError):
        raise tensor_error(name, f"holds a number that is out of range for {datatype}") from None


def from_nested(name: str, datatype: str, data: list[Any]) -> NDArray[Any]:
    """Decode nested lists that come without a shape."""
    nesting, flat = _flatten(name, data)
    return from_values(name, datatype, list(nesting), flat)


def _flatten(name: str, data: object) -> tuple[tuple[int, ...], list[Any]]:
    """Return the shape of nested lists, and their values in one list."""
    if not isinstance(data, list):
        raise tensor_error(name, "has no list of data")
    nesting, flat = [len(data)], data
    while flat and isinstance(flat[0], list):
        if len(nesting) == MAX_RANK:
            raise tensor_error(name, f"is nested deeper than the limit of {MAX_RANK}")
        if set(map(type, flat)) != {list} or len(set(map(len, flat))) > 1:
            raise tensor_error(name, "has nested lists of different lengths")
        nesting.append(len(flat[0]))
        flat = list(chain.from_iterable(flat))
    return tuple(nesting), flat


def to_raw(array: NDArray[Any]) -> Buffer:
    if array.dtype.kind in "OU":
        texts = (str(value).encode() for value in array.flat)
        return b"".join(_LENGTH.pack(len(text)) + text for text in texts)
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return little_endian.reshape(-1).view(np.uint8).data


def _check_header(name: str, datatype: object, shape: object) -> tuple[str, tuple[int, ...]]:
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise tensor_error(
            name, f"has the datatype {_describe(datatype)}, not one of {', '.join(DTYPES)}"
        )
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise tensor_error(name, "needs a shape: a list of whole numbers from 0 up")
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise tensor_error(
            name, f"has a shape over the limit of {MAX_RANK} axes or {MAX_ELEMENTS:,} values"
        )
    return DTYPES[datatype], tuple(shape)


def _split_texts(name: str, raw: Buffer, count: int) -> list[bytes]:
    parts: list[bytes] = []
    end = 0
    while end + _LENGTH.size <= len(raw) and len(parts) < count:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        parts.append(bytes(raw[start:end]))
    if len(parts) != count or end != len(raw):
        raise tensor_error(
            name, f"has bytes that do not divide into the {count:,} texts of its shape"
        )
    return parts


def _text_array(name: str, items: list[Any], sizes: tuple[int, ...]) -> NDArray[Any]:
    if 4 * len(items) * max(map(len, items), default=0) > MAX_TEXT_BYTES:
        raise tensor_error(
            name, f"has texts that, padded to the longest, pass {MAX_TEXT_BYTES >> 20} MiB"
        )
    try:
        texts = [item if isinstance(item, str) else item.decode() for item in items]
    except UnicodeError:
        raise tensor_error(name, "has a text that is not UTF-8") from None
    return np.array(texts, np.str_).reshape(sizes)


def _describe(value: object) -> str:
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]
