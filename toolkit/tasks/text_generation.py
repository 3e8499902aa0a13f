"""Text generation: a language model continues a prompt, or answers in a conversation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
from pydantic import Field

from toolkit.data import Columns, Examples
from toolkit.data.examples import concatenate
from toolkit.data.tables import in_chunks
from toolkit.data.text_files import read_text
from toolkit.errors import InputError
from toolkit.processors.chat import is_conversation, render_chat
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import REFERENCE_TEXTS
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.heads import EngineHead
from toolkit.tasks.common.task import Answer, LabelMap, SampleScores
from toolkit.tasks.generation import perplexity
from toolkit.tasks.generation.generating import GeneratingOptions, GeneratingTask

_PLAIN_SUFFIXES = (".txt", ".raw", ".md", ".tokens")
_WINDOWS_IN_CHUNK = 64


class TextGenerationOptions(GeneratingOptions):
    # Whether a plain prompt becomes the user's message, if the model has a chat template.
    chat: bool = False
    # For perplexity: the tokens that are scored together.
    window: int = Field(512, ge=2)


class Generated(TypedDict):
    generated_text: str
    finish_reason: str
    prompt_tokens: int
    new_tokens: int


class _Head(EngineHead):
    loader, kind = "AutoModelForCausalLM", "decoder"
    architectures = ("ForCausalLM", "GPT2LMHeadModel")


class _CallForms(CallForms):
    default_model = "smollm2-135m"
    input_names = ("text_inputs", "inputs")
    renamed: ClassVar = {"stop_strings": "stop", "stop_sequence": "stop"}
    # No answer is padded or cut, so `pad_token_id` and `truncation` change none.
    own_options = ("return_full_text", "pad_token_id", "truncation", "num_return_sequences")

    def task_options(self, options: Keywords) -> Keywords:
        if options.get("num_return_sequences") not in (None, 1):
            raise InputError("A call gives one answer for a prompt.", "Repeat the prompt.")
        return super().task_options(options)

    def result(self, given: Any, prediction: dict[str, Any], options: Keywords) -> Any:
        text = prediction["generated_text"]
        if options.get("return_full_text") is False or options.get("chat"):
            return [{"generated_text": text}]
        reply = [{"role": "assistant", "content": text}]
        return [{"generated_text": given + text if isinstance(given, str) else [*given, *reply]}]


class TextGeneration(GeneratingTask):
    name, kind = "text-generation", "decoder"
    options = TextGenerationOptions
    output = Generated
    metrics = ("perplexity",)
    head, call_forms = _Head(), _CallForms()
    run_options: ClassVar = {"chat": True}
    batch_size = 8

    @classmethod
    def columns_for(cls, columns: Columns, options: Mapping[str, Any]) -> Columns:
        return replace(columns, text_names=("prompt",))

    @classmethod
    def check_examples(cls, examples: Examples) -> None:
        if "" in examples.inputs:
            raise _empty_prompt()

    def prompt_ids(
        self, runner: BatchRunner, given: Any, options: TextGenerationOptions
    ) -> list[int]:
        if not given:
            raise _empty_prompt()
        if isinstance(given, str) and options.chat and self.generation.chat_template:
            given = [{"role": "user", "content": given}]
        if is_conversation(given):
            ids = self.processor.ids_of(render_chat(self.info, given), with_special_tokens=False)
        elif isinstance(given, str):
            ids = self.processor.ids_of(given)
        else:
            ids = self.processor.checked_ids(given)
        if len(ids) >= self.context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and the context of {self.info.name} holds "
                f"{self.context:,} with the answer.",
                "Shorten it.",
            )
        return ids

    def room_after(self, prompt: Sequence[int]) -> int:
        return self.context - len(prompt)

    def batches(self, prompts: Sequence[list[int]], size: int, limit: int) -> Iterator[list[int]]:
        """Group prompts of like length. What one has beyond the shortest is read token by token."""
        rows: list[int] = []
        for row in sorted(range(len(prompts)), key=lambda at: len(prompts[at])):
            if rows:
                gap = len(prompts[row]) - len(prompts[rows[0]])
                is_alike = gap == 0 or (gap <= limit / 2 and self.room_after(prompts[row]) >= limit)
                if len(rows) == size or not is_alike:
                    yield rows
                    rows = []
            rows += [row] if prompts[row] else []
        if rows:
            yield rows

    # Perplexity.

    @classmethod
    def read_chunks(
        cls, path: Path, columns: Columns, options: Mapping[str, Any]
    ) -> Iterator[Examples]:
        """Read a plain text file as one document, and a table as one for each row."""
        if path.suffix.lower() in _PLAIN_SUFFIXES and not (columns.text or columns.header):
            return iter(
                [Examples(path, (read_text(path),), options=cls.options.validated(options))]
            )
        return super().read_chunks(path, columns, options)

    @classmethod
    def read_for_tuning(cls, path: Path, columns: Columns, options: Mapping[str, Any]) -> Examples:
        return concatenate(cls.read_chunks(path, columns, options))

    def for_scoring(self, examples: Examples, label_map: LabelMap) -> Examples:
        """Cut the documents into windows of tokens. A text is its own label."""
        size = min(TextGenerationOptions.of(examples.options).window, self.context)
        start = self.processor.ids_of("")[:1]
        documents = (
            self.processor.ids_of(own, with_special_tokens=False) for own in examples.inputs
        )
        parts = ([*start, *own] for ids in documents for own in in_chunks(ids, size - len(start)))
        windows = tuple(own for own in parts if len(own) > 1)
        labels = tuple(str(len(own) - 1) for own in windows)
        return Examples(examples.source, windows, labels=labels, options=examples.options)

    def chunks_for_scoring(
        self, chunks: Iterable[Examples], label_map: LabelMap
    ) -> Iterator[Examples]:
        for windows in super().chunks_for_scoring(chunks, label_map):
            yield from map(windows.take, in_chunks(range(len(windows)), _WINDOWS_IN_CHUNK))

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return [len(window) - 1 for window in examples.inputs]

    def given_baseline(self, examples: Examples, answers: Iterator[Answer]) -> Examples:
        scores = (perplexity.WindowScore(*own) for own in islice(answers, len(examples)))
        return replace(examples, pairs=tuple(own.drawn for own in scores))

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        found = []
        for ids, drawn in zip(examples.inputs, examples.pairs or [""] * len(examples), strict=True):
            (logits,) = runner.engine.infer({"input_ids": np.array([ids], np.int64)})["logits"]
            if np.isnan(logits[-1]).any():
                raise self.processor.nan_error(self.processor.tokenizer.decode(ids))
            found.append(list(perplexity.score_window(logits, ids, drawn)))
            runner.note_answered(1)
        return found

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        return {"perplexity": perplexity.perplexity(answers)}

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        return perplexity.equal_top_tokens(answers, others)

    @classmethod
    def divergences(
        cls, answers: Sequence[Answer], baseline: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        return {"kl_divergence": perplexity.kl_divergence(answers, baseline)}

    @staticmethod
    def as_expected(answer: Answer) -> Answer:
        return answer[0]

    def answer_space(self) -> object:
        # One tokenizer can be written in many ways, as it is by a GGUF file and by its source.
        return self.name, [self.processor.ids_of(own) for texts in REFERENCE_TEXTS for own in texts]


def _empty_prompt() -> InputError:
    return InputError("The prompt is empty.", "Give the model a text to continue or to answer.")
