"""Extractive question answering, which finds the words of a context that answer a question."""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from toolkit import progress
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples, Feed, feed_texts
from toolkit.data.columns import ANSWER_NAMES
from toolkit.data.labels import given_labels
from toolkit.data.text_files import read_text
from toolkit.data.unused_names import is_option, is_second_text, listed
from toolkit.errors import InputError
from toolkit.processors.raw_outputs import of_several_rows
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import TextProcessor, names_a_file
from toolkit.processors.tokenization import Row, span_of, windows
from toolkit.tasks.common.call_forms import Call, CallForms, Keywords
from toolkit.tasks.common.heads import Head, float_outputs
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

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PARTS = ("question", "context")


class _Options(Options):
    top_k: PositiveInt = 1
    max_answer_len: PositiveInt = 15
    max_seq_len: PositiveInt = 384
    # The number of tokens that one window of a long context shares with the next.
    doc_stride: NonNegativeInt | None = None
    max_question_len: PositiveInt = 64
    handle_impossible_answer: bool = False
    align_to_words: bool = True
    padding: bool | str | None = None


class Span(TypedDict):
    score: float
    start: int
    end: int
    answer: str


class Spans(Span):
    """The best answer, and under `top` the best few."""

    top: list[Span]


class _Head(Head):
    loader = "AutoModelForQuestionAnswering"
    architectures = ("ForQuestionAnswering",)

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        tokens = ("batch", "length")
        return {"outputs": float_outputs(start_logits=tokens, end_logits=tokens)}


@dataclass(frozen=True)
class _Window:
    """A question with as much of its context as fits in one row."""

    example: int
    row: Row
    # Where the context starts in the row, and the characters and the word of each of its tokens.
    start: int
    offsets: list[tuple[int, int]]
    words: list[int]

    def characters(self, first: int, last: int, whole_words: bool) -> tuple[int, int]:
        while whole_words and first and self.words[first - 1] == self.words[first]:
            first -= 1
        while whole_words and self.words[last + 1 : last + 2] == [self.words[last]]:
            last += 1
        return self.offsets[first][0], self.offsets[last][1]


