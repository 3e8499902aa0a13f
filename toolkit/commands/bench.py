"""`toolkit bench`: expand a sweep into candidates, race them, and compare them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

from toolkit import progress
from toolkit.backends import Backend
from toolkit.benchmark.choices import Names, as_list, backends_asked, variants_named
from toolkit.benchmark.profile import Sample, profile_of
from toolkit.benchmark.rounds import Candidate, Measurement, measure_with_control
from toolkit.benchmark.speedups import speedup_over, winner_among
from toolkit.benchmark.timing import is_token_input
from toolkit.bundle import Bundle
from toolkit.commands.build import origin_in_image
from toolkit.commands.fleet import Fleet, bench_fleet, flags_for, note_own_model, task_flags
from toolkit.deploy.executors import Executor, ExecutorOptions, Launcher, open_executor
from toolkit.errors import InputError, ToolkitError, Unsupported
from toolkit.files import using_home
from toolkit.hardware import Machine, detect, plan_layout
from toolkit.models.origin import Origin
from toolkit.models.resolve import ModelName, ModelOptions, resolve_all
from toolkit.models.store import accuracy_of
from toolkit.models.tuned import TunedSettings, tuned_settings
from toolkit.models.variants import VariantOptions
from toolkit.results.noise import Noise
from toolkit.results.records import (
    BatchWinner,
    BenchResult,
    BenchRow,
    Profile,
    noise_fields,
    timed_row,
)
from toolkit.results.statistics import fastest

Instances = int | Literal["auto"]

DEFAULT_LENGTH = 128
TABLE_BATCHES = (1, 10, 100, 1000, 10_000)
MAX_ROWS = 256
_SECONDS, _TABLE_SECONDS = 5.0, 1.0


@dataclass(frozen=True)
class _Program:
    """A model in one variant on one backend: ready to run, or with the reason why not."""

    model: str
    features: int | None
    backend: Backend
    variant: str
    ready: tuple[Bundle, Launcher] | ToolkitError
    tuned: TunedSettings | None = None
    # Whether it is dropped where the backends were not named, as another of them runs it.
    is_left_out: bool = False


@using_home()
def bench(
    models: ModelName | Sequence[ModelName] = (),
    *,
    backend: Names = None,
    variant: Names = None,
    batch: int | Sequence[int] | None = None,
    seq_len: int | Sequence[int] | None = None,
    threads: int | Sequence[int] | None = None,
    instances: Instances | Sequence[Instances] | None = None,
    features: int | Sequence[int] | None = None,
    duration: float | None = None,
    timeout: float = 120.0,
    profile: bool = False,
    data: str | Path | None = None,
    task_options: Mapping[str, Any] | None = None,
    url: str | None = None,
    concurrency: int | Sequence[int] | None = None,
    rate: float | Sequence[float] | None = None,
    max_p99_ms: float | None = None,
    api_key: str | None = None,
    **other_options: Any,
) -> BenchResult:
    """Time every combination for `duration` seconds each. By default, float races int8.

    An estimator races its four backends at five batch sizes. With `url`, `models` are a server's.
    A tuned Bundle brings its own defaults. A candidate that fails is a row with an `error`. If all
    fail, the first error is raised. `profile` adds where each row's time goes, on `data` if given.
    """
    sweep: list[list[Any]] = [as_list(v) for v in (seq_len, batch, threads, instances)]
    _check_sweep(sweep, 1 if duration is None else duration, timeout)
    if fleet := Fleet.taken_from(other_options):
        passed: dict[str, Any] = {"backend": backend, "variant": variant, "profile": profile}
        passed |= dict(zip(("seq_len", "batch", "threads", "instances"), sweep, strict=True))
        passed |= {"duration": duration and f"{duration:f}s", "timeout": f"{timeout:f}s"}
        passed |= {"data": fleet.on_volume(data) if profile and fleet.data_volume else None}
        passed |= task_flags(other_options.pop("columns", None), task_options)
        note_own_model(as_list(models))
        return bench_fleet(
            fleet, flags_for(passed, {"url": url, "features": features, **other_options}), timeout
        )
    if url is not None:
        from toolkit.benchmark.load.server import Demand, bench_url

        shapes = other_options.pop("shapes", None) or {}
        other_options.pop("columns", None)
        local: dict[str, Any] = {"backend": backend, "variant": variant, "threads": threads}
        local |= {
            "instances": instances,
            "features": features,
            "profile": profile,
            "data": data,
            **other_options,
        }
        if name := next((name for name, value in local.items() if value), None):
            raise InputError(f"--{name.replace('_', '-')} is the server's to set.", "Leave it out.")
        counts, rates = ([] if own is None else as_list(own) for own in (concurrency, rate))
        demand = Demand(
            url, api_key, counts, rates, max_p99_ms, duration or _SECONDS, timeout, shapes
        )
        return bench_url(list(map(str, as_list(models))), demand, sweep[1], sweep[0])
    if (concurrency, rate, max_p99_ms) != (None, None, None):
        raise InputError("--concurrency, --rate and --max-p99-ms load a server.", "Add --url.")
    where = ExecutorOptions.taken_from(other_options)
    variants = variants_named(variant)
    options = VariantOptions.taken_from(other_options, variants or ["int8"], detect())
    described = ModelOptions(**other_options)
    if (data is not None or task_options) and not profile:
        raise InputError("Data and a task's options are for the profile.", "Add --profile.")
    sample = Sample(
        None if data is None else Path(data).resolve(), options.columns, dict(task_options or {})
    )
    origins = [
        origin
        for width in as_list(features)
        for model in as_list(models)
        for origin in resolve_all(model, replace(described, features=width))
    ]
    for origin in origins if sample.data or task_options else ():
        kind = origin.task_type()
        kind.options.of(sample.options)
        if sample.data:
            kind.read(sample.data, sample.columns)
    with open_executor(where) as runner:
        if not origins:
            origins = [origin_in_image(runner)]
            variants = variants or [origins[0].bundle().info.variant]
        asked = backends_asked(backend, runner)
        for origin in origins:
            origin.check_calibration(options, [own.name for own in asked])
        pairs = [(origin, own) for origin in origins for own in asked or origin.rivals(variants)]
        are_estimators = all(map(_is_untuned_estimator, origins))
        if are_estimators and batch is None:
            sweep[1] = list(TABLE_BATCHES)
        rows = len(pairs) * (len(variants) or 2 - are_estimators) * math.prod(map(len, sweep))
        if not 0 < rows <= MAX_ROWS:
            raise InputError(f"A bench has from 1 to {MAX_ROWS} rows.", "Change the lists.")
        programs = [
            program
            for pair in pairs
            for program in _programs(*pair, variants, options, runner)
            if asked or len(pairs) == len(origins) or not program.is_left_out
        ]
        seconds = duration or (_TABLE_SECONDS if are_estimators else _SECONDS)
        return _sweep(programs, sweep, runner, seconds, timeout, sample if profile else None)


def _is_untuned_estimator(origin: Origin) -> bool:
    info = origin.info
    return bool(info.table and not info.tuning) if info else origin.native == "sklearn"


def _sweep(
    programs: list[_Program],
    sweep: list[list[Any]],
    runner: Executor,
    duration: float,
    timeout: float,
    sample: Sample | None,
) -> BenchResult:
    machine = runner.machine
    rows: list[BenchRow] = []
    errors: list[ToolkitError] = []
    winners = []
    batch_winners: list[BatchWinner] = []
    # Lengths and widths are different jobs, so each has a race of its own, which also saves memory.
    for features, length in product(dict.fromkeys(p.features for p in programs), sweep[0]):
        own = [program for program in programs if program.features == features]
        plans = [
            _plan(program, machine, length, size, width, count)
            for size, program, width, count in product(sweep[1], own, *sweep[2:])
        ]
        runnable = [plan for _, plan in plans if isinstance(plan, Candidate)]
        raced, noise = (
            measure_with_control(runnable, duration, timeout) if runnable else ([], Noise())
        )
        measurements = iter(raced)
        # The measurements that worked, by row; and the first of them at each batch size.
        timed: dict[int, Measurement] = {}
        references: dict[int, Measurement] = {}
        for row, plan in plans:
            measurement = next(measurements) if isinstance(plan, Candidate) else None
            error = measurement.error if measurement else plan
            if isinstance(error, ToolkitError):
                errors.append(error)
                rows.append(
                    replace(row, error=str(error), unsupported=isinstance(error, Unsupported))
                )
            elif measurement:
                timed[len(rows)] = measurement
                row = _measured(
                    row, measurement, references.setdefault(row.batch, measurement), noise
                )
                found = _profiled(measurement.candidate, sample) if sample else None
                rows.append(replace(row, profile=found))
        winners.append(winner_among(timed, noise))
        batch_winners += _batch_winners(rows, timed, noise)
    if len(errors) == len(rows):
        raise errors[0]
    return BenchResult(
        machine=machine,
        runner=runner.name,
        image=next(filter(None, (row.image for row in rows)), None),
        winner=winners[0],
        winners=tuple(batch_winners),
        rows=tuple(rows),
        **noise_fields(row.noise for row in rows),
    )


def _check_sweep(sweep: list[list[Any]], duration: float, timeout: float) -> None:
    for name, values in zip(("seq_len", "batch", "threads", "instances"), sweep, strict=True):
        unset = (None, "auto") if name == "instances" else (None,)
        for value in values:
            if value not in unset and not (isinstance(value, int) and value >= 1):
                raise InputError(f"{name} cannot be {value!r}.", "Use whole numbers from 1 up.")
    if not all(isinstance(t, int | float) and 0 < t < math.inf for t in (duration, timeout)):
        raise InputError("The duration and the timeout must be above zero.", "They are in seconds.")


def _programs(
    origin: Origin, backend: Backend, variants: list[str], options: VariantOptions, runner: Executor
) -> Iterator[_Program]:
    # A model that cannot be read is the user's to mend first. A backend's trouble is one row's.
    info = origin.bundle(origin.native).info if origin.native or backend.format == "onnx" else None
    own = info.variant if info else "float"
    usual = [own, *origin.supplied]
    if own == "float" and not (info and (info.tuning or info.table)) and "int8" in backend.variants:
        usual += ["int8"] * ("int8" not in usual)
    program = partial(_Program, origin.name, origin.features, backend)
    for variant in variants or usual:
        try:
            bundle = origin.on(backend, variant, options)
            place = runner.launcher(backend)
            yield program(variant, (bundle, place), tuned_settings(bundle.info, place.machine))
        except ToolkitError as error:
            is_wanted = (
                variants or variant == own or variant in origin.supplied or options.calibration
            )
            if is_wanted or not isinstance(error, InputError):
                is_left_out = bool(origin.refusal(backend, variant))
                yield program(variant, error, None, is_left_out)
            else:
                progress.note(f"{variant} is left out. {error}")


def _plan(
    program: _Program,
    machine: Machine,
    length: int | None,
    batch: int | None,
    threads: int | None,
    instances: Instances | None,
) -> tuple[BenchRow, Candidate | ToolkitError]:
    if tuned := program.tuned:
        batch = batch or tuned.batch
        if threads is None and instances is None:
            threads, instances = tuned.threads, tuned.instances
    instances = instances or 1
    row = BenchRow(
        model=program.model,
        backend=program.backend.name,
        variant=program.variant,
        batch=batch or 1,
        seq_len=length,
        features=program.features,
        threads=threads,
        instances=instances if isinstance(instances, int) else None,
    )
    try:
        layout = plan_layout(machine, threads, instances)
        row = replace(row, threads=layout.threads, instances=layout.instances, cpus=layout.cpus)
        if isinstance(program.ready, ToolkitError):
            return row, program.ready
        bundle, place = program.ready
        length, batch = length_for(bundle, length), _batch_for(bundle, batch)
    except InputError as error:
        return row, error
    if layout.note and machine.core_groups:
        progress.note(layout.note)
    row = replace(
        row,
        batch=batch,
        seq_len=length,
        build=dict(place.versions),
        image=place.image_id,
        bundle_checksum=bundle.checksum,
        accuracy=accuracy_of(bundle),
    )
    label = f"{program.backend.name} {program.variant}"
    return row, Candidate(label, bundle, program.backend, place, layout, batch, length)


def _batch_for(bundle: Bundle, asked: int | None) -> int:
    info = bundle.info
    if asked and info.fixed_batch not in (None, asked):
        raise InputError(
            f"{info.name} takes only a batch of {info.fixed_batch}: {info.main_input}.",
            "Leave out --batch, or export it with a free batch size.",
        )
    return asked or info.fixed_batch or 1


def length_for(bundle: Bundle, asked: int | None) -> int | None:
    info = bundle.info
    tokens = next(filter(is_token_input, info.inputs), None)
    if tokens is None or info.table:
        if asked:
            raise InputError(f"{info.name} takes no tokens.", "Leave out --seq-len.")
        return None
    limit = info.text.max_length if info.text else math.inf
    if asked and asked > limit:
        raise InputError(f"{info.name} takes at most {limit} tokens.", "Lower --seq-len.")
    return asked or tokens.size(1) or int(min(DEFAULT_LENGTH, limit))


def _measured(
    row: BenchRow, measurement: Measurement, reference: Measurement, noise: Noise
) -> BenchRow:
    return replace(
        timed_row(row, measurement.latencies, measurement.rates),
        peak_rss_bytes=measurement.peak_rss_bytes,
        load_seconds=measurement.load_seconds,
        plugin=measurement.plugin,
        speedup=speedup_over(measurement, reference, noise),
        contention=noise.contention,
        control=noise.control,
    )


def _profiled(candidate: Candidate, sample: Sample) -> Profile:
    """After the race and in a process of its own, as a profiler slows what it watches."""
    bundle, layout = candidate.bundle, candidate.layout
    folders = [bundle.path, *([sample.data.parent] if sample.data else [])]
    with (
        progress.step(f"Profiling {candidate.label}"),
        candidate.place.start(
            layout.threads, folders, layout.cpus[0] if layout.cpus else None
        ) as worker,
    ):
        seen = replace(sample, data=sample.data and worker.inside(sample.data))
        job = bundle.at(worker.inside(bundle.path)), candidate.backend.name, layout.threads
        return worker.send(profile_of, *job, candidate.batch, candidate.length, seen).result()


def _batch_winners(
    rows: Sequence[BenchRow], timed: Mapping[int, Measurement], noise: Noise
) -> Iterator[BatchWinner]:
    groups: dict[tuple[str, int | None, int | None, int], dict[int, Measurement]] = {}
    for index, measurement in timed.items():
        row = rows[index]
        groups.setdefault((row.model, row.seq_len, row.features, row.batch), {})[index] = (
            measurement
        )
    for key, rivals in groups.items():
        best = fastest({index: own.rates for index, own in rivals.items()})
        yield BatchWinner(*key, best, winner_among(rivals, noise) is not None)
