"""`toolkit tune`: check the request, share out the time, and run the steps."""

import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends import Backend, table_backends
from toolkit.benchmark.choices import Names, backends_named
from toolkit.bundle import Bundle, BundleInfo
from toolkit.data import Columns, Examples
from toolkit.deploy.executors import Executor, ExecutorOptions, open_executor
from toolkit.errors import InputError, ToolkitError, suggest
from toolkit.evaluation.scoring import labels_in
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.files import home, using_home
from toolkit.hardware import Machine, detect, plan_layout
from toolkit.models import archives
from toolkit.models.origin import Origin
from toolkit.models.resolve import ModelName, ModelOptions, resolve
from toolkit.models.tuned import machine_kind
from toolkit.models.variants import VariantOptions
from toolkit.results.records import SplitRecord, TuneResult, noise_fields
from toolkit.tasks import Answer, task_of
from toolkit.tuning.backends import backends_to_race, given_forms
from toolkit.tuning.choice import choose
from toolkit.tuning.gate import Gate
from toolkit.tuning.outcome import save
from toolkit.tuning.results import rows_of
from toolkit.tuning.search import Search
from toolkit.tuning.settings import Goal, Setting, Timing, Track
from toolkit.tuning.split import Parts, split
from toolkit.tuning.stored import SHORT_BUDGET, stored_trials, without_repeats
from toolkit.tuning.time_budget import paced
from toolkit.tuning.trials import Judge, Trial

GOALS = ("latency", "throughput")

_MADE_UP_ROWS = 3000


@dataclass
class _Run:
    """All that a run has found out. It stays usable wherever the time runs out."""

    trials: list[Trial]
    parts: Parts
    gate: Gate
    chosen: Timing
    timings: Mapping[Setting, Timing]
    is_cut_short: bool = False


@using_home()
def tune(
    model: ModelName,
    data: str | Path | None = None,
    *,
    calibration: str | Path | None = None,
    max_drop: float = 1.0,
    strict: bool = False,
    goal: str = "latency",
    max_p99_ms: float | None = None,
    target: str | os.PathLike[str] | None = None,
    budget: float = 900.0,
    backend: Names = None,
    seed: int = 0,
    output: str | Path | None = None,
    force: bool = False,
    columns: Columns | None = None,
    label_map: Mapping[str, str] | None = None,
    task_options: Mapping[str, Any] | None = None,
    **model_options: Any,
) -> TuneResult:
    """Find the fastest Bundle that loses at most `max_drop` points, within `budget` seconds.

    A `max_p99_ms` that nothing meets raises nothing: the result has not `passed`. Only an
    estimator can do without `data`.
    """
    began, here = time.monotonic(), detect()
    _check(data, max_drop, goal, max_p99_ms, budget)
    options = VariantOptions(detect(target), calibration, columns or Columns())
    named, origin = backends_named(backend), resolve(model, ModelOptions(**model_options))
    destination = None if output is None else Path(output).absolute()
    if destination:
        if archives.format_of_output(destination):
            raise InputError(f"{output} could not hold the settings.", "Name a folder or a .zip.")
        archives.check_output(
            destination, force, [model, data, calibration, target, *model_options.values()]
        )
    examples = _examples(origin, data, options.columns, task_options)
    raced = [own.name for own in named or table_backends()]
    origin.check_calibration(options, raced)
    if data is not None:
        origin.check_conversion(examples, raced)
    backends = backends_to_race(named, origin, (here, options.machine), budget)
    base = origin.bundle(backends[0].format)
    _check_target(base.info, options.machine)
    base = Bundle(base.path, base.info.model_copy(update={"tuning": None}))
    task, labels = task_of(base), None
    examples = task.for_scoring(examples, label_map)
    if examples.labels or label_map or options.columns.label:
        labels = labels_in(task, examples, label_map)
    parts = split(base, examples, calibration, options.columns, seed)

    aim, trial = Goal(goal, max_p99_ms), Trial(base.info.variant, bundle=base)
    first = Setting(trial, backends[0], plan_layout(here), base.info.fixed_batch or 1)
    run = _Run([trial], parts, Gate(max_drop, strict, len(parts.confirm)), Timing(first), {})
    # Starting Python and writing the Bundle take time too.
    spare = min(3 + 0.01 * budget + base.size_bytes / 1e8, 0.4 * budget)
    with suppress(OutOfTime), within(began + budget - spare - time.monotonic()):
        _work(run, origin, backends, labels, aim, options.machine, budget)

    rows = rows_of(run.trials, run.timings, run.chosen, aim)
    is_elsewhere = machine_kind(options.machine) != machine_kind(here)
    doubt = _doubt(run)
    result = TuneResult(
        path=Path(),
        model=base.info.name,
        machine=here,
        target=None if target is None else options.machine.name,
        timings_from_elsewhere=is_elsewhere,
        goal=goal,
        max_drop=max_drop,
        strict=strict,
        max_p99_ms=max_p99_ms,
        metric=task.metrics[0] if labels else "agreement",
        passed=max_p99_ms is None or aim.allows(run.chosen),
        inconclusive=doubt is not None,
        notes=tuple(filter(None, [*_notes(run, labels, options.machine, is_elsewhere), doubt])),
        budget_seconds=budget,
        seconds=round(time.monotonic() - began, 1),
        split=SplitRecord(
            data="/".join(Path(data).resolve().parts[-2:]) if data else str(examples.source),
            seed=seed,
            search=run.parts.search.rows,
            confirm=run.parts.confirm.rows,
            calibration=parts.calibration_rows,
            calibrated_on=str(parts.calibration),
            overlap=parts.overlap,
        ),
        chosen=next(row for row in rows if row.status == "chosen"),
        candidates=rows,
        **noise_fields(timing.noise for timing in run.timings.values()),
    )
    return replace(result, path=save(run.chosen.setting, result, destination))


