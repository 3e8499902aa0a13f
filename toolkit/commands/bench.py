"""`toolkit bench`: time models here, in a container, on a cluster or behind a server."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.benchmark.choices import Names, as_list, refuse_given, split_names, variants_named
from toolkit.benchmark.fleet import bench_fleet, check_fleet_options
from toolkit.benchmark.on_data import TimingData
from toolkit.benchmark.planning import DEFAULT_SECONDS, Instances, Sweep
from toolkit.benchmark.profile import check_profile_data
from toolkit.benchmark.sweep import run_sweep
from toolkit.commands.build import origin_in_image
from toolkit.data import Columns, DatasetSpec
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.deploy.fleet import Fleet
from toolkit.errors import InputError
from toolkit.files import scratch_folder, using_home
from toolkit.hardware import detect
from toolkit.models.recipes import recipes_from
from toolkit.models.resolve import resolve_all
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.results.records import BenchResult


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
    columns: Columns | None = None,
    task_options: Mapping[str, Any] | None = None,
    url: str | None = None,
    concurrency: int | Sequence[int] | None = None,
    rate: float | Sequence[float] | None = None,
    max_p99_ms: float | None = None,
    api_key: str | None = None,
    prompt_tokens: int | Sequence[int] | None = None,
    new_tokens: int | Sequence[int] | None = None,
    **other_options: Any,
) -> BenchResult:
    """Time every combination of the lists for `duration` seconds each.

    By default it compares float with int8, or an estimator's four backends at five batch sizes. A
    tuned Bundle brings its own defaults. A combination that fails is a row with an `error`; if all
    fail, the first error is raised. `data` has the inputs to time on, which a cascade needs, and
    `profile` adds where each row's time goes. With `url`, `models` name a server's models.
    Generation is timed on prompts of `prompt_tokens`, with answers of `new_tokens`.
    """
    if prompt_tokens is not None and seq_len is not None:
        raise InputError("--prompt-tokens is another name for --seq-len.", "Give one of them.")
    sweep = Sweep(
        variants=split_names(variant),
        lengths=as_list(seq_len if prompt_tokens is None else prompt_tokens),
        new_tokens=as_list(new_tokens),
        batches=as_list(batch),
        threads=as_list(threads),
        instances=as_list(instances),
        duration=duration,
        timeout=timeout,
    )
    inputs = DatasetSpec.of(data, columns, task_options)
    has_inputs = data is not None or task_options

    if fleet := Fleet.taken_from(other_options):
        check_fleet_options(as_list(models), {"url": url, "features": features, **other_options})
        return bench_fleet(fleet, split_names(backend), sweep, inputs, profile)

    if url is not None:
        from toolkit.benchmark.load.server import Demand, bench_url

        shapes = other_options.pop("shapes", None) or {}
        local = {"backend": backend, "variant": variant, "threads": threads, "instances": instances}
        others = {"features": features, "profile": profile, "data": data, **other_options}
        others["new_tokens"] = new_tokens
        refuse_given({**local, **others}, "is the server's to set.", "Leave it out.")
        counts, rates = ([] if own is None else as_list(own) for own in (concurrency, rate))
        seconds = duration or DEFAULT_SECONDS
        demand = Demand(url, api_key, counts, rates, max_p99_ms, seconds, timeout, shapes)
        return bench_url(list(map(str, as_list(models))), demand, sweep.batches, sweep.lengths)

    if (concurrency, rate, max_p99_ms) != (None, None, None):
        raise InputError("--concurrency, --rate and --max-p99-ms load a server.", "Add --url.")
    if task_options and data is None and not profile:
        raise InputError("A task's options need inputs to apply to.", "Add --data or --profile.")
    runtime = RuntimeSpec.taken_from(other_options, split_names(backend))
    other_options["columns"] = columns
    recipes = recipes_from(other_options, variants_named(variant or "int8"), detect())
    spec = ModelSpec(model=None, **other_options).for_inputs(data)

    origins = [
        origin
        for width in as_list(features)
        for model in as_list(models)
        for origin in resolve_all(replace(spec, model=model, features=width))
    ]
    if has_inputs:
        for origin in origins:
            check_profile_data(inputs, origin.task_type())
    with open_executor(runtime) as executor, scratch_folder() as folder:
        if not origins:
            origins = [origin_in_image(executor, spec.trust_code)]
            sweep = replace(sweep, variants=sweep.variants or [origins[0].bundle().info.variant])
        timed_on = None if data is None else TimingData(inputs, folder)
        return run_sweep(origins, sweep, recipes, executor, inputs if profile else None, timed_on)
