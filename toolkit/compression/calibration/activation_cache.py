"""Moving calibration samples through a graph a step at a time, with memory that stays flat.

The activations wait in nameless files, which the system frees however the process ends.
"""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.files import home
from toolkit.graph.nodes import name_of, nodes_between, values_read
from toolkit.graph.runtime import Subgraph

# An input of this many values is work enough for one call. Smaller ones are stacked.
_CALL_VALUES = 4096


class _TensorFile:
    """A file with one tensor's value in each batch of a chunk."""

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

    def empty_like(self) -> NDArray[Any]:
        return np.empty(0, self._places[0][2])


@dataclass
class _Chunk:
    """Samples that move together, with their live tensors and the nodes that they have passed."""

    samples: int
    batches: int
    held: dict[str, _TensorFile]
    done: set[ir.Node] = field(default_factory=set)


class InputBatches:
    """Reads samples as they are needed. Only those of one shape share a batch, with no padding."""

    def __init__(self, inputs: Iterable[Tensors], stackable: bool) -> None:
        self._inputs, self._stackable = iter(inputs), stackable
        self._chunks: list[_Chunk] = []

    def chunks(self, samples: int) -> list[_Chunk]:
        """Return the first chunks, with at least this many samples if there are as many."""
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
        chunk = _Chunk(0, 0, {name: _TensorFile() for name in first})
        for rows in _batches_of_one_shape(inputs) if is_small else ([row] for row in inputs):
            for name, file in chunk.held.items():
                file.append(np.concatenate([r[name] for r in rows]) if rows[1:] else rows[0][name])
            chunk.samples, chunk.batches = chunk.samples + len(rows), chunk.batches + 1
        self._chunks.append(chunk)
        return True


def _batches_of_one_shape(inputs: Iterable[Tensors]) -> Iterator[list[Tensors]]:
    by_shape = defaultdict(list)
    for row in inputs:
        by_shape[tuple(value.shape for value in row.values())].append(row)
    for rows in by_shape.values():
        size = max(1, _CALL_VALUES // (2 * sum(value.size for value in rows[0].values())))
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


class ActivationCache:
    """Runs each node at most once for a sample, so a node may change until it is first needed.

    Samples that a step does not ask for stay behind, and catch up when a later step wants them.
    """

    def __init__(self, model: ir.Model, inputs: InputBatches) -> None:
        self._model, self._inputs = model, inputs
        self._chunks: list[_Chunk] = []
        self._reads = {node: set(map(name_of, values_read(node))) for node in model.graph}

    def read(self, names: Sequence[str], samples: int) -> Iterator[Tensors]:
        """Yield these tensors, batch by batch. The iterator must be read to its end."""
        subgraphs: dict[frozenset[str], Subgraph] = {}
        for chunk in self._first_chunks(samples):
            nodes = nodes_between(self._model.graph, chunk.held, names)
            chunk.done.update(nodes)
            waiting = (reads for node, reads in self._reads.items() if node not in chunk.done)
            live = set(names).union(*waiting)
            outputs = (name_of(value) for node in nodes for value in node.outputs)
            made = {name: _TensorFile() for name in outputs if name in live}
            used = set(names).union(*(self._reads[node] for node in nodes)) & chunk.held.keys()
            if (key := frozenset(chunk.held)) not in subgraphs:
                given = {name: file.empty_like() for name, file in chunk.held.items()}
                subgraphs[key] = Subgraph(self._model, given, [*names, *made])
            for batch in range(chunk.batches):
                values = subgraphs[key]({name: chunk.held[name][batch] for name in used})
                for name, file in made.items():
                    file.append(values[name])
                yield values
            chunk.held = {name: file for name, file in (chunk.held | made).items() if name in live}

    def live_tensors(self, samples: int) -> Iterator[Tensors]:
        """Yield all that the rest of the graph needs, batch by batch."""
        for chunk in self._first_chunks(samples):
            for batch in range(chunk.batches):
                yield {name: file[batch] for name, file in chunk.held.items()}

    def _first_chunks(self, samples: int) -> list[_Chunk]:
        fresh = self._inputs.chunks(samples)
        self._chunks += [_Chunk(c.samples, c.batches, c.held) for c in fresh[len(self._chunks) :]]
        return self._chunks[: len(fresh)]