def _check(data: object, max_drop: float, goal: str, limit: float | None, budget: float) -> None:
    if data == "":
        raise InputError("--data is empty.", "Give it a folder or a file of examples.")
    if not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop cannot be {max_drop}.", "Give it in points, from 0 up.")
    if goal not in GOALS:
        raise InputError(f"There is no goal named {goal!r}.", suggest(goal, GOALS))
    if limit is not None and not 0 < limit < math.inf:
        raise InputError(f"--max-p99-ms cannot be {limit}.", "Give it in milliseconds, above 0.")
    if not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InputError(f"The budget cannot be {budget!r}.", "Give it in seconds, above 0.")


def _check_target(info: BundleInfo, target: Machine) -> None:
    if info.target and not info.target.suits(target.features):
        raise InputError(
            f"{info.name} is {info.variant} for {info.target.name}, and is not right on "
            f"{target.name}.",
            "Tune the float model.",
        )


def _examples(
    origin: Origin, data: str | Path | None, columns: Columns, options: Mapping[str, Any] | None
) -> Examples:
    kind = origin.task_type()
    asked = {**kind.tune_options, **(options or {})}
    if data is not None:
        return kind.read(Path(data), columns, asked)
    if kind.has_variants:
        raise InputError(
            f"Tuning {origin.name} needs --data.", "Give it typical inputs, best with labels."
        )
    with tempfile.TemporaryDirectory() as folder:
        path = task_of(origin.bundle(origin.native)).processor.write_sample(
            Path(folder), _MADE_UP_ROWS, None
        )
        return replace(kind.read(path, Columns(), asked), source=Path("made-up rows"))


