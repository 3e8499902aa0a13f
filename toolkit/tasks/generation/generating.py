"""Answering prompts on an engine, for language models and encoder-decoder models."""

import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, cast

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from toolkit.backends.engines.interface import Decoding, TextEngine
from toolkit.bundle.generation import Generation, ModelKind
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.errors import InputError
from toolkit.processors.base import IN_MEMORY, Processor
from toolkit.processors.prompts import PromptProcessor
from toolkit.processors.runner import BatchRunner, OnText
from toolkit.tasks.common.task import Options, Prediction, Task
from toolkit.tasks.generation.side_by_side import run_batches
from toolkit.tasks.generation.text_stream import TextStream

DEFAULT_NEW_TOKENS, TIMED_NEW_TOKENS = 256, 128
MAX_STOPS, MAX_STOP_LENGTH = 16, 200

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[
    tuple[_Stop, ...],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
_Positive = Annotated[float, Field(gt=0, le=100)]


class GeneratingOptions(Options):
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt = 0
    # Tokens are sampled if this is true. If it is not given, a temperature or top_p turns it on.
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int = Field(0, ge=0, le=1 << 20)
    seed: int | None = Field(None, ge=0, lt=1 << 31)
    stop: _Stops = ()
    num_beams: int = Field(1, ge=1, le=32)
    length_penalty: float = Field(1, ge=-100, le=100)
    repetition_penalty: _Positive = 1
    no_repeat_ngram_size: int = Field(0, ge=0, le=100)
    # How many tokens to draft from the text so far, on the engines that can.
    prompt_lookup_num_tokens: int = Field(0, ge=0, le=16)

    @property
    def sampling_temperature(self) -> float:
        samples = self.do_sample
        samples = (self.temperature, self.top_p) != (None, None) if samples is None else samples
        return (1.0 if self.temperature is None else self.temperature) if samples else 0.0


class GeneratingTask(Task):
    processor_type: ClassVar[type[Processor]] = PromptProcessor
    processor: PromptProcessor
    options: ClassVar[type[GeneratingOptions]] = GeneratingOptions
    text_key: ClassVar[str] = "generated_text"
    text_suffixes = (".txt",)
    kind: ClassVar[ModelKind]

    @property
    def generation(self) -> Generation:
        assert self.info.generation
        return self.info.generation

    @property
    def context(self) -> int:
        assert self.info.max_length
        return self.info.max_length

    def check(self) -> None:
        if self.generation.kind != self.kind:
            raise InputError(f"{self.info.name} cannot do {self.name}.", "Leave out --task.")

    @abstractmethod
    def prompt_ids(self, runner: BatchRunner, given: Any, options: Any) -> list[int]:
        """Return an input's tokens. If there are none, its answer is empty."""

    @abstractmethod
    def batches(self, prompts: Sequence[list[int]], size: int, limit: int) -> Iterator[list[int]]:
        """Group the indices of the prompts that have tokens."""

    def room_after(self, prompt: Sequence[int]) -> int:
        """Return the most tokens that an answer to this prompt can have."""
        return self.context

    def prompts_of(self, examples: Examples) -> list[list[int]]:
        """Return the tokens of each input, where there is no engine to run them."""
        asked, runner = self.options.of(examples.options), BatchRunner(self.info, cast(Any, None))
        return [self.prompt_ids(runner, given, asked) for given in examples.inputs]

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        asked = self.options.of({**self.generation.defaults, **examples.options})
        if examples.pairs:
            runner.warn_once(f"{self.name} reads only the first text of each pair.")
        prompts = [self.prompt_ids(runner, given, asked) for given in examples.inputs]
        decoding = self._decoding(asked)
        # A seed gives a prompt the same answer only if no other draws numbers beside it.
        is_seeded = decoding.temperature and decoding.seed is not None
        size = 1 if is_seeded else runner.max_rows or runner.tuned_batch or self.batch_size
        found = [self._prediction("", "stop", 0, 0)] * len(prompts)
        runner.note_answered(prompts.count([]))
        engine: TextEngine = runner.engine
        batches = self.batches(prompts, size if engine.has_batches else 1, decoding.max_new_tokens)
        on_text = runner.on_text and _one_at_a_time(runner.on_text)

        def answer(session: TextEngine, rows: list[int]) -> list[Prediction]:
            own = [prompts[at] for at in rows]
            return list(self._answer(session, on_text, rows, own, decoding, asked.stop))

        with runner.stage("inference"):
            # An engine has one seed for all its threads.
            in_turn = ((rows, answer(engine, rows)) for rows in batches)
            for rows, answers in in_turn if is_seeded else run_batches(engine, answer, batches):
                for row, prediction in zip(rows, answers, strict=True):
                    found[row] = prediction
                runner.note_answered(len(rows))
        return found

    def _decoding(self, asked: GeneratingOptions) -> Decoding:
        if asked.num_beams > 1 and asked.sampling_temperature:
            raise InputError(
                "A beam search does not sample.", "Leave out num_beams or temperature."
            )
        same = {"min_new_tokens", "top_k", "seed", "num_beams", "length_penalty"}
        same |= {"repetition_penalty", "no_repeat_ngram_size"}
        # Only the likeliest tokens of a language model can be checked against a draft.
        can_draft = self.kind == "decoder" and asked.num_beams == 1
        can_draft = can_draft and not asked.sampling_temperature and asked.repetition_penalty == 1
        return Decoding(
            lookup_tokens=asked.prompt_lookup_num_tokens if can_draft else 0,
            max_new_tokens=asked.max_new_tokens or max(DEFAULT_NEW_TOKENS, asked.min_new_tokens),
            end_ids=self.generation.end_ids,
            first_id=self.generation.first_id,
            temperature=asked.sampling_temperature,
            top_p=asked.top_p or 1.0,
            **asked.model_dump(include=same),
        )

    def _answer(
        self,
        engine: TextEngine,
        on_text: OnText | None,
        rows: list[int],
        prompts: list[list[int]],
        decoding: Decoding,
        stops: Sequence[str],
    ) -> Iterator[Prediction]:
        limit = min(decoding.max_new_tokens, *map(self.room_after, prompts))
        least = min(decoding.min_new_tokens, limit)
        start = self.generation.shortlist_prefix
        is_listed = start is not None and all(tuple(own[: len(start)]) == start for own in prompts)
        decoding = replace(
            decoding, max_new_tokens=limit, min_new_tokens=least, uses_shortlist=is_listed
        )
        continued = prompts if self.kind == "decoder" else [[]] * len(prompts)
        streams = [TextStream(self.processor.tokenizer, own, stops) for own in continued]

        def on_token(at: int, token: int) -> bool:
            piece = streams[at].add(token)
            is_cancelled = on_text is not None and on_text(rows[at], piece)
            return is_cancelled or streams[at].has_stopped

        is_watched = (stops or on_text) and decoding.num_beams == 1
        answers = engine.generate(prompts, decoding, on_token if is_watched else None)
        for row, prompt, tokens, stream in zip(rows, prompts, answers, streams, strict=True):
            rest = stream.finish(tokens)
            if on_text:
                on_text(row, rest)
            reason = "length" if len(tokens) >= limit and not stream.has_stopped else "stop"
            yield self._prediction(stream.text, reason, len(prompt), len(tokens))

    def _prediction(self, text: str, reason: str, prompt: int, new: int) -> Prediction:
        counts = {"prompt_tokens": prompt, "new_tokens": new}
        return {self.text_key: text, "finish_reason": reason, **counts}

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        yield from prediction[cls.text_key].splitlines()

    def decoded_outputs(self) -> dict[str, Kind]:
        return {self.info.main_output.name: "values"}

    def made_up_call(self, batch: int, length: int | None, new_tokens: int | None) -> Examples:
        prompt, count = self.processor.made_up_ids(length or 1), new_tokens or TIMED_NEW_TOKENS
        if count > self.room_after(prompt):
            raise InputError(
                f"{self.info.name} has a context of {self.context:,} tokens.",
                "Lower --prompt-tokens or --new-tokens.",
            )
        # The made-up prompt repeats itself, which would flatter prompt lookup.
        options = {"min_new_tokens": count, "max_new_tokens": count, "prompt_lookup_num_tokens": 0}
        return Examples(IN_MEMORY, (prompt,) * batch, options=options)

    def example_request(self) -> dict[str, Any] | None:
        return {"instances": ["What a lovely day."], "parameters": {"max_new_tokens": 16}}


def _one_at_a_time(on_text: OnText) -> OnText:
    lock = threading.Lock()

    def locked(index: int, text: str) -> bool:
        with lock:
            return on_text(index, text)

    return locked
