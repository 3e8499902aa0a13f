"""The data that `eval` scores on, which is held a chunk at a time."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from toolkit import progress
from toolkit.data import Examples
from toolkit.data.examples import concatenate, with_own_label_places
from toolkit.data.spool import Spool
from toolkit.data.tables import CHUNK_ROWS
from toolkit.errors import InputError

# Every chunk is told of this many distinct labels, which is more than a model has classes. Beyond
# that they are numbers or texts, each of which has a meaning of its own.
_MAX_SHARED_LABELS = 30_000


class Dataset:
    """Chunks of examples. Each comes with the labels and options of all, so all are read alike."""

    def __init__(self, chunks: Iterable[Examples]) -> None:
        self._chunks: Spool[Examples] = Spool()
        self._label_places: dict[str, str] = {}
        self._options: dict[str, Any] = {}
        self._count, self.has_labels = 0, False
        with warning_once():
            for chunk in filter(len, chunks):
                self._chunks.add_block([with_own_label_places(chunk)])
                self._count += len(chunk)
                self._options |= chunk.options
                self.has_labels |= bool(chunk.labels)
                if len(self._label_places) < _MAX_SHARED_LABELS:
                    self._label_places = self._places_with(chunk)
        if not self._count:
            raise InputError("The data has no examples that can be used.", "Give it some.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Examples]:
        for chunk in self._chunks:
            labels = chunk.labels or (("",) * len(chunk) if self.has_labels else None)
            places = self._places_with(chunk)
            yield replace(chunk, labels=labels, label_places=places, options=self._options)

    def _places_with(self, chunk: Examples) -> dict[str, str]:
        known = self._label_places
        return known | {k: place for k, place in chunk.label_places.items() if k not in known}

    def sample(self, limit: int | None) -> "Dataset":
        """Draw the examples that `Examples.sample` would."""
        if limit is not None and limit < 1:
            raise InputError(f"A limit of {limit} leaves no examples.", "Use 1 or more.")
        if limit is None or limit >= len(self):
            return self
        ranks = np.fromiter(iter(random.Random(0).random, None), float, len(self))
        return Dataset(self.take(np.sort(np.argsort(ranks, kind="stable")[:limit])))

    def take(self, indices: Sequence[int] | np.ndarray[Any, Any]) -> Iterator[Examples]:
        """Yield the examples at these rising indices, joined into chunks of the usual size."""
        start, count = 0, 0
        parts: list[Examples] = []
        for chunk in self:
            first, stop = np.searchsorted(indices, [start, start + len(chunk)])
            if first < stop:
                if count >= CHUNK_ROWS or (parts and parts[0].source != chunk.source):
                    yield _joined(parts)
                    parts, count = [], 0
                part = chunk.take([int(index) - start for index in indices[first:stop]])
                # One copy of the shared labels is enough for the joined chunk.
                parts.append(with_own_label_places(part) if parts else part)
                count += len(part)
            start += len(chunk)
        yield _joined(parts)

    def lines(self) -> Iterator[int]:
        """Yield each example's line in its file, or else its index."""
        start = 0
        for chunk in self._chunks:
            yield from chunk.lines or range(start, start + len(chunk))
            start += len(chunk)


def _joined(parts: Sequence[Examples]) -> Examples:
    lines = tuple(chain.from_iterable(part.lines or () for part in parts))
    return replace(concatenate(parts), lines=lines or None)


@contextmanager
def warning_once() -> Iterator[None]:
    """Give each distinct warning once, at the end, though every chunk may repeat it."""
    keeper = progress.WarningKeeper()
    try:
        with progress.reporting_to(keeper):
            yield
    finally:
        for text in dict.fromkeys(keeper.kept):
            progress.warn(text)
