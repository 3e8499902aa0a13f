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
from toolkit.errors import InputError, ToolkitError, Unsupported, plural
from toolkit.execution.deadline import OutOfTime, within
from toolkit.execution.ready import ready_environment
from toolkit.hardware import detect, plan_layout
from toolkit.models.engine_origin import EngineOrigin
from toolkit.results.records import Preparation, SplitRecord, TuneResult, noise_fields
from toolkit.tasks import task_of
from toolkit.tuning.engines.data import divided
from toolkit.tuning.engines.search import EngineSearch
from toolkit.tuning.gate import Gate
from toolkit.tuning.results import rows_of
from toolkit.tuning.timing import Goal, Setting, Timing
from toolkit.tuning.trials import Trial
from toolkit.tuning.tuned_bundle import save


@dataclass(frozen=True, kw_only=True)
class EngineRequest:
    data: DatasetSpec
    calibration: DatasetSpec | None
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
    if request.calibration and origin.kind == "whisper":
        raise InputError("--calibration is of no use for Whisper.", "Leave it out.")
    installing = time.monotonic()
    engines, lacking = _installed(_engines_to_try(origin, request.backends))
    began += time.monotonic() - installing
    engines, base = _from_first_able(origin, engines, lacking)
    task, here = task_of(base), detect()
    examples = task.for_scoring(examples, None)
    if examples.labels:
        task.expected(examples, None)
    data = divided(origin, task, examples, request.calibration, request.seed)
    batch = task.batch_size if request.goal.name == "throughput" else 1
    baseline = Trial(base.info.variant, bundle=base, engine=engines[0].name)
    run = EngineSearch(
        origin=origin,
        engines=engines,
        goal=request.goal,
        gate=Gate(request.max_drop, request.strict, len(data.confirm)),
        examples=examples,
        search=data.search,
        confirm=data.confirm,
        calibration_text=data.text,
        calibration_prompts=data.prompts,
        trials=[baseline, *lacking],
        chosen=Timing(Setting(baseline, engines[0], plan_layout(here), batch)),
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
        max_drop=request.max_drop,
        strict=request.strict,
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
            calibration=tuple(data.calibration_rows),
            calibrated_on=data.calibrated_on,
            overlap=data.overlap,
        ),
        preparation=Preparation(baseline_backend=engines[0].name),
        chosen=next(row for row in found if row.status == "chosen"),
        candidates=found,
        **noise_fields(timing.noise for timing in run.timings.values()),
    )
    return replace(result, path=save(run.chosen.setting, result, request.output))


def _engines_to_try(origin: EngineOrigin, named: Sequence[Backend]) -> list[Backend]:
    if refusal := next(filter(None, (origin.refusal(own, None) for own in named)), None):
        raise refusal
    return list(named or origin.engines)


def _installed(engines: Sequence[Backend]) -> tuple[list[Backend], list[Trial]]:
    """Install the engines. Return those that are ready, and a refused trial for each other one."""
    ready, lacking = [], list[Trial]()
    for engine in engines:
        try:
            ready_environment(engine)
            ready.append(engine)
        except ToolkitError as error:
            lacking.append(Trial("float", engine=engine.name, refusal=error.message))
            if len(lacking) == len(engines):
                raise
            progress.warn(f"{engine.name} is left out. {error}")
    return ready, lacking


def _from_first_able(
    origin: EngineOrigin, engines: list[Backend], lacking: list[Trial]
) -> tuple[list[Backend], Bundle]:
    """Return the engines from the first that takes the model, and the model in its format.

    Each one before it adds a refused trial to `lacking`.
    """
    while True:
        try:
            base = origin.bundle(engines[0].format)
        except Unsupported as error:
            lacking.append(Trial("float", engine=engines[0].name, refusal=error.message))
            if not (engines := engines[1:]):
                raise
        else:
            return engines, Bundle(base.path, base.info.model_copy(update={"tuning": None}))


def _notes(run: EngineSearch, is_inconclusive: bool) -> Iterator[str]:
    if not run.examples.labels:
        yield "No labels were used, so the drop is 100 minus the agreement with float."
    if run.origin.kind == "decoder":
        yield "A drop is the rise of perplexity in percent."
    if run.chosen.speedup is None:
        yield "The time ran out before anything was timed. Run it again, or raise --budget."
    elif run.is_cut_short:
        yield "The budget ended the search. Run it again, or raise --budget."
    if run.chosen.setting.trial.positions and run.origin.kind == "whisper":
        yield "The shorter window was proven on recordings like these, and on no others."
    elif run.chosen.setting.trial.positions:
        yield "The shortlist of output tokens was proven on texts like these, and on no others."
    if lookup := run.lookup:
        yield (
            f"With prompt lookup, continuing your text ran at {lookup.value:.2f} times the speed "
            f"({lookup.low:.2f} to {lookup.high:.2f}), so that is "
            f"{'on' if run.has_lookup else 'off'}. The table's times are without it."
        )
    if is_inconclusive:
        yield (
            f"{plural(len(run.confirm), 'sample')} cannot show that the true drop is within "
            f"{run.gate.max_drop:g}. Give more data, or a larger --budget."
        )
