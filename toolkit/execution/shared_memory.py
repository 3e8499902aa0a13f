"""Messages and their tensors, in a file in memory that the front and one worker both map.

Only a message's place crosses their socket. Both ends are toolkit's own, so it can be a pickle.
"""

import math
import mmap
import os
import pickle
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors

PLACE = struct.Struct("<QQ")

_ALIGNMENT = 64


class Shelf:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._memory: mmap.mmap | None = None

    def put(self, message: object, groups: Sequence[Sequence[Tensors]] = ()) -> bytes:
        """Each group's tensors are joined along their first axis. Returns the place."""
        layouts: list[dict[str, Any]] = []
        end = 0
        for group in groups:
            layouts.append(layout := {})
            for name in group[0]:
                dtype, shape = _joined([own[name] for own in group])
                layout[name] = dtype.str, shape, end
                end += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        head = pickle.dumps((message, layouts), 5)
        memory = self._mapped(end + len(head))
        for group, layout in zip(groups, layouts, strict=True):
            for name, target in _views(memory, layout).items():
                if group[1:]:
                    np.concatenate([own[name] for own in group], out=target)
                else:
                    target[...] = group[0][name]
        memory[end : end + len(head)] = head
        return PLACE.pack(end, len(head))

    def get(self, place: bytes) -> tuple[Any, list[dict[str, NDArray[Any]]]]:
        """The tensors are views, which hold until the next `put`."""
        start, length = PLACE.unpack(place)
        memory = self._mapped(start + length)
        message, layouts = pickle.loads(memory[start : start + length])
        return message, [_views(memory, layout) for layout in layouts]

    def _mapped(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            if os.fstat(self._descriptor).st_size < size:
                os.ftruncate(self._descriptor, 1 << size.bit_length())
            self._memory = mmap.mmap(self._descriptor, 0)
        return self._memory


def _joined(arrays: Sequence[NDArray[Any]]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    first = arrays[0]
    if len(arrays) == 1:
        return first.dtype, first.shape
    return max((own.dtype for own in arrays), key=lambda d: d.itemsize), (
        sum(map(len, arrays)),
        *first.shape[1:],
    )


def _views(memory: mmap.mmap, layout: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    return {
        name: np.ndarray(shape, dtype, memory, at) for name, (dtype, shape, at) in layout.items()
    }
