"""Timing whole calls of the tasks that generate text or transcribe speech."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import cache

import numpy as np

from toolkit.backends import Session
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.processors.runner import BatchRunner
from toolkit.results.records import BenchRow, TokenRates
from toolkit.results.statistics import Estimate, paired_ratio
from toolkit.tasks import Task

# This is several times what a core's caches hold.
_BYTES_PER_THREAD, _MAX_BYTES, _PASSES = 1 << 28, 1 << 31, 5


@dataclass(frozen=True)
class Work:
    """What some calls did, and the seconds that each part took."""

    calls: int = 0
    seconds: float = 0.0
    prompt_tokens: int = 0
    # Until the first token of any answer.
    prompt_seconds: float = 0.0
    # Those that came after each answer's first.
    later_tokens: int = 0
    audio_seconds: float = 0.0
    # The calls in which the inputs shared the engine's steps.
    shared_calls: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def whole_call(task: Task, session: Session, examples: Examples) -> Callable[[], Work]:
    def call() -> Work:
        first: list[float] = []

        def on_text(*_: object) -> bool:
            first.append(time.perf_counter())
            return False

        runner = BatchRunner(task.info, session, max_rows=len(examples), on_text=on_text)
        began = time.perf_counter()
        found = task.predict(runner, examples)
        ended = time.perf_counter()
        return Work(
            calls=1,
            seconds=ended - began,
            prompt_tokens=sum(own.get("prompt_tokens", 0) for own in found),
            prompt_seconds=min(first, default=ended) - began,
            later_tokens=sum(max(own.get("new_tokens", 0) - 1, 0) for own in found),
            audio_seconds=sum(own.get("duration", 0) for own in found),
            shared_calls=getattr(session, "has_batches", False),
        )

    return call


def with_work(row: BenchRow, bundle: Bundle, rounds: Sequence[Work]) -> BenchRow:
    """Add the figures of generation or of speech to a row. Each round sums all its instances."""
    instances = row.instances or 1

    def over_rounds(figure: Callable[[Work], float]) -> Estimate:
        return paired_ratio(list(map(figure, rounds)), [1.0] * len(rounds))

    if rounds and all(own.audio_seconds for own in rounds):
        factor = over_rounds(lambda own: own.seconds / instances / own.audio_seconds)
        return replace(row, real_time_factor=factor)
    if not (rounds and all(own.prompt_tokens for own in rounds)):
        return row
    output = share = None
    if all(own.later_tokens for own in rounds):
        output = over_rounds(lambda w: instances * w.later_tokens / (w.seconds - w.prompt_seconds))
    if output and bundle.info.generation and bundle.info.generation.kind == "decoder":
        # Each step reads the weights once, for all the rows of a batch that share it.
        steps = output.value / (row.batch if rounds[0].shared_calls else 1)
        read = steps * (bundle.size_bytes - bundle.info.generation.table_bytes)
        share = 100 * read / memory_bandwidth(instances * (row.threads or 1))
    return replace(
        row,
        time_to_first_token_ms=over_rounds(lambda own: 1000 * own.prompt_seconds / own.calls),
        tokens_per_second=TokenRates(
            over_rounds(lambda own: instances * own.prompt_tokens / own.prompt_seconds), output
        ),
        bandwidth_percent=share,
    )


@cache
def memory_bandwidth(threads: int) -> float:
    """Measure how many bytes a second so many threads can read from memory."""
    size = min(_BYTES_PER_THREAD, _MAX_BYTES // threads)
    arrays = [np.ones(size // 4, np.float32) for _ in range(threads)]
    best = float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PASSES):
            began = time.perf_counter()
            list(pool.map(np.max, arrays))
            best = min(best, time.perf_counter() - began)
    return threads * size / best
