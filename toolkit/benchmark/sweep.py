"""Timing every row of a sweep, and finding the winners."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from toolkit import progress
from toolkit.benchmark.generation import with_work
from toolkit.benchmark.on_data import WORST_CASE_WARNING, TimingData
from toolkit.benchmark.planning import DEFAULT_SECONDS, Sweep, plan_row, plan_sweep
from toolkit.benchmark.profile import profile_model, read_for_profile
from toolkit.benchmark.rounds import Candidate, Measurement, measure_with_control
from toolkit.benchmark.speedups import speedup_over, winner_among
from toolkit.data import DatasetSpec
from toolkit.deploy.executors import Executor
from toolkit.errors import InputError, ToolkitError, Unsupported
from toolkit.models.origin import Origin
from toolkit.models.recipes import Recipes
from toolkit.results.noise import Noise
from toolkit.results.records import (
    WORST_CASE,
    BatchWinner,
    BenchResult,
    BenchRow,
    Profile,
    noise_fields,
    timed_row,
)
from toolkit.results.statistics import fastest
from toolkit.tasks import task_type_of


def run_sweep(
    origins: Sequence[Origin],
    sweep: Sweep,
    recipes: Recipes,
    executor: Executor,
    profile: DatasetSpec | None,
    data: TimingData | None,
) -> BenchResult:
    """Time each combination. If every row fails, raise the first error."""
    models, sweep = plan_sweep(origins, sweep, recipes, executor)
    # Beside a profile, the data replaces the made-up inputs only where a cascade needs that.
    if profile and not any(model.is_cascade for model in models):
        data = None
    if data and list(sweep.lengths) != [None]:
        raise InputError("--data brings its own lengths.", "Leave out --seq-len or --data.")
    if data and list(sweep.new_tokens) != [None]:
        raise InputError("With --data, answers end by themselves.", "Use --max-new-tokens.")
    machine, seconds = executor.machine, sweep.duration or DEFAULT_SECONDS
    rows: list[BenchRow] = []
    errors: list[ToolkitError] = []
    winners: list[int | None] = []
    batch_winners: list[BatchWinner] = []
    # Each length and width is different work, so it has rounds of its own, which saves memory too.
    widths = dict.fromkeys(model.origin.features for model in models)
    for features, length, new_tokens in product(widths, sweep.lengths, sweep.new_tokens):
        alike = [model for model in models if model.origin.features == features]
        combinations = product(sweep.batches, alike, sweep.threads, sweep.instances)
        plans = [
            _with_inputs(
                *plan_row(model, machine, length, batch, threads, instances, new_tokens), data
            )
            for batch, model, threads, instances in combinations
        ]
        candidates = [plan for _, plan in plans if isinstance(plan, Candidate)]
        measurements, noise = measure_with_control(candidates, seconds, sweep.timeout)
        # The measurements that succeeded, by the index of their row.
        timed: dict[int, Measurement] = {}
        for row, plan in plans:
            outcome = measurements.pop(0) if isinstance(plan, Candidate) else plan
            error = outcome.error if isinstance(outcome, Measurement) else outcome
            if error:
                errors.append(error)
                row = replace(row, error=str(error), unsupported=isinstance(error, Unsupported))
            elif isinstance(outcome, Measurement):
                timed[len(rows)] = outcome
                reference = next(own for own in timed.values() if own.candidate.batch == row.batch)
                row = _with_figures(row, outcome, reference, noise)
                if profile:
                    row = replace(row, profile=_run_profile(outcome.candidate, profile))
            rows.append(row)
        winners.append(winner_among(timed, noise))
        batch_winners += _batch_winners(rows, timed, noise)
    if len(errors) == len(rows):
        raise errors[0]
    figures = noise_fields(row.noise for row in rows)
    if any(row.timed_on == WORST_CASE for row in rows):
        progress.warn(WORST_CASE_WARNING)
        figures["warnings"] += (WORST_CASE_WARNING,)
    return BenchResult(
        machine=machine,
        runner=executor.name,
        image=next((row.image for row in rows if row.image), None),
        winner=winners[0],
        winners=tuple(batch_winners),
        rows=tuple(rows),
        **figures,
    )


def _with_inputs(
    row: BenchRow, plan: Candidate | ToolkitError, data: TimingData | None
) -> tuple[BenchRow, Candidate | ToolkitError]:
    """Give a candidate the data to be timed on, and say in its row what that is."""
    if isinstance(plan, ToolkitError):
        return row, plan
    if data is None:
        return replace(row, timed_on=WORST_CASE if plan.bundle.info.cascade else None), plan
    candidate, stages = data.given_to(plan)
    return replace(
        row, seq_len=None, new_tokens=None, timed_on=data.spec.short_name, stages=stages
    ), candidate


def _with_figures(
    row: BenchRow, measurement: Measurement, reference: Measurement, noise: Noise
) -> BenchRow:
    row = with_work(row, measurement.candidate.bundle, measurement.work)
    return replace(
        timed_row(row, measurement.latencies, measurement.rates),
        peak_rss_bytes=measurement.peak_rss_bytes,
        load_seconds=measurement.load_seconds,
        plugin=measurement.plugin,
        speedup=speedup_over(measurement, reference, noise),
        contention=noise.contention,
        control=noise.control,
    )


def _run_profile(candidate: Candidate, data: DatasetSpec) -> Profile:
    """Profile a candidate in a new worker, as a profiler would have slowed the timing."""
    bundle, layout = candidate.bundle, candidate.layout
    path = data.path.resolve() if data.source is not None else None
    folders = [bundle.path, path.parent] if path else [bundle.path]
    task, read = task_type_of(bundle.info), None
    if path and bundle.info.task and not task.processor_type.takes_files:
        # A worker lacks the readers of Parquet, spreadsheets and .zst files.
        read = read_for_profile(task, data, candidate.batch)
    cpus = layout.cpus[0] if layout.cpus else None
    with (
        progress.step(f"Profiling {candidate.label}"),
        candidate.launcher.start(layout.threads, folders, cpus) as worker,
    ):
        data = replace(data, source=str(worker.inside(path)) if path else None)
        return worker.send(profile_model, candidate.job_for(worker), data, read).result()


def _batch_winners(
    rows: Sequence[BenchRow], timed: Mapping[int, Measurement], noise: Noise
) -> Iterator[BatchWinner]:
    groups: dict[tuple[str, int | None, int | None, int], dict[int, Measurement]] = {}
    for index, measurement in timed.items():
        row = rows[index]
        key = row.model, row.seq_len, row.features, row.batch
        groups.setdefault(key, {})[index] = measurement
    for key, group in groups.items():
        best = fastest({index: measurement.rates for index, measurement in group.items()})
        yield BatchWinner(*key, best, is_clear=winner_among(group, noise) is not None)
