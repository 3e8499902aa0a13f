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
# Texts are held padded to the longest, at four bytes a character.
MAX_TEXT_BYTES = 1 << 28

DTYPES = {
    "BOOL": "bool",
    **{
        f"{sign.upper()}INT{bits}": f"{sign}int{bits}"
        for sign in ("u", "")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": TEXT,
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_BY_DTYPE = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
_ALLOWED: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}

Buffer = bytes | memoryview


def fault(name: str, cause: str) -> InputError:
    return InputError(f"The tensor {name[:100]!r} {cause}.")


def datatype_of(array: NDArray[Any]) -> str:
    return "BYTES" if array.dtype.kind in "OU" else _BY_DTYPE[array.dtype]


def from_raw(name: str, datatype: object, shape: object, raw: Buffer) -> NDArray[Any]:
    """Little-endian, in row order. Each text follows its length in four bytes."""
    dtype, sizes = _declared(name, datatype, shape)
    if dtype == TEXT:
        return _texts(name, _split(name, raw, math.prod(sizes)), sizes)
    own = np.dtype(dtype).newbyteorder("<")
    if len(raw) != (needed := math.prod(sizes) * own.itemsize):
        raise fault(name, f"has {len(raw):,} bytes, and {datatype} {list(sizes)} takes {needed:,}")
    values = (
        np.frombuffer(raw, np.uint8).astype(bool) if dtype == "bool" else np.frombuffer(raw, own)
    )
    return values.reshape(sizes)


def from_values(name: str, datatype: object, shape: object, data: object) -> NDArray[Any]:
    """`data` is a flat list, or lists nested as the shape says."""
    dtype, sizes = _declared(name, datatype, shape)
    nesting, flat = flattened(name, data if isinstance(data, list) or sizes else [data])
    if len(flat) != math.prod(sizes) or nesting not in (sizes, (len(flat),)):
        given = f"{len(flat):,} values" if len(nesting) < 2 else f"data nested as {list(nesting)}"
        raise fault(name, f"has {given}, which does not fit its shape {list(sizes)}")
    allowed = {str, bytes} if dtype == TEXT else _ALLOWED[np.dtype(dtype).kind]
    if not allowed.issuperset(map(type, flat)):
        odd = next(own for own in flat if type(own) not in allowed)
        raise fault(name, f"holds {_shown(odd)}, which is not {datatype}")
    if dtype == TEXT:
        return _texts(name, flat, sizes)
    try:
        with np.errstate(over="raise"):
            return np.array(flat, dtype).reshape(sizes)
    except (OverflowError, FloatingPointError):
        raise fault(name, f"holds a number that is out of range for {datatype}") from None


def flattened(name: str, data: object) -> tuple[tuple[int, ...], list[Any]]:
    """How lists are nested, and what the innermost hold."""
    if not isinstance(data, list):
        raise fault(name, "has no list of data")
    nesting, flat = [len(data)], data
    while flat and isinstance(flat[0], list):
        if len(nesting) == MAX_RANK:
            raise fault(name, f"is nested deeper than the limit of {MAX_RANK}")
        if set(map(type, flat)) != {list} or len(set(map(len, flat))) > 1:
            raise fault(name, "has nested lists of different lengths")
        nesting.append(len(flat[0]))
        flat = list(chain.from_iterable(flat))
    return tuple(nesting), flat


def to_raw(array: NDArray[Any]) -> Buffer:
    if array.dtype.kind in "OU":
        texts = (str(own).encode() for own in array.flat)
        return b"".join(_LENGTH.pack(len(own)) + own for own in texts)
    return (
        np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
    )


def _declared(name: str, datatype: object, shape: object) -> tuple[str, tuple[int, ...]]:
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise fault(name, f"has the datatype {_shown(datatype)}, not one of {', '.join(DTYPES)}")
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise fault(name, "needs a shape: a list of whole numbers from 0 up")
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise fault(
            name, f"has a shape over the limit of {MAX_RANK} axes or {MAX_ELEMENTS:,} values"
        )
    return DTYPES[datatype], tuple(shape)


def _split(name: str, raw: Buffer, count: int) -> list[bytes]:
    parts: list[bytes] = []
    at = 0
    while at + _LENGTH.size <= len(raw) and len(parts) < count:
        (length,), at = _LENGTH.unpack_from(raw, at), at + _LENGTH.size
        parts.append(bytes(raw[at : (at := at + length)]))
    if len(parts) != count or at != len(raw):
        raise fault(name, f"has bytes that do not divide into the {count:,} texts of its shape")
    return parts


def _texts(name: str, items: list[Any], sizes: tuple[int, ...]) -> NDArray[Any]:
    if 4 * len(items) * max(map(len, items), default=0) > MAX_TEXT_BYTES:
        raise fault(name, f"has texts that, padded to the longest, pass {MAX_TEXT_BYTES >> 20} MiB")
    try:
        texts = [own if isinstance(own, str) else own.decode() for own in items]
    except UnicodeError:
        raise fault(name, "has a text that is not UTF-8") from None
    return np.array(texts, np.str_).reshape(sizes)


def _shown(value: object) -> str:
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]
