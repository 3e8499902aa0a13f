"""Passing tensors between a process and its worker, through a file in memory that both map.

The writer puts a message and its tensors in the buffer, and sends only their location to the
reader. Both processes are toolkit's own, so the message can be a pickle.
"""

import math
import mmap
import os
import pickle
import tempfile
from collections.abc import Sequence
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors

# The offset and the length of a message in its buffer.
Location = tuple[int, int]

_ALIGNMENT = 64


class SharedBuffer:
    """Holds one message at a time, and grows as needed.

    Use one for each direction, because a model's outputs may be views of its inputs.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._memory: mmap.mmap | None = None

    @classmethod
    def create(cls) -> Self:
        # Unlike /dev/shm, a memfd is not limited to 64 MB in a container, and is never left behind.
        if hasattr(os, "memfd_create"):
            return cls.attach(os.memfd_create("toolkit"))
        return cls(tempfile.TemporaryFile(buffering=0))

    @classmethod
    def attach(cls, descriptor: int) -> Self:
        """Open a buffer by its file descriptor, such as one that a worker has inherited."""
        return cls(os.fdopen(descriptor, "r+b", buffering=0))

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._memory = None
        self._file.close()

    def write(self, message: object, groups: Sequence[Sequence[Tensors]]) -> Location:
        """Store a message and groups of tensors. Each group is concatenated into one batch."""
        layouts, copies, end = [], [], 0
        for group in groups:
            layout = {}
            for name in group[0]:
                parts = [_without_objects(tensors[name]) for tensors in group]
                dtype, shape = parts[0].dtype, parts[0].shape
                if len(parts) > 1:
                    dtype, shape = np.result_type(*parts), (sum(map(len, parts)), *shape[1:])
                layout[name] = shape, dtype.str, end
                copies.append((parts, shape, dtype, end))
                end += math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
            layouts.append(layout)
        header = pickle.dumps((message, layouts), protocol=5)
        memory = self._map(end + len(header))
        for parts, shape, dtype, offset in copies:
            target = np.ndarray(shape, dtype, memory, offset)
            if len(parts) > 1:
                np.concatenate(parts, out=target)
            else:
                target[...] = parts[0]
        memory[end : end + len(header)] = header
        return end, len(header)

    def read(self, location: Location, *, copy: bool) -> tuple[Any, list[dict[str, NDArray[Any]]]]:
        """Return the message and its batches. Without `copy`, they last until the next write."""
        start, length = location
        memory = self._map(start + length)
        message, layouts = pickle.loads(memory[start : start + length])
        batches: list[dict[str, NDArray[Any]]] = [{} for _ in layouts]
        for batch, layout in zip(batches, layouts, strict=True):
            for name, (shape, dtype, offset) in layout.items():
                view = np.ndarray(shape, dtype, memory, offset)
                batch[name] = view.copy() if copy else view
        return message, batches

    def _map(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            if os.fstat(self.fileno()).st_size < size:
                self._file.truncate(1 << size.bit_length())
            self._memory = mmap.mmap(self.fileno(), 0)
        return self._memory


def _without_objects(array: NDArray[Any]) -> NDArray[Any]:
    """Convert Python strings, which are only pointers in an array, to fixed-width text."""
    return array.astype(str) if array.dtype.hasobject else array
