"""Measuring what an early stage answers, and how long each stage takes. These are jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from toolkit import progress
from toolkit.backends import BACKENDS, Settings
from toolkit.backends.checks.loading import blaming_the_model, open_checked
from toolkit.backends.checks.shapes import conform
from toolkit.backends.early_answers import gives_probabilities, lead, log_odds, to_logits
from toolkit.benchmark.timing import repeat
from toolkit.bundle import Bundle
from toolkit.bundle.cascade import NOVELTY_OUTPUT
from toolkit.data import Examples
from toolkit.processors.runner import BatchRunner
from toolkit.tasks import task_of

# Every stage is timed on the same few samples, one at a time.
_TIMED_SAMPLES, _TIMED_SECONDS = 16, 0.3


@dataclass(frozen=True)
class Probe:
    """A stage's mean time, and for an early one what it gave on each sample."""

    seconds: float
    classes: Sequence[int] = ()
    leads: Sequence[float] = ()
    log_odds: Sequence[float] = ()
    novelty: Sequence[float] = ()


def probe_early(stage: Bundle, source: Bundle, backend: str, threads: int, data: Examples) -> Probe:
    info = stage.info
    session, names = (
        open_checked(stage, BACKENDS[backend], Settings(threads)),
        [s.name for s in info.inputs],
    )
    calls, outputs = list[Callable[[], object]](), []
    with (
        blaming_the_model(f"run an early stage of {info.name}"),
        progress.step("Running an early stage", len(data)) as advance,
    ):
        for row in task_of(source).stage_rows(data):
            call = partial(session.infer, conform(info, {name: row[name] for name in names}))
            found = call()
            outputs.append((found[info.main_output.name], found[NOVELTY_OUTPUT]))
            calls += [call] if len(calls) < _TIMED_SAMPLES else []
            advance()
        seconds = _mean_seconds(calls)
    scores, novelty = map(np.concatenate, zip(*outputs, strict=True))
    logits = np.nan_to_num(to_logits(scores, gives_probabilities(info)))
    columns = logits.argmax(axis=1), lead(logits), log_odds(logits), np.nan_to_num(novelty, nan=1e9)
    return Probe(seconds, *(column.tolist() for column in columns))


def probe_last(bundle: Bundle, backend: str, threads: int, data: Examples) -> Probe:
    task, few = task_of(bundle), data.take(range(min(len(data), _TIMED_SAMPLES)))
    session = open_checked(bundle, BACKENDS[backend], Settings(threads))
    with blaming_the_model(f"run {bundle.info.name}"):
        if not task.cascade_options(data.options):
            rows = (conform(bundle.info, row) for row in task.stage_rows(few))
            return Probe(_mean_seconds([partial(session.infer, row) for row in rows]))
        runner, each = BatchRunner(bundle.info, session), ([row] for row in range(len(few)))
        return Probe(_mean_seconds([partial(task.predict, runner, few.take(own)) for own in each]))


def _mean_seconds(calls: Sequence[Callable[[], object]]) -> float:
    passes, _ = repeat(lambda: [call() for call in calls], _TIMED_SECONDS, 2)
    return min(passes) / len(calls)
