"""A question and its context in, the words of the context that answer it out."""

import json
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples, Feed, feed_texts
from toolkit.data.columns import ANSWER_NAMES
from toolkit.data.labels import given_labels
from toolkit.data.text_files import read_text
from toolkit.errors import InputError
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction, softmax
from toolkit.tasks.encoding import Row, span_of, windows
from toolkit.tasks.engine import Engine
from toolkit.tasks.raw_outputs import of_several_rows
from toolkit.tasks.text import TextTask, names_a_file

_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Options(Options):
    top_k: PositiveInt = 1
    max_answer_len: PositiveInt = 15
    max_seq_len: PositiveInt = 384
    # The tokens that one window of a long context shares with the next.
    doc_stride: NonNegativeInt | None = None
    max_question_len: PositiveInt = 64
    handle_impossible_answer: bool = False
    align_to_words: bool = True
    padding: bool | str | None = None


@dataclass(frozen=True)
class _Window:
    example: int
    row: Row
    # Its part of the context: where that starts in the row, and each token's characters and word.
    start: int
    offsets: list[tuple[int, int]]
    words: list[int]

    def characters(self, first: int, last: int, whole_words: bool) -> tuple[int, int]:
        while whole_words and first and self.words[first - 1] == self.words[first]:
            first -= 1
        while whole_words and self.words[last + 1 : last + 2] == [self.words[last]]:
            last += 1
        return self.offsets[first][0], self.offsets[last][1]


