"""Texts of any length in, their named entities out."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from toolkit.data import Examples
from toolkit.data.columns import TAG_NAMES
from toolkit.data.labels import given_labels
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError, suggest
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction, softmax
from toolkit.tasks.classify import Lowered, check_label_count
from toolkit.tasks.encoding import Row, span_of, windows
from toolkit.tasks.engine import Engine
from toolkit.tasks.entities import Entity, Token, entities_in, spans_in, split_tag, without_overlaps
from toolkit.tasks.raw_outputs import of_several_rows
from toolkit.tasks.text import TextTask

_Strategy = Literal["none", "simple", "first", "average", "max"]


class _Options(Options):
    aggregation_strategy: Annotated[_Strategy | None, Lowered] = None
    ignore_labels: tuple[str, ...] | None = None
    # The tokens that one window of a long text shares with the next.
    stride: NonNegativeInt | None = None
    # With these, each input is a list of words.
    is_split_into_words: bool = False
    delimiter: str | None = None


@dataclass(frozen=True)
class _Text:
    text: str
    # With the special tokens; `span` has the others.
    whole: Row
    span: range
    offsets: list[tuple[int, int]]
    parts: list[range]

    def rows(self) -> Iterator[Row]:
        before, after = range(self.span.start), range(self.span.stop, len(self.whole.ids))
        return (self.whole.keeping(before, part, after) for part in self.parts)

    def stitched(self, scores: list[NDArray[Any]]) -> NDArray[Any]:
        """Where two windows overlap, each answers for the half in which it sees more around."""
        seams = [(before.stop + after.start) // 2 for before, after in pairwise(self.parts)]
        edges = pairwise([self.span.start, *seams, self.span.stop])
        return np.concatenate(
            [
                own[start - part.start : stop - part.start]
                for own, part, (start, stop) in zip(scores, self.parts, edges, strict=True)
            ]
        )


class TokenClassification(TextTask):
    name = "token-classification"
    metrics = ("f1", "precision", "recall")
    options: ClassVar[type[Options]] = _Options
    run_options: ClassVar[dict[str, Any]] = {"aggregation_strategy": "first"}
    label_names = TAG_NAMES

    @cached_property
    def _labels(self) -> tuple[str, ...]:
        return self.bundle.labels() or tuple(map(str, range(self._class_count())))

    def _class_count(self) -> int:
        name = self.info.main_output.name
        if len(width := self._width_per_token(name, "classes' scores")) != 1:
            raise self._unfit(name, "classes' scores for each token")
        return width[0]

    def check(self) -> None:
        check_label_count(self.info.name, self.bundle.labels(), self._class_count())

    def _texts(self, examples: Examples, options: _Options) -> Iterator[_Text]:
        is_split, gap = options.is_split_into_words, options.delimiter
        gap = " " if gap is None else gap
        encodings = self.encoder.encode(examples.inputs, offsets=True, is_pretokenized=is_split)
        for given, encoding, whole in zip(
            examples.inputs, encodings, self.encoder.whole(encodings), strict=True
        ):
            span, offsets = span_of(encoding), encoding.offsets
            if is_split:
                starts = [0, *accumulate(len(word) + len(gap) for word in given)]
                shifts = (starts[word or 0] for word in encoding.word_ids)
                offsets = [(a + by, b + by) for (a, b), by in zip(offsets, shifts, strict=True)]
            room = self.encoder.max_length - len(whole.ids) + len(span)
            overlap = room // 4 if options.stride is None else options.stride
            if overlap >= room:
                raise InputError(
                    f"stride is {overlap}, and a window has room for {room} tokens.", "Lower it."
                )
            text = gap.join(given) if is_split else given
            yield _Text(text, whole, span, offsets, list(windows(span, room, overlap)))

    def _rows(self, examples: Examples) -> list[Row]:
        return [row for text in self._texts(examples, _Options()) for row in text.rows()]

    def _scored(
        self, engine: Engine, examples: Examples, options: _Options
    ) -> Iterator[tuple[_Text, list[NDArray[Any]], Prediction]]:
        """Each text, with the scores of the tokens in each of its windows and its other outputs."""
        self._mind_pairs(engine, examples)
        with engine.stage("preprocessing"):
            texts = list(self._texts(examples, options))
            rows = [row for text in texts for row in text.rows()]
        per_row, undecoded = self._per_token(engine, rows, examples)
        outputs, others = iter(per_row), iter(undecoded)
        decode = np.asarray if self.info.activations.get(self.info.main_output.name) else softmax
        for text in texts:
            own = [next(outputs)[0][text.span.start :][: len(part)] for part in text.parts]
            yield text, list(map(decode, own)), of_several_rows([next(others) for _ in own])

    def _predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        options = _Options.of(examples.options)
        found = []
        for text, scores, others in self._scored(engine, examples, options):
            if options.stride is None or len(scores) == 1:
                entities = self._entities(text, text.span, text.stitched(scores), options)
            else:
                # As transformers does with a stride: each window's entities compete.
                each = zip(text.parts, scores, strict=True)
                entities = without_overlaps(
                    entity for own in each for entity in self._entities(text, *own, options)
                )
            found.append({"entities": entities, **others})
        return found

    def _entities(
        self, text: _Text, part: range, scores: NDArray[Any], options: _Options
    ) -> list[Entity]:
        tokenizer, tokens = self.encoder.tokenizer, []
        unknown, has_prefix = self._spelling
        for index, place in enumerate(part):
            (start, end), piece = text.offsets[place], tokenizer.id_to_token(text.whole.ids[place])
            if piece == unknown:
                piece, continues = text.text[start:end], False
            elif has_prefix:
                continues = len(piece) != end - start
            else:
                continues = start > 0 and " " not in text.text[start - 1 : start + 1]
            tokens.append(
                Token(piece, scores[index], start, end, text.span.start + index, continues)
            )
        spell = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        ignored = ("O",) if options.ignore_labels is None else options.ignore_labels
        found = entities_in(tokens, self._labels, options.aggregation_strategy or "none", spell)
        return [own for own in found if own.get("entity", own.get("entity_group")) not in ignored]

    @cached_property
    def _spelling(self) -> tuple[str, bool]:
        """The unknown token, and whether a word's later pieces are marked."""
        model = self.encoder.tokenizer.model
        unknown = getattr(model, "unk_token", None) or "<unk>"
        return unknown, bool(getattr(model, "continuing_subword_prefix", None))

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        """Spaces divide the words, and each word has the tag of its first token."""
        found = []
        for piece in examples.pieces():
            for text, scores, _ in self._scored(engine, piece, _Options()):
                words = text.text.split(" ")
                tags: dict[int, str] = {}
                ends = np.cumsum([len(word) + 1 for word in words])
                lasts = [
                    max(text.offsets[place][1] - 1, text.offsets[place][0]) for place in text.span
                ]
                owners = np.searchsorted(ends, lasts, side="right").tolist()
                for word, index in zip(owners, text.stitched(scores).argmax(axis=1), strict=True):
                    tags.setdefault(word, self._labels[index])
                found.append(spans_in([tags.get(word, "O") for word in range(len(words))]))
        return found

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        found = []
        for text, label in zip(examples.inputs, given_labels(examples), strict=True):
            place = examples.label_places.get(label, str(examples.source))
            tags = [self._own_tag(tag, label_map or {}, place) for tag in _tags(label)]
            if len(tags) != (words := text.count(" ") + 1):
                raise InputError(
                    f"{excerpt(text)} has {words} words but {len(tags)} tags ({place}).",
                    "Give each word one tag, and put no space in a word.",
                )
            found.append(spans_in(tags))
        return found

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return {kind.casefold(): kind for _, kind in map(split_tag, ("O", *self._labels))}

    def _own_tag(self, tag: str, label_map: Mapping[str, str], where: str) -> str:
        """`label_map` may rename a whole tag, or a kind of entity."""
        tag = label_map.get(tag, tag)
        if tag.isdecimal() and tag not in self._labels:
            raise InputError(
                f"The tag {tag} ({where}) is a number, and each data set has its own order.",
                "Name the tags with --label-map 0=O,1=B-PER,...",
            )
        place, kind = split_tag(tag)
        kind = label_map.get(kind, kind)
        if kind.casefold() not in self._kinds:
            raise InputError(
                f"The tag {excerpt(tag)} (in the sentence at {where}) is not one of the model's.",
                f"{suggest(kind, self._kinds.values())} --label-map {kind}=O ignores it.",
            )
        return f"{place}-{self._kinds[kind.casefold()]}"

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        """An entity is right if its words and its kind all are."""
        counts = np.array(
            [
                [sum(span in right for span in ours), len(ours), len(right)]
                for ours, right in zip(answers, expected, strict=True)
            ]
        )
        wholes = {
            "f1": counts[:, 1:].mean(axis=1),
            # A model that finds no entity where there are some has no precision, as in seqeval.
            "precision": counts[:, 1] if counts[:, 1].any() else counts[:, 2],
            "recall": counts[:, 2],
        }
        return {n: Marks(np.stack([counts[:, 0], whole], 1), _share) for n, whole in wholes.items()}


def _share(rows: NDArray[Any]) -> float:
    hits, whole = rows.sum(axis=0)
    return float(hits / whole) if whole else 1.0


def _tags(label: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if label.startswith("["):
            return list(map(str, json.loads(label)))
    return label.split()