class _Processor(TextProcessor):
    label_names = ANSWER_NAMES
    sample_pair: ClassVar[str] = "What is wonderful?"

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        """The arguments are either files, or questions followed by their context."""
        if all(map(names_a_file, arguments)):
            return super().from_arguments(arguments, columns)
        *questions, context = arguments
        if not questions or any(map(names_a_file, questions)):
            raise _no_context("The input")
        context = read_text(Path(context)) if names_a_file(context) else str(context)
        return feed_texts([(str(question), context) for question in questions], Columns())

    def windows(
        self, examples: Examples, options: _Options, runner: BatchRunner | None
    ) -> Iterator[_Window]:
        QuestionAnswering.check_examples(examples)
        limit = self.encoder.limit(options.max_seq_len)
        overlap = min(limit // 2, 128) if options.doc_stride is None else options.doc_stride
        questions = self.encoder.starts(examples.inputs, limit)
        encodings = self.encoder.encode(questions, examples.pairs, offsets=True)
        for index, (whole, encoding) in enumerate(
            zip(self.encoder.whole_rows(encodings), encodings, strict=True)
        ):
            question, context = span_of(encoding), span_of(encoding, 1)
            room, before = limit - len(whole.ids) + len(context), [range(context.start)]
            if len(context) > room and room <= overlap:
                kept = min(options.max_question_len, limit // 4)
                if len(question) > kept:
                    before = [range(question.start + kept), range(question.stop, context.start)]
                    room += len(question) - kept
                    if runner:
                        runner.note_truncated(1, kept, "questions")
            if room < 1 or (len(context) > room and room <= (options.doc_stride or 0)):
                raise InputError(
                    f"A window of {limit} tokens has room for {max(room, 0)} of the context, and "
                    f"doc_stride is {overlap}.",
                    "Raise max_seq_len, or lower doc_stride.",
                )
            offsets, words = encoding.offsets, encoding.word_ids
            for part in windows(context, room, overlap if overlap < room else room // 2):
                row = whole.keeping(*before, part, range(context.stop, len(whole.ids)))
                tokens = slice(part.start, part.stop)
                yield _Window(index, row, sum(map(len, before)), offsets[tokens], words[tokens])

    def rows(self, examples: Examples) -> list[Row]:
        if not examples.pairs:
            return super().rows(examples)
        return [own.row for own in self.windows(examples, _Options.of(examples.options), None)]

    def sample_record(self, text: str) -> dict[str, str]:
        return {"question": self.sample_pair, "context": text}

    def example_instance(self) -> Any:
        return {"question": "Who sings?", "context": "Ada sings."}


class _CallForms(CallForms):
    default_model = "distilbert-squad"
    input_names = ("inputs", "X", "data")
    renamed: ClassVar[dict[str, str]] = {"topk": "top_k"}

    def parse(
        self, arguments: tuple[Any, ...], keywords: Keywords, is_one_input: Callable[[Any], bool]
    ) -> Call:
        arguments += tuple(keywords.pop(name) for name in _PARTS if name in keywords)
        if len(arguments) > 1 and all(isinstance(own, Mapping) for own in arguments):
            return Call(arguments, False)
        if len(arguments) == 1 and isinstance(arguments[0], Mapping) and "context" in arguments[0]:
            others = [str(key) for key in arguments[0] if key not in _PARTS]
            if unused := [key for key in others if is_second_text(key) or is_option(key)]:
                progress.warn(f"The input has {listed(unused)}, which is not used.")
            arguments = arguments[0].get("question"), arguments[0]["context"]
        if len(arguments) != 2:
            return super().parse(arguments, keywords, is_one_input)
        # A single question or context is repeated for each of the others.
        is_one = [isinstance(own, str) or not isinstance(own, Iterable) for own in arguments]
        columns = [[own] if one else list(own) for own, one in zip(arguments, is_one, strict=True)]
        count = len(columns[1] if is_one[0] else columns[0])
        questions, contexts = (
            own * count if one else own for own, one in zip(columns, is_one, strict=True)
        )
        if len(questions) != len(contexts):
            raise InputError(
                f"There are {len(questions):,} questions and {len(contexts):,} contexts.",
                "Give one context, or one for each question.",
            )
        return Call({"question": questions, "context": contexts}, all(is_one))

    def result(self, given: Any, prediction: Prediction, options: Keywords) -> Any:
        top = prediction["top"]
        return top if len(top) > 1 else top[0]

    def results(self, results: list[Any], call: Call, keywords: Keywords) -> Any:
        is_listed = isinstance(call.source, list | tuple | dict)
        return results[0] if len(results) == 1 and is_listed else results


class QuestionAnswering(TextTask):
    name = "question-answering"
    processor_type = _Processor
    processor: _Processor
    output, has_ragged_top = Spans, True
    head = _Head()
    call_forms = _CallForms()
    options = _Options
    metrics = ("f1", "exact_match")

    def _output_names(self) -> list[str]:
        """Return the outputs that score an answer's start and its end."""
        names = [spec.name for spec in self.info.outputs]
        ends = [[name for name in names if word in name.lower()] for word in ("start", "end")]
        return [found[0] for found in ends] if all(ends) else names[:2]

    def check(self) -> None:
        names = self._output_names()
        if len(names) < 2 or any(
            self.processor.shape_per_token(n) not in ((), (1,)) for n in names
        ):
            raise self.wrong_output(names[0], "one of two, for an answer's start and its end")

    @classmethod
    def check_examples(cls, examples: Examples) -> None:
        if not examples.pairs:
            raise _no_context(examples.source)
        for part, texts in zip(_PARTS, (examples.inputs, examples.pairs), strict=True):
            if "" in texts:
                raise InputError(f"{examples.source} has an empty {part}.", "Fill it in.")

    def predict_part(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        options, names = _Options.of(examples.options), self._output_names()
        with runner.stage("preprocessing"):
            parts = list(self.processor.windows(examples, options, runner))
        rows = [window.row for window in parts]
        logits, others = self.processor.run_per_token(runner, rows, len(examples), *names)
        # Spans with the same words add their scores, and keep the position of the first.
        found: list[dict[str, Prediction]] = [{} for _ in examples.inputs]
        no_answer = [1.0] * len(examples)
        undecoded: list[list[Prediction]] = [[] for _ in examples.inputs]
        for window, ends, more in zip(parts, logits, others, strict=True):
            assert examples.pairs
            index = window.example
            undecoded[index].append(more)
            tokens = [0, *range(window.start, window.start + len(window.words))]
            starts, stops = (softmax(values.reshape(-1)[tokens]) for values in ends)
            no_answer[index] = min(no_answer[index], float(starts[0] * stops[0]))
            for score, first, last in _best_spans(starts[1:], stops[1:], options):
                start, end = window.characters(first, last, options.align_to_words)
                span = _span(0.0, start, end, examples.pairs[index][start:end])
                found[index].setdefault(span["answer"].lower(), span)["score"] += score
        return [
            _top_spans(list(spans.values()), score, options) | of_several_rows(more)
            for spans, score, more in zip(found, no_answer, undecoded, strict=True)
        ]

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        for span in prediction["top"]:
            text = f"{span['answer'] or '(no answer)'} ({span['start']}:{span['end']})"
            yield from score_lines([(span["score"], text)])

    def for_scoring(self, examples: Examples, label_map: LabelMap) -> Examples:
        self.check_examples(examples)
        if examples.labels and not all(map(_right_answers, examples.label_places)):
            return replace(examples, options={"handle_impossible_answer": True, **examples.options})
        return examples

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return [_right_answers(label) or [""] for label in given_labels(examples)]

    def decoded_outputs(self) -> dict[str, Kind]:
        return dict.fromkeys(self._output_names(), "classes")

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        return [[prediction["answer"]] for prediction in self.predict(runner, examples)]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        """Score as SQuAD does, against the nearest of the right answers."""
        pairs = (
            (_words(answer), list(map(_words, right)))
            for (answer,), right in zip(answers, expected, strict=True)
        )
        f1, is_exact = stacked(
            (max(_f1(ours, own) for own in right), ours in right) for ours, right in pairs
        ).T
        return {"f1": SampleScores(f1.copy()), "exact_match": SampleScores(is_exact == 1)}


def _no_context(source: object) -> InputError:
    return InputError(
        f"{source} has no question with a context.",
        "Give the question and then the context, or a SQuAD file or a table with the columns "
        "`question` and `context`.",
    )


def _best_spans(
    starts: NDArray[Any], stops: NDArray[Any], options: _Options
) -> Iterator[tuple[float, int, int]]:
    """Yield the score, the first token and the last token of a window's best spans."""
    longest = max(min(options.max_answer_len, len(starts)), 1)
    lasts = np.arange(len(starts))[:, None] + np.arange(longest)
    scores = np.where(lasts < len(stops), starts[:, None] * stops.take(lasts, mode="clip"), -1)
    # Take more than are wanted, since several may grow into the same words.
    count = 2 * options.top_k + 10 if options.align_to_words else options.top_k
    flat = scores.ravel()
    best = np.argpartition(-flat, count)[:count] if count < len(flat) else np.arange(len(flat))
    for index in sorted(best.tolist(), key=lambda index: -flat[index]):
        if flat[index] >= 0:
            first, further = divmod(index, longest)
            yield float(flat[index]), first, first + further


def _span(score: float, start: int, end: int, text: str) -> Prediction:
    return {"score": score, "start": start, "end": end, "answer": text}


def _top_spans(spans: list[Prediction], no_answer: float, options: _Options) -> Prediction:
    if options.handle_impossible_answer or not spans:
        spans.append(_span(no_answer if spans else 0.0, 0, 0, ""))
    top = sorted(spans, key=lambda span: -span["score"])[: options.top_k]
    return {**top[0], "top": top}


def _right_answers(label: str) -> list[str]:
    """Read a label that is one answer, or JSON: a list, SQuAD's objects or the Hub's columns."""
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