class QuestionAnswering(TextTask):
    name = "question-answering"
    metrics = ("f1", "exact_match")
    options: ClassVar[type[Options]] = _Options
    label_names = ANSWER_NAMES
    _question = "What is wonderful?"

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        """Files, or questions and then their context."""
        if all(map(names_a_file, arguments)):
            return super().from_arguments(arguments, columns)
        *questions, context = arguments
        if not questions or any(map(names_a_file, questions)):
            raise _no_context("The input")
        context = read_text(Path(context)) if names_a_file(context) else context
        return feed_texts([(question, context) for question in questions], Columns())

    @classmethod
    def check_asked(cls, examples: Examples) -> None:
        if not examples.pairs:
            raise _no_context(examples.source)
        for what, texts in (("question", examples.inputs), ("context", examples.pairs)):
            if "" in texts:
                raise InputError(f"{examples.source} has an empty {what}.", "Fill it in.")

    def _sample(self, text: str) -> dict[str, str]:
        return {"question": self._question, "context": text}

    def _names(self) -> list[str]:
        names = [spec.name for spec in self.info.outputs]
        ends = [[own for own in names if word in own.lower()] for word in ("start", "end")]
        return [found[0] for found in ends] if all(ends) else names[:2]

    def check(self) -> None:
        names = self._names()
        if len(names) < 2 or any(
            self._width_per_token(n, "a score") not in ((), (1,)) for n in names
        ):
            raise self._unfit(names[0], "one of two, for an answer's start and its end")

    def _windows(
        self, examples: Examples, options: _Options, engine: Engine | None
    ) -> Iterator[_Window]:
        self.check_asked(examples)
        limit = self.encoder.limit(options.max_seq_len)
        overlap = min(limit // 2, 128) if options.doc_stride is None else options.doc_stride
        encodings = self.encoder.encode(examples.inputs, examples.pairs, offsets=True)
        for index, (whole, encoding) in enumerate(
            zip(self.encoder.whole(encodings), encodings, strict=True)
        ):
            question, context = span_of(encoding), span_of(encoding, 1)
            room, before = limit - len(whole.ids) + len(context), [range(context.start)]
            if len(context) > room and room <= overlap:
                kept = min(options.max_question_len, limit // 4)
                if len(question) > kept:
                    before = [range(question.start + kept), range(question.stop, context.start)]
                    room += len(question) - kept
                    if engine:
                        engine.note_cut(1, kept, "questions")
            if room < 1 or (len(context) > room and room <= (options.doc_stride or 0)):
                raise InputError(
                    f"A window of {limit} tokens has room for {max(room, 0)} of the context, and "
                    f"doc_stride is {overlap}.",
                    "Raise max_seq_len, or lower doc_stride.",
                )
            offsets, words = encoding.offsets, encoding.word_ids
            for part in windows(context, room, overlap if overlap < room else room // 2):
                row = whole.keeping(*before, part, range(context.stop, len(whole.ids)))
                own = slice(part.start, part.stop)
                yield _Window(index, row, sum(map(len, before)), offsets[own], words[own])

    def _rows(self, examples: Examples) -> list[Row]:
        if not examples.pairs:
            return super()._rows(examples)
        return [own.row for own in self._windows(examples, _Options.of(examples.options), None)]

    def _predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        options = _Options.of(examples.options)
        with engine.stage("preprocessing"):
            parts = list(self._windows(examples, options, engine))
        rows = [own.row for own in parts]
        logits, others = self._per_token(engine, rows, examples, *self._names())
        # Spans with the same words pool their scores, and stand where the first was found.
        found: list[dict[str, Prediction]] = [{} for _ in examples.inputs]
        nothing = [1.0] * len(examples)
        undecoded: list[list[Prediction]] = [[] for _ in examples.inputs]
        for window, ends, more in zip(parts, logits, others, strict=True):
            assert examples.pairs
            undecoded[window.example].append(more)
            context, answers = examples.pairs[window.example], found[window.example]
            places = [0, *range(window.start, window.start + len(window.words))]
            starts, stops = (softmax(values.reshape(-1)[places]) for values in ends)
            nothing[window.example] = min(nothing[window.example], float(starts[0] * stops[0]))
            for score, first, last in _best_spans(starts[1:], stops[1:], options):
                start, end = window.characters(first, last, options.align_to_words)
                answer = _answer(0.0, start, end, context[start:end])
                answers.setdefault(answer["answer"].lower(), answer)["score"] += score
        return [
            _best(answers, chance, options) | of_several_rows(more)
            for answers, chance, more in zip(found, nothing, undecoded, strict=True)
        ]

    def posed(self, examples: Examples, label_map: LabelMap) -> Examples:
        self.check_asked(examples)
        if examples.labels and not all(map(_references, examples.label_places)):
            return replace(examples, options={"handle_impossible_answer": True, **examples.options})
        return examples

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return [_references(label) or [""] for label in given_labels(examples)]

    def decoded_outputs(self) -> dict[str, Kind]:
        return dict.fromkeys(self._names(), "classes")

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        return [[own["answer"]] for own in self.predict(engine, examples)]

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        """As SQuAD scores: against the nearest of the right answers."""
        pairs = [
            (_words(answer), list(map(_words, right)))
            for (answer,), right in zip(answers, expected, strict=True)
        ]
        return {
            "f1": Marks(np.array([max(_f1(ours, r) for r in right) for ours, right in pairs])),
            "exact_match": Marks(np.array([ours in right for ours, right in pairs])),
        }


def _no_context(source: object) -> InputError:
    return InputError(
        f"{source} has no question with a context.",
        "Give the question and then the context, or a SQuAD file or a table with the columns "
        "`question` and `context`.",
    )


def _best_spans(
    starts: NDArray[Any], stops: NDArray[Any], options: _Options
) -> Iterator[tuple[float, int, int]]:
    """Each one's score, first token and last token."""
    longest = max(min(options.max_answer_len, len(starts)), 1)
    lasts = np.arange(len(starts))[:, None] + np.arange(longest)
    scores = np.where(lasts < len(stops), starts[:, None] * stops.take(lasts, mode="clip"), -1)
    # More than are wanted, as several may grow into the same words.
    count = 2 * options.top_k + 10 if options.align_to_words else options.top_k
    flat = scores.ravel()
    best = np.argpartition(-flat, count)[:count] if count < len(flat) else np.arange(len(flat))
    for place in sorted(best.tolist(), key=lambda place: -flat[place]):
        if flat[place] >= 0:
            yield float(flat[place]), place // longest, place // longest + place % longest


def _answer(score: float, start: int, end: int, text: str) -> Prediction:
    return {"score": score, "start": start, "end": end, "answer": text}


def _best(answers: dict[str, Prediction], nothing: float, options: _Options) -> Prediction:
    found = list(answers.values())
    if options.handle_impossible_answer or not found:
        found.append(_answer(nothing if found else 0.0, 0, 0, ""))
    top = sorted(found, key=lambda answer: -answer["score"])[: options.top_k]
    return {**top[0], "top": top}


def _references(label: str) -> list[str]:
    """One answer, or JSON: a list of them, SQuAD's objects, or Hugging Face's columns."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if label.startswith(("[", "{")):
            found = json.loads(label)
            found = found["text"] if isinstance(found, dict) else found
            found = [found] if isinstance(found, str) else found
            return [str(own["text"] if isinstance(own, dict) else own) for own in found]
    return [label]


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _f1(ours: list[str], right: list[str]) -> float:
    shared = (Counter(ours) & Counter(right)).total()
    return 2 * shared / (len(ours) + len(right)) if ours or right else 1.0
