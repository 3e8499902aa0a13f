"""The record that every reader returns."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from toolkit.errors import InputError


@dataclass(frozen=True)
class Examples:
    """Absolute photo paths or texts, with their labels as written."""

    source: Path
    inputs: tuple[str, ...]
    pairs: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None
    # Where each label first stands. A sample keeps them all, so that what a label means never
    # depends on which examples were drawn.
    label_places: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    # The cause and the next step, for whoever needs labels and finds none.
    why_unlabelled: tuple[str, str] | None = field(default=None, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.inputs)

    def sample(self, limit: int | None) -> "Examples":
        """At most `limit` examples, drawn with a fixed seed and kept in their order."""
        if limit is not None and limit < 1:
            raise InputError(f"A limit of {limit} leaves no examples.", "Use 1 or more.")
        if limit is None or limit >= len(self):
            return self
        return self.take(sorted(self.random_order()[:limit]))

    def shuffled(self) -> "Examples":
        # Another seed than `sample`'s, whose draw would otherwise come out in a pattern.
        return self.take(self.random_order(seed=1))

    def random_order(self, seed: int = 0) -> list[int]:
        # Python keeps only `random()` stable between versions, not `sample` or `shuffle`.
        draw = random.Random(seed).random
        ranks = [draw() for _ in self.inputs]
        return sorted(range(len(self)), key=ranks.__getitem__)

    def take(self, rows: Sequence[int]) -> "Examples":
        def pick(values: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(values[index] for index in rows)

        return replace(
            self,
            inputs=pick(self.inputs),
            pairs=self.pairs and pick(self.pairs),
            labels=self.labels and pick(self.labels),
        )


def with_labels(examples: Examples, labels: Sequence[str], lines: Sequence[int]) -> Examples:
    """`examples` with the labels found on these lines of its source, unless all are empty."""
    if not any(labels):
        return examples
    places: dict[str, str] = {}
    for label, line in zip(labels, lines, strict=True):
        if label not in places:
            places[label] = f"{examples.source}, line {line}"
    return replace(examples, labels=tuple(labels), label_places=places, why_unlabelled=None)