def _work(
    run: _Run,
    origin: Origin,
    backends: list[Backend],
    labels: list[Answer] | None,
    goal: Goal,
    target: Machine,
    budget: float,
) -> None:
    trial = run.trials[0]
    assert trial.bundle
    with (
        open_executor(ExecutorOptions()) as runner,
        tempfile.TemporaryDirectory(dir=home()) as folder,
    ):
        runner.launcher(backends[0])
        backends = [backends[0], *(b for b in backends[1:] if _is_ready(runner, b))]
        pace = paced(trial.bundle, backends[0], run.parts, runner.machine, budget)
        run.parts, run.gate = pace.parts, replace(run.gate, samples=len(pace.parts.confirm))
        judge = Judge(trial.bundle, backends, runner, run.parts, labels, run.gate)
        cpus, info = (runner.machine, target), trial.bundle.info
        confirming = pace.sample_seconds * len(run.parts.confirm)
        last_steps = 20 + (0.1 if goal.name == "latency" else 0.2) * budget + confirming
        forms = list(given_forms(origin, backends, cpus)) if run.gate.can_pass else []
        may_change = (
            (info.variant, info.format) == ("float", "onnx")
            and origin.has_variants
            and run.gate.can_pass
        )
        stored = []
        if may_change and budget < SHORT_BUDGET:
            stored = list(stored_trials(trial.bundle, run.parts, cpus, run.gate.max_drop))
        is_pressed = last_steps > seconds_left() / 2
        try:
            with within(max(seconds_left() - last_steps, seconds_left() / 2)):
                if forms or may_change:
                    judge.prepare(trial)
                for other, make in [*stored, *forms]:
                    run.trials.append(other)
                    judge.attempt(other, make)
                if may_change:
                    # A stored variant that passed still needs the time to be raced and confirmed.
                    has_passed = any(not other.refusal for other, _ in stored)
                    with within(seconds_left() / (3 if has_passed and is_pressed else 1)):
                        Search(run.trials, judge, run.parts.calibration, cpus).run()
        except OutOfTime:
            run.is_cut_short = True
        run.trials = without_repeats(run.trials, [other for other, _ in stored])
        examples = run.parts.search.examples
        track = Track(run.chosen.setting, runner, examples, pace.sample_seconds, Path(folder))
        run.timings = track.timings
        run.chosen = choose(run.trials, judge, track, goal) or run.chosen


def _is_ready(runner: Executor, backend: Backend) -> bool:
    try:
        runner.launcher(backend)
    except ToolkitError as error:
        progress.warn(f"{backend.name} is left out. {error.message}")
        return False
    return True


def _notes(
    run: _Run, labels: list[Answer] | None, target: Machine, is_elsewhere: bool
) -> Iterator[str]:
    if run.trials[0].variant != "float":
        yield f"The model is {run.trials[0].variant} already, so only its settings were tuned."
    elif labels is None:
        yield "No labels were used, so the drop is 100 minus the agreement with float."
    refused = (own.confirmed or own.search for own in run.trials if own.refusal)
    doubts = {o.output_kind.name: o.uncertainty for own in refused if own for o in own.outputs}
    yield from filter(None, doubts.values())
    if run.chosen.speedup is None:
        yield "The time ran out before anything was timed. Run it again, or raise --budget."
    elif run.is_cut_short:
        yield "The budget ended the search. Run it again to go on, or raise --budget."
    if note := _no_gain(run):
        yield note
    if is_elsewhere:
        yield f"The timings are from elsewhere: from this machine, not from {target.name}."


def _no_gain(run: _Run) -> str | None:
    """Say so if float is chosen because the variants that were accurate enough were no faster."""
    base, chosen = run.trials[0], run.chosen
    rivals = [
        timing
        for setting, timing in run.timings.items()
        if timing.speedup and setting.trial.variant != base.variant and not setting.trial.refusal
    ]
    if chosen.setting.trial is not base or not rivals or any(t.beats(chosen) for t in rivals):
        return None
    best = max(rivals, key=lambda timing: timing.speed)
    ratio, name = best.speed / chosen.speed, best.setting.trial
    how = "is not faster than float here" + (" by more than the noise" if ratio > 1 else "")
    return f"{name} {how} (it ran at {ratio:.2f}x float's speed), so float is chosen."


def _doubt(run: _Run) -> str | None:
    gate, trial = run.gate, run.chosen.setting.trial
    is_refused = gate.strict and trial is run.trials[0] and trial.variant == "float"
    unsure = [
        found
        for other in run.trials[1:]
        if (other is trial or is_refused) and (found := other.confirmed or other.search)
        if found.drop.value <= gate.max_drop < found.drop.high
    ]
    if not unsure and (gate.can_pass or not is_refused):
        return None
    needed = gate.samples_to_tell(min((found.changed for found in unsure), default=0))
    return (
        f"The data is too small to tell whether the true drop is within {gate.max_drop:g}: "
        f"{gate.samples:,} samples confirm"
        + (f", and it would take about {needed:,}." if needed else ".")
    )
