"""Token classification, which finds the named entities in texts of any length."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from toolkit.data import Columns, Examples, Feed
from toolkit.data.columns import TAG_NAMES
from toolkit.data.labels import given_labels
from toolkit.data.text_files import excerpt
from toolkit.errors import InputError, suggest
from toolkit.processors.base import IN_MEMORY
from toolkit.processors.raw_outputs import of_several_rows
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import TextProcessor
from toolkit.processors.tokenization import Row, span_of, windows
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.classifier import Lowered, check_label_count
from toolkit.tasks.common.entities import (
    Entity,
    Token,
    entities_in,
    spans_in,
    split_tag,
    without_overlaps,
)
from toolkit.tasks.common.heads import Head, float_outputs, write_config_labels
from toolkit.tasks.common.task import (
    Answer,
    LabelMap,
    Options,
    Prediction,
    SampleScores,
    score_lines,
    softmax,
    stacked,
)
from toolkit.tasks.common.text_task import TextTask

_Strategy = Literal["none", "simple", "first", "average", "max"]


class _Options(Options):
    aggregation_strategy: Annotated[_Strategy | None, Lowered] = None
    ignore_labels: tuple[str, ...] | None = None
    # The number of tokens that one window of a long text shares with the next.
    stride: NonNegativeInt | None = None
    # With these, each input is a list of words.
    is_split_into_words: bool = False
    delimiter: str | None = None


class FoundEntity(TypedDict):
    # An entity that was grouped from several tokens has its type under the other key.
    entity: Annotated[str, "entity_group"]
    word: str
    start: int
    end: int
    score: float


class Entities(TypedDict):
    entities: list[FoundEntity]


class _Head(Head):
    loader = "AutoModelForTokenClassification"
    architectures = ("ForTokenClassification",)

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        write_config_labels(folder, config)
        return {"outputs": float_outputs(logits=("batch", "length", config.num_labels))}


@dataclass(frozen=True)
class _Text:
    """A tokenized text, divided into windows that fit the model."""

    text: str
    # `whole` has the special tokens too, and `span` says where the text's own tokens are in it.
    whole: Row
    span: range
    offsets: list[tuple[int, int]]
    windows: list[range]

    def rows(self) -> Iterator[Row]:
        before, after = range(self.span.start), range(self.span.stop, len(self.whole.ids))
        return (self.whole.keeping(before, window, after) for window in self.windows)

    def join(self, scores: list[NDArray[Any]]) -> NDArray[Any]:
        """Join the windows' scores. Each half of an overlap comes from the nearer window."""
        middles = [(before.stop + after.start) // 2 for before, after in pairwise(self.windows)]
        edges = pairwise([self.span.start, *middles, self.span.stop])
        return np.concatenate(
            [
                own[start - window.start : stop - window.start]
                for own, window, (start, stop) in zip(scores, self.windows, edges, strict=True)
            ]
        )


class _Processor(TextProcessor):
    label_names = TAG_NAMES
    reads_pairs = False

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        if not options.get("is_split_into_words"):
            return super().from_memory(source, columns, options)
        rows = list(source)
        rows = [rows] if rows and all(isinstance(word, str) for word in rows) else rows
        if not all(isinstance(row, list) and all(isinstance(w, str) for w in row) for row in rows):
            raise InputError(
                "With is_split_into_words, an input is a list of words.", "Split each."
            )
        return Feed.of(Examples(IN_MEMORY, tuple(rows)))

    @classmethod
    def is_one_input(cls, given: Any) -> bool:
        return isinstance(given, str)

    def texts(self, examples: Examples, options: _Options) -> Iterator[_Text]:
        is_split = options.is_split_into_words
        gap = " " if options.delimiter is None else options.delimiter
        encodings = self.encoder.encode(examples.inputs, offsets=True, is_pretokenized=is_split)
        for given, encoding, whole in zip(
            examples.inputs, encodings, self.encoder.whole_rows(encodings), strict=True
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

    def rows(self, examples: Examples) -> list[Row]:
        return [row for text in self.texts(examples, _Options()) for row in text.rows()]


class _CallForms(CallForms):
    default_model = "bert-ner"
    own_options = ("grouped_entities", "ignore_subwords")

    def task_options(self, options: Keywords) -> Keywords:
        translated = super().task_options(options)
        if options.get("grouped_entities"):
            strategy = "first" if options.get("ignore_subwords") else "simple"
            translated.setdefault("aggregation_strategy", strategy)
        return translated

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        return prediction["entities"]


class TokenClassification(TextTask):
    name = "token-classification"
    processor_type = _Processor
    processor: _Processor
    output = Entities
    head = _Head()
    call_forms = _CallForms()
    options = _Options
    run_options: ClassVar[Mapping[str, Any]] = {"aggregation_strategy": "first"}
    metrics = ("f1", "precision", "recall")

    @cached_property
    def _labels(self) -> tuple[str, ...]:
        return self.bundle.labels() or tuple(map(str, range(self._class_count())))

    def _class_count(self) -> int:
        name = self.info.main_output.name
        shape = self.processor.shape_per_token(name)
        if shape is None or len(shape) != 1:
            raise self.wrong_output(name, "classes' scores for each token")
        return shape[0]

    def check(self) -> None:
        check_label_count(self.info.name, self.bundle.labels(), self._class_count())

    def _score_tokens(
        self, runner: BatchRunner, examples: Examples, options: _Options
    ) -> Iterator[tuple[_Text, list[NDArray[Any]], Prediction]]:
        """Yield each text, the scores of the tokens in each window, and its other outputs."""
        self.warn_of_pairs(runner, examples)
        with runner.stage("preprocessing"):
            texts = list(self.processor.texts(examples, options))
            rows = [row for text in texts for row in text.rows()]
        per_row, undecoded = self.processor.run_per_token(runner, rows, len(examples))
        outputs, others = iter(per_row), iter(undecoded)
        decode = np.asarray if self.info.activations.get(self.info.main_output.name) else softmax
        for text in texts:
            logits = [next(outputs)[0][text.span.start :][: len(own)] for own in text.windows]
            yield text, list(map(decode, logits)), of_several_rows([next(others) for _ in logits])

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options = _Options.of(examples.options)
        predictions = []
        for text, scores, others in self._score_tokens(runner, examples, options):
            if options.stride is None or len(scores) == 1:
                entities = self._entities(text, text.span, text.join(scores), options)
            else:
                # With a stride, transformers finds each window's entities and then merges them.
                each = zip(text.windows, scores, strict=True)
                entities = without_overlaps(
                    entity for own in each for entity in self._entities(text, *own, options)
                )
            predictions.append({"entities": entities, **others})
        return predictions

    def _entities(
        self, text: _Text, window: range, scores: NDArray[Any], options: _Options
    ) -> list[Entity]:
        tokenizer, tokens = self.processor.encoder.tokenizer, []
        unknown, marks_subwords = self._tokenizer_style
        for offset, index in enumerate(window):
            (start, end), piece = text.offsets[index], tokenizer.id_to_token(text.whole.ids[index])
            if piece == unknown:
                piece, is_subword = text.text[start:end], False
            elif marks_subwords:
                is_subword = len(piece) != end - start
            else:
                is_subword = start > 0 and " " not in text.text[start - 1 : start + 1]
            position = text.span.start + offset
            tokens.append(Token(piece, scores[offset], start, end, position, is_subword))
        detokenize = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        ignored = ("O",) if options.ignore_labels is None else options.ignore_labels
        strategy = options.aggregation_strategy or "none"
        entities = entities_in(tokens, self._labels, strategy, detokenize)
        return [entity for entity in entities if _entity_type(entity) not in ignored]

    @cached_property
    def _tokenizer_style(self) -> tuple[str, bool]:
        """The unknown token, and whether the later pieces of a word have a prefix."""
        model = self.processor.encoder.tokenizer.model
        unknown = getattr(model, "unk_token", None) or "<unk>"
        return unknown, bool(getattr(model, "continuing_subword_prefix", None))

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        for entity in prediction["entities"]:
            start, end = entity["start"], entity["end"]
            text = f"{_entity_type(entity):<6} {prediction['input'][start:end]} ({start}:{end})"
            yield from score_lines([(entity["score"], text)])
        if not prediction["entities"]:
            yield "(no entities)"

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        """Spaces divide the words, and each word gets the tag of its first token."""
        answers = []
        for part in examples.pieces():
            for text, scores, _ in self._score_tokens(runner, part, _Options()):
                words = text.text.split(" ")
                word_ends = np.cumsum([len(word) + 1 for word in words])
                offsets = (text.offsets[index] for index in text.span)
                last_characters = [max(end - 1, start) for start, end in offsets]
                word_of_token = np.searchsorted(word_ends, last_characters, side="right").tolist()
                tags: dict[int, str] = {}
                for word, best in zip(word_of_token, text.join(scores).argmax(1), strict=True):
                    tags.setdefault(word, self._labels[best])
                answers.append(spans_in([tags.get(word, "O") for word in range(len(words))]))
        return answers

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        answers = []
        for text, label in zip(examples.inputs, given_labels(examples), strict=True):
            where = examples.label_places.get(label, str(examples.source))
            tags = [self._model_tag(tag, label_map or {}, where) for tag in _split_tags(label)]
            if len(tags) != (words := text.count(" ") + 1):
                raise InputError(
                    f"{excerpt(text)} has {words} words but {len(tags)} tags ({where}).",
                    "Give each word one tag, and put no space in a word.",
                )
            answers.append(spans_in(tags))
        return answers

    @cached_property
    def _entity_types(self) -> dict[str, str]:
        return {kind.casefold(): kind for _, kind in map(split_tag, ("O", *self._labels))}

    def _model_tag(self, tag: str, label_map: Mapping[str, str], where: str) -> str:
        """Spell a data set's tag as the model does. `label_map` may rename tags or entity types."""
        tag = label_map.get(tag, tag)
        if tag.isdecimal() and tag not in self._labels:
            raise InputError(
                f"The tag {tag} ({where}) is a number, and each data set has its own order.",
                "Name the tags with --label-map 0=O,1=B-PER,...",
            )
        prefix, kind = split_tag(tag)
        kind = label_map.get(kind, kind)
        if kind.casefold() not in self._entity_types:
            raise InputError(
                f"The tag {excerpt(tag)} (in the sentence at {where}) is not one of the model's.",
                f"{suggest(kind, self._entity_types.values())} --label-map {kind}=O ignores it.",
            )
        return f"{prefix}-{self._entity_types[kind.casefold()]}"

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        """An entity is right only if all its words and its type are."""
        hits, found, wanted = stacked(
            [sum(span in right for span in ours), len(ours), len(right)]
            for ours, right in zip(answers, expected, strict=True)
        ).T
        totals = {
            "f1": (found + wanted) / 2,
            # A model that finds no entity where there are some has no precision, as in seqeval.
            "precision": found if found.any() else wanted,
            "recall": wanted,
        }
        return {k: SampleScores(np.stack([hits, own], 1), _hit_rate) for k, own in totals.items()}


def _entity_type(entity: Entity) -> str:
    return str(entity.get("entity", entity.get("entity_group")))


def _hit_rate(rows: NDArray[Any]) -> float:
    hits, total = rows.sum(axis=0)
    return float(hits / total) if total else 1.0


def _split_tags(label: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if label.startswith("["):
            return list(map(str, json.loads(label)))
    return label.split()
