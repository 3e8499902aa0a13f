"""Moving calibration samples through a graph a step at a time, with memory that stays flat.

What is in flight waits in nameless files, which the system frees however the process ends.
"""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.files import home
from toolkit.graph.index import Graph, reads
from toolkit.graph.subgraphs import Part

# An input of this many values (a photo) is work enough for one call. Smaller ones are stacked.
_CALL_VALUES = 4096


class _Shelf:
    """One tensor's value in each batch of a chunk."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=home())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[tuple[int, tuple[int, ...], np.dtype[Any]]] = []

    def append(self, value: NDArray[Any]) -> None:
        self._places.append((self._file.seek(0, 2), value.shape, value.dtype))
        self._file.write(np.ascontiguousarray(value).data)

    def __getitem__(self, batch: int) -> NDArray[Any]:
        offset, shape, dtype = self._places[batch]
        value = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(value.reshape(-1).view(np.uint8).data)
        return value

    def stand_in(self) -> NDArray[Any]:
        return np.empty(0, self._places[0][2])


@dataclass
class _Chunk:
    """Samples that move together, and where in the graph they are."""

    samples: int
    batches: int
    held: dict[str, _Shelf]
    done: set[str] = field(default_factory=set)


class Samples:
    """Single samples, read as they are needed. Only those of one shape share a batch, unpadded."""

    def __init__(self, inputs: Iterable[Tensors], stackable: bool) -> None:
        self._inputs, self._stackable = iter(inputs), stackable
        self._chunks: list[_Chunk] = []

    def chunks(self, samples: int) -> list[_Chunk]:
        """The first chunks, with at least this many samples if there are as many."""
        total = 0
        for index in count():
            if total >= samples or (index == len(self._chunks) and not self._read_chunk(total)):
                break
            total += self._chunks[index].samples
        return self._chunks[:index]

    def _read_chunk(self, so_far: int) -> bool:
        first = next(self._inputs, None)
        if first is None:
            return False
        is_small = self._stackable and sum(v.size for v in first.values()) < _CALL_VALUES
        # Growing chunks keep both the open files and the waste few.
        inputs = chain([first], islice(self._inputs, max(512 if is_small else 16, so_far // 3) - 1))
        chunk = _Chunk(0, 0, {name: _Shelf() for name in first})
        for rows in _alike(inputs) if is_small else ([row] for row in inputs):
            for name, shelf in chunk.held.items():
                shelf.append(np.concatenate([r[name] for r in rows]) if rows[1:] else rows[0][name])
            chunk.samples, chunk.batches = chunk.samples + len(rows), chunk.batches + 1
        self._chunks.append(chunk)
        return True


def _alike(inputs: Iterable[Tensors]) -> Iterator[list[Tensors]]:
    by_shape = defaultdict(list)
    for row in inputs:
        by_shape[tuple(value.shape for value in row.values())].append(row)
    for rows in by_shape.values():
        size = max(1, _CALL_VALUES // (2 * sum(value.size for value in rows[0].values())))
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


class Stream:
    """Runs each node at most once for a sample, so a node may change until it is first needed.

    Samples that a step does not ask for stay behind, and catch up when a later step wants them.
    """

    def __init__(self, graph: Graph, samples: Samples) -> None:
        self._graph, self._samples = graph, samples
        self._chunks: list[_Chunk] = []

    def read(self, names: Sequence[str], samples: int) -> Iterator[Tensors]:
        """These tensors, batch by batch. Read it to its end."""
        parts: dict[frozenset[str], Part] = {}
        for chunk in self._first(samples):
            nodes = self._graph.between(chunk.held, names)
            chunk.done.update(node.output[0] for node in nodes)
            waiting = (node for node in self._graph.nodes if node.output[0] not in chunk.done)
            live = {*names, *(name for node in waiting for name in reads(node))}
            made = {name: _Shelf() for node in nodes for name in node.output if name in live}
            used = {*names, *(name for node in nodes for name in reads(node))} & chunk.held.keys()
            if (key := frozenset(chunk.held)) not in parts:
                given = {name: shelf.stand_in() for name, shelf in chunk.held.items()}
                parts[key] = Part(self._graph, given, [*names, *made])
            for batch in range(chunk.batches):
                values = parts[key]({name: chunk.held[name][batch] for name in used})
                for name, shelf in made.items():
                    shelf.append(values[name])
                yield values
            chunk.held = {
                name: shelf for name, shelf in (chunk.held | made).items() if name in live
            }

    def in_flight(self, samples: int) -> Iterator[Tensors]:
        """All that the rest of the graph needs, batch by batch."""
        for chunk in self._first(samples):
            for batch in range(chunk.batches):
                yield {name: shelf[batch] for name, shelf in chunk.held.items()}

    def _first(self, samples: int) -> list[_Chunk]:
        fresh = self._samples.chunks(samples)
        self._chunks += [_Chunk(c.samples, c.batches, c.held) for c in fresh[len(self._chunks) :]]
        return self._chunks[: len(fresh)]
