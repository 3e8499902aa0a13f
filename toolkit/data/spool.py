"""A long sequence that is kept in a temporary file, so that memory stays flat."""

import os
import pickle
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from toolkit.data.tables import in_chunks
from toolkit.files import writing_to

_Item = TypeVar("_Item")


class Spool(Sequence[_Item]):
    """A sequence that grows by blocks. Only the last stays in memory, so one block needs no file.

    Iterating is quick. Indexing reads a whole block, unless it was the last one read.
    """

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._last: list[_Item] = []
        self._cached: tuple[int, list[_Item]] = -1, []
        # Where each block starts, among the items and in the file.
        self._starts, self._offsets = [0], [0]
        for block in in_chunks(items):
            self.add_block(block)

    def add_block(self, block: list[_Item]) -> None:
        if not block:
            return
        if self._last:
            with writing_to(Path(tempfile.gettempdir())):
                pickle.dump(self._last, self._file)
                self._file.flush()
            self._starts.append(len(self))
            self._offsets.append(self._file.tell())
        self._last = block

    def __len__(self) -> int:
        return self._starts[-1] + len(self._last)

    def __iter__(self) -> Iterator[_Item]:
        for number in range(len(self._starts)):
            yield from self._block(number)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[own] for own in at]
        number = bisect_right(self._starts, at) - 1
        if self._cached[0] != number:
            self._cached = number, self._block(number)
        return self._cached[1][at - self._starts[number]]

    def _block(self, number: int) -> list[_Item]:
        if number == len(self._starts) - 1:
            return self._last
        start, stop = self._offsets[number : number + 2]
        # The file has no name, and holds only what this object wrote.
        block: list[_Item] = pickle.loads(os.pread(self._file.fileno(), stop - start, start))
        return block

    @cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as this object)
        weakref.finalize(self, file.close)
        return file
