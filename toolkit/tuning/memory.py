"""Keeping the models that `tune` times together within a limit on memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from toolkit.backends import Backend
from toolkit.bundle import Bundle

# With the process that runs `tune`, this makes 8 GB.
_MAX_BYTES = 7.3e9
# ONNX Runtime holds this multiple of a model's files. OpenVINO holds this multiple of the float
# model's, even for int8, and so other backends are taken to. Both were measured on BART-large.
_OF_OWN_SIZE, _OF_FLOAT_SIZE = 1.45, 3.0

_Item = TypeVar("_Item")


def memory_for(bundle: Bundle, base: Bundle, backend: Backend) -> float:
    """Estimate the bytes that one instance of a variant of `base` takes."""
    if backend.name == "onnxruntime":
        return _OF_OWN_SIZE * bundle.size_bytes
    return _OF_FLOAT_SIZE * base.size_bytes


def room_beside(base: Bundle, backend: Backend) -> float:
    """Return the bytes that are left beside the reference and its copy."""
    return _MAX_BYTES - 2 * memory_for(base, base, backend)


def groups_within(
    items: Sequence[_Item], bytes_of: Callable[[_Item], float], room: float, most: int
) -> Iterator[list[_Item]]:
    """Divide items, in order, into groups that fit. One that never fits has a group of its own."""
    group: list[_Item] = []
    for item in items:
        if group and (len(group) == most or sum(map(bytes_of, [*group, item])) > room):
            yield group
            group = []
        group.append(item)
    yield group
