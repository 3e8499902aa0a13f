"""One run of `tune` for a model that runs on engines: from the data to the saved Bundle."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit import progress
from toolkit.backends import Backend
from toolkit.bundle import Bundle
from toolkit.data import DatasetSpec, Examples
from toolkit.errors import InputError, Unsupported, plural
from toolkit.execution.deadline import OutOfTime, within
from toolkit.hardware import detect, plan_layout
from toolkit.models.engine_origin import EngineOrigin
from toolkit.results.records import SplitRecord, TuneResult, noise_fields
from toolkit.tasks import Task, task_of
from toolkit.tuning.engine_search import EngineSearch
from toolkit.tuning.results import rows_of
from toolkit.tuning.split import MIN_SAMPLES
from toolkit.tuning.timing import Goal, Setting, Timing
from toolkit.tuning.trials import Trial
from toolkit.tuning.tuned_bundle import save


@dataclass(frozen=True, kw_only=True)
class EngineRequest:
    data: DatasetSpec
    # With none, every engine that runs the model is tried.
    backends: Sequence[Backend]
    goal: Goal
    max_drop: float
    strict: bool
    budget: float
    seed: int
    output: Path | None


def tune_on_engines(
    origin: EngineOrigin, examples: Examples, request: EngineRequest, began: float
) -> TuneResult:
    """Tune on `examples`, within a budget that started at the monotonic time `began`."""
    engines, base = _engines(origin, request.backends)
    task, here = task_of(base), detect()
    examples = task.for_scoring(examples, None)
    if examples.labels:
        task.expected(examples, None)
    rows = _distinct_rows(task, examples, request.seed)
    baseline = Trial(base.info.variant, bundle=base)
    run = EngineSearch(
        origin=origin,
        engines=engines,
        goal=request.goal,
        max_drop=request.max_drop,
        strict=request.strict,
        examples=examples,
        search=rows[::2],
        confirm=rows[1::2],
        trials=[baseline],
        chosen=Timing(Setting(baseline, engines[0], plan_layout(here), 1)),
    )
    # Starting Python and writing the Bundle take time too.
    overhead = min(3 + base.size_bytes / 1e8, 0.4 * request.budget)
    with suppress(OutOfTime), within(began + request.budget - overhead - time.monotonic()):
        run.execute()

    found = rows_of(run.trials, run.timings, run.chosen, run.goal)
    confirmed = run.chosen.setting.trial.confirmed
    is_inconclusive = confirmed is not None and confirmed.drop.high > request.max_drop
    result = TuneResult(
        path=Path(),
        model=base.info.name,
        machine=here,
        target=None,
        timings_from_elsewhere=False,
        goal=run.goal.name,
        max_drop=run.max_drop,
        strict=run.strict,
        max_p99_ms=run.goal.max_p99_ms,
        metric=task.metrics[0] if examples.labels else "agreement",
        passed=run.goal.max_p99_ms is None or run.goal.allows(run.chosen),
        inconclusive=is_inconclusive,
        notes=tuple(_notes(run, is_inconclusive)),
        budget_seconds=request.budget,
        seconds=round(time.monotonic() - began, 1),
        split=SplitRecord(
            data=request.data.short_name,
            seed=request.seed,
            search=tuple(run.search),
            confirm=tuple(run.confirm),
            calibration=(),
            calibrated_on="none",
            overlap=0,
        ),
        chosen=next(row for row in found if row.status == "chosen"),
        candidates=found,
        **noise_fields(timing.noise for timing in run.timings.values()),
    )
    return replace(result, path=save(run.chosen.setting, result, request.output))


def _engines(origin: EngineOrigin, named: Sequence[Backend]) -> tuple[list[Backend], Bundle]:
    """Return the engines from the first that takes the model, and the model in its format."""
    if refusal := next(filter(None, (origin.refusal(own, None) for own in named)), None):
        raise refusal
    engines = list(named or origin.engines)
    while True:
        try:
            base = origin.bundle(engines[0].format)
        except Unsupported as error:
            if not (engines := engines[1:]):
                raise
            progress.note(error.message)
        else:
            return engines, Bundle(base.path, base.info.model_copy(update={"tuning": None}))


def _distinct_rows(task: Task, examples: Examples, seed: int) -> list[int]:
    """Return the rows in a random order. A copy is left out, so that none is in both parts."""
    digests = task.processor.digests(examples)
    rows = list({digests[row]: row for row in examples.random_order(seed)}.values())
    if len(rows) < MIN_SAMPLES:
        raise InputError(
            f"{examples.source} gives {plural(len(rows), 'different sample')}, and tuning needs "
            f"at least {MIN_SAMPLES}.",
            "Give more data.",
        )
    return rows


def _notes(run: EngineSearch, is_inconclusive: bool) -> Iterator[str]:
    if not run.examples.labels:
        yield "No labels were used, so the drop is 100 minus the agreement with float."
    if run.origin.kind == "decoder":
        yield "A drop is the rise of perplexity in percent."
    if run.chosen.speedup is None:
        yield "The time ran out before anything was timed. Run it again, or raise --budget."
    elif run.is_cut_short:
        yield "The budget ended the search. Run it again, or raise --budget."
    if run.chosen.setting.trial.positions:
        yield "The shorter window was proven on recordings like these, and on no others."
    if is_inconclusive:
        yield (
            f"{plural(len(run.confirm), 'sample')} cannot show that the true drop is within "
            f"{run.max_drop:g}. Give more data, or a larger --budget."
        )
