"""What the tasks that read text share."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, Feed, feed_texts, read_texts
from toolkit.data.columns import LabelNames
from toolkit.data.tables import LABEL_NAMES
from toolkit.data.texts import TEXT_SUFFIXES
from toolkit.errors import InputError
from toolkit.files import value_digest
from toolkit.tasks.base import Options, Prediction, Task
from toolkit.tasks.encoding import Encoder, Row
from toolkit.tasks.engine import Engine
from toolkit.tasks.raw_outputs import undecoded

# Larger batches multiply no faster, and their tensors leave the cache.
_BATCH_TOKENS = 640

REFERENCE_TEXTS = (
    ["A warm and funny film."],
    [
        "Dull.",
        "The soup was cold, the waiter was rude, and we waited an hour for the bill.",
        "Café prices rose 3% in March; nobody seemed to mind.",
    ],
    ["It starts slowly, but the last act is wonderful and I would gladly see it again. " * 8],
)


class CutOptions(Options):
    """A text is always cut to what the model takes, and padding changes no answer."""

    max_length: int | None = Field(None, ge=4)
    truncation: (
        bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None
    ) = None
    padding: bool | str | None = None


class TextTask(Task):
    label_names: ClassVar[LabelNames] = LABEL_NAMES
    # What a made-up text is paired with.
    _question: ClassVar[str | None] = None

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.encoder = Encoder.of(bundle)
        self.can_batch = self.encoder.takes("mask") and self.info.fixed_batch is None

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return read_texts(path, columns, cls.label_names)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        feeds = []
        for is_file, run in groupby(arguments, names_a_file):
            texts = list(run)
            if is_file:
                feeds += [feed_texts(path, columns) for path in texts]
            else:
                feeds.append(
                    feed_texts([t.encode(errors="replace").decode() for t in texts], Columns())
                )
        # Each one's first chunk shows whether it has pairs.
        chunks = [iter(feed.chunks) for feed in feeds]
        firsts = list(map(next, chunks))
        if len({first.pairs is None for first in firsts}) > 1:
            raise InputError("A table of pairs cannot be mixed with other inputs.", "Run it alone.")
        whole = (chain([first], rest) for first, rest in zip(firsts, chunks, strict=True))
        return Feed(chain.from_iterable(whole), sum(feed.count or 0 for feed in feeds))

    def predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        return [found for piece in examples.pieces() for found in self._predict(engine, piece)]

    def _predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        """For few enough examples to tokenize at once."""
        raise NotImplementedError

    def _mind_pairs(self, engine: Engine, examples: Examples) -> None:
        """For a task that has no use for a second text."""
        if examples.pairs:
            engine.warn_once(f"{self.name} reads only the first text of each pair.")

    def _rows(self, examples: Examples) -> list[Row]:
        """What the model sees of them: at least one row for each."""
        return self.encoder.rows(examples.inputs, examples.pairs)[0]

    def digests(self, examples: Examples) -> list[str]:
        pairs = zip(examples.inputs, examples.pairs or [""] * len(examples), strict=True)
        return [value_digest([a.casefold().split(), b.casefold().split()]) for a, b in pairs]

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        # Few at a time, as a caller may want only the first.
        for start in range(0, len(examples), 64):
            for row in self._rows(examples.take(range(len(examples))[start : start + 64])):
                yield self.encoder.tensors([row])

    def together(self, examples: Examples) -> Tensors:
        return self.encoder.tensors(self._rows(examples)[: len(examples)])

    def prepare(self, texts: Sequence[str]) -> Tensors:
        return self.encoder.tensors(self.encoder.rows(texts)[0])

    def reference_inputs(self) -> list[Tensors]:
        return [self.prepare(texts) for texts in REFERENCE_TEXTS]

    def write_sample(
        self, folder: Path, count: int, length: int | None
    ) -> tuple[Path, dict[str, Any]]:
        extra = len(self.encoder.rows([""], [self._question] if self._question else None)[0][0].ids)
        room = max(self.encoder.limit(length) - extra, 1)
        long = REFERENCE_TEXTS[2][0] * (1 + room // 64)
        (encoding,) = self.encoder.encode([long], offsets=True, add_special_tokens=False)
        text = long[: encoding.offsets[:room][-1][1]]
        path = folder / "sample.jsonl"
        path.write_text(f"{json.dumps(self._sample(text))}\n" * count)
        return path, {}

    def _sample(self, text: str) -> dict[str, str]:
        return {"text": text}

    def _outputs(
        self,
        engine: Engine,
        rows: Sequence[Row],
        examples: Examples,
        *names: str,
        others: list[Prediction],
    ) -> Iterator[tuple[Sequence[int], list[NDArray[Any]]]]:
        """Batch by batch, the rows' places and these outputs; by default the main one.

        If the engine keeps the other outputs, each row's go into its place in `others`.
        """
        names = names or (self.info.main_output.name,)
        unread = [spec.name for spec in self.info.outputs if spec.name not in names]
        batches = self.encoder.batches(rows, engine.most_rows, _BATCH_TOKENS, engine.may_pad)
        for places, outputs in engine.outputs(batches, len(rows), len(examples)):
            values = [outputs[name] for name in names]
            if any(value.dtype.kind == "f" and np.isnan(value).any() for value in values):
                raise self._nan(self.encoder.tokenizer.decode(rows[places[0]].ids))
            if engine.keeps_outputs and unread:
                padded = self.encoder.fixed_length or max(len(rows[own].ids) for own in places)
                for at, place in enumerate(places):
                    found = undecoded(self.info, outputs, names, at, len(places))
                    others[place] = {"outputs": self._unpadded(found, padded, rows[place])}
            yield places, values

    def _unpadded(self, outputs: dict[str, Any], padded: int, row: Row) -> dict[str, Any]:
        """Cut the padding off one row's outputs that have an entry for each token."""
        for spec in self.info.outputs:
            is_per_token = spec.batch_axis == 0 and spec.fixed(1) == self.encoder.fixed_length
            if is_per_token and np.shape(outputs.get(spec.name, 0))[:1] == (padded,):
                outputs[spec.name] = outputs[spec.name][: len(row.ids)]
        return outputs

    def _per_token(
        self, engine: Engine, rows: Sequence[Row], examples: Examples, *names: str
    ) -> tuple[list[list[NDArray[Any]]], list[Prediction]]:
        """For each row, these outputs without their padding, and the others if they are kept."""
        others: list[Prediction] = [{}] * len(rows)
        found: list[list[NDArray[Any]]] = [[]] * len(rows)
        for places, values in self._outputs(engine, rows, examples, *names, others=others):
            for index, place in enumerate(places):
                found[place] = [value[index, : len(rows[place].ids)] for value in values]
        return found, others

    def _width_per_token(self, name: str, what: str) -> tuple[int, ...]:
        """The shape that an output has for each token. It is refused if it has none."""
        case = read_cases(self.bundle.path)[0]
        tokens, output = next(iter(case.inputs.values())), case.outputs[name]
        if output.shape[:2] != tokens.shape or output.dtype.kind != "f":
            raise self._unfit(name, f"{what} for each token")
        return output.shape[2:]


def names_a_file(argument: str) -> bool:
    """A word that happens to be a file's name stays a word, unless it reads as a path."""
    exists = os.path.exists(argument)  # noqa: PTH110  (Path.exists raises on a long sentence)
    is_one_word = not any(character.isspace() for character in argument)
    if argument.lower().endswith(TEXT_SUFFIXES):
        return exists or is_one_word
    has_suffix = re.search(r"\.[a-z]\w*$", argument) is not None and "://" not in argument
    return "/" in argument and argument != "/" and (exists or (is_one_word and has_suffix))
