"""Examples, the record that every reader returns."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from toolkit.data.tables import CHUNK_ROWS
from toolkit.errors import InputError

_CHUNK_CHARACTERS = 2**20


@dataclass(frozen=True)
class BadRow:
    """A row that --skip-bad-rows left out."""

    # How many of the examples come before it.
    position: int
    place: str
    message: str
    kept: dict[str, Any] | None


@dataclass(frozen=True)
class Examples:
    """Texts, absolute image paths or a table's rows, with their labels as written.

    A pipeline's images may also be images, arrays or a file's bytes.
    """

    source: Path
    inputs: tuple[Any, ...]
    pairs: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None
    # For a table's rows: its columns' names, and where each row stands in the source.
    names: tuple[str, ...] | None = None
    lines: tuple[int, ...] | None = None
    # For each example, the cells of its row that `run` carries into the result.
    kept: tuple[dict[str, Any], ...] | None = field(default=None, kw_only=True)
    # For a table's rows: whether their numbers are written as 1,5.
    decimal_comma: bool = field(default=False, kw_only=True)
    # Whether a row that the model cannot take is to be skipped, and the rows skipped so far.
    skip_bad_rows: bool = field(default=False, kw_only=True)
    skipped: tuple[BadRow, ...] = field(default=(), kw_only=True)
    # For queries: the images among which each is looked for.
    gallery: tuple[str, ...] = ()
    # For texts that are queries: the file of the documents to search, from `keep_corpus`. With
    # candidates, each query is compared only with the documents that have those ids.
    corpus: Path | None = field(default=None, kw_only=True)
    candidates: tuple[tuple[str, ...], ...] | None = field(default=None, kw_only=True)
    # For photos whose labels are boxes or masks: the id and the name of each of the data's classes.
    classes: tuple[tuple[int, str], ...] = field(default=(), kw_only=True)
    # A pipeline's options, which apply to every example.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Where each label first stands. A sample keeps them all, so that what a label means never
    # depends on which examples were drawn.
    label_places: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    # The message and the hint to raise if labels are needed and there are none.
    why_unlabelled: tuple[str, str] | None = field(default=None, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.inputs)

    def sample(self, limit: int | None) -> "Examples":
        """Draw at most `limit` examples with a fixed seed, and keep them in their order."""
        if limit is not None and limit < 1:
            raise InputError(f"A limit of {limit} leaves no examples.", "Use 1 or more.")
        if limit is None or limit >= len(self):
            return self
        return self.take(sorted(self.random_order()[:limit]))

    def shuffled(self) -> "Examples":
        # With the seed that `sample` uses, the order would be correlated with the draw.
        return self.take(self.random_order(seed=1))

    def random_order(self, seed: int = 0) -> list[int]:
        # Python keeps only `random()` stable between versions, not `sample` or `shuffle`.
        draw = random.Random(seed).random
        ranks = [draw() for _ in self.inputs]
        return sorted(range(len(self)), key=ranks.__getitem__)

    def pieces(self) -> Iterator["Examples"]:
        """Split the examples, in order, into pieces that are small enough to tokenize at once."""
        sizes = sum(map(len, self.inputs)) + sum(map(len, self.pairs or ()))
        step = max(min(len(self) * _CHUNK_CHARACTERS // max(sizes, 1), CHUNK_ROWS), 1)
        for start in range(0, len(self), step):
            yield self if step >= len(self) else self.take(range(len(self))[start : start + step])

    def take(self, rows: Sequence[int]) -> "Examples":
        def pick(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(values[index] for index in rows)

        return replace(
            self,
            inputs=pick(self.inputs),
            pairs=self.pairs and pick(self.pairs),
            labels=self.labels and pick(self.labels),
            lines=self.lines and pick(self.lines),
            kept=self.kept and pick(self.kept),
            candidates=self.candidates and pick(self.candidates),
            skipped=(),
        )

    def chunk(self, start: int) -> "Examples":
        """Return the chunk that begins at `start`, with the skipped rows that belong in it."""
        rows, last = range(len(self))[start : start + CHUNK_ROWS], len(self) - 1
        skipped = (row for row in self.skipped if min(row.position, last) in rows)
        moved = tuple(replace(row, position=row.position - start) for row in skipped)
        return replace(self.take(rows), skipped=moved)


@dataclass(frozen=True)
class Feed:
    """Examples that come a chunk at a time, so that memory stays flat."""

    chunks: Iterable[Examples]
    # The number of examples, which is unknown for an iterator.
    count: int | None

    @classmethod
    def of(cls, examples: Examples) -> "Feed":
        return cls(map(examples.chunk, range(0, len(examples), CHUNK_ROWS)), len(examples))


def concatenate(chunks: Iterable[Examples]) -> Examples:
    """Join one or more chunks of the same kind."""
    first, *_ = parts = list(chunks)
    starts = accumulate(map(len, parts), initial=0)
    whole = replace(
        first,
        inputs=tuple(text for part in parts for text in part.inputs),
        pairs=first.pairs and tuple(text for part in parts for text in part.pairs or ()),
        lines=first.lines and tuple(line for part in parts for line in part.lines or ()),
        candidates=first.candidates and tuple(c for part in parts for c in part.candidates or ()),
        kept=tuple(cells for part in parts for cells in part.kept or ())
        if all(part.kept for part in parts)
        else None,
        decimal_comma=any(part.decimal_comma for part in parts),
        skipped=tuple(
            replace(row, position=start + row.position)
            for part, start in zip(parts, starts, strict=False)
            for row in part.skipped
        ),
    )
    if not any(part.labels for part in parts):
        return whole
    places: dict[str, str] = {}
    for part in parts:
        places |= {k: place for k, place in part.label_places.items() if k not in places}
    labels = tuple(label for part in parts for label in part.labels or [""] * len(part))
    return replace(whole, labels=labels, label_places=places, why_unlabelled=None)


def with_labels(
    examples: Examples, labels: Sequence[str], lines: Sequence[int], unit: str
) -> Examples:
    """Attach the labels found on `lines` of the source, unless all of them are empty."""
    if not any(labels):
        return examples
    places: dict[str, str] = {}
    for label, line in zip(labels, lines, strict=True):
        if label not in places:
            places[label] = f"{examples.source}, {unit} {line}"
    return replace(examples, labels=tuple(labels), label_places=places, why_unlabelled=None)


def with_own_label_places(examples: Examples) -> Examples:
    """Forget the labels that only other examples of the source have."""
    places = examples.label_places
    own = {label: places[label] for label in examples.labels or () if label in places}
    return replace(examples, label_places=own)
