"""`toolkit tune`: check the request, prepare the model and the data, and report the run."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.agreement.limits import check_max_drop
from toolkit.benchmark.choices import Names, backends_named, refuse_given
from toolkit.bundle import Bundle, BundleInfo
from toolkit.data import Columns, DatasetSpec
from toolkit.data.queries import with_query_options
from toolkit.errors import InputError, suggest
from toolkit.evaluation.scoring import labels_in
from toolkit.execution.deadline import OutOfTime, within
from toolkit.files import using_home
from toolkit.hardware import Machine, detect, plan_layout
from toolkit.models import archives
from toolkit.models.embeddings import for_tuning
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.prepare import check_conversion
from toolkit.models.recipes import Recipe, calibration_data
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.models.tuned import machine_kind
from toolkit.results.records import SplitRecord, TuneResult, noise_fields
from toolkit.results.statistics import samples_to_bound
from toolkit.tasks import Task, task_of
from toolkit.tuning.backends import backends_to_try
from toolkit.tuning.engines.run import EngineRequest, tune_on_engines
from toolkit.tuning.fleet.bundles import save_for_fleet
from toolkit.tuning.fleet.finalists import finalists_of
from toolkit.tuning.fleet.nodes import describe_nodes, fleet_request, time_on_nodes
from toolkit.tuning.gate import Gate
from toolkit.tuning.notes import notes_on, too_little_data
from toolkit.tuning.results import rows_of
from toolkit.tuning.run import TuningRun
from toolkit.tuning.split import MAX_SAMPLES, Parts, read_examples
from toolkit.tuning.split import split as split_data
from toolkit.tuning.timing import Goal, Setting, Timing
from toolkit.tuning.trials import Trial
from toolkit.tuning.tuned_bundle import save

GOALS = ("latency", "throughput")


class _Default(float):
    """A number that the caller did not give."""


_DEFAULT_DROP = _Default(1)


@using_home()
def tune(
    model: ModelName,
    data: str | Path | None = None,
    *,
    calibration: str | Path | None = None,
    max_drop: float | None = _DEFAULT_DROP,
    max_changed: float | None = None,
    cascade: bool = True,
    use_stored: bool = True,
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
    split: str | None = None,
    qrels: str | Path | None = None,
    candidates: str | Path | None = None,
    depth: int | None = None,
    kube: bool = False,
    image: str | None = None,
    namespace: str | None = None,
    cpus: float | None = None,
    memory: str | int | None = None,
    timeout: float | None = None,
    base_image: str | None = None,
    **model_options: Any,
) -> TuneResult:
    """Find the fastest Bundle that loses at most `max_drop` points, within `budget` seconds.

    `max_changed` is a guarantee: with 95% confidence, at most that percentage of answers differ
    from the source's. `max_drop` defaults to it, or else to 1.

    If no candidate meets `max_p99_ms`, the result's `passed` is False and no error is raised. Only
    an estimator can be tuned without `data`. Without `use_stored`, a short budget does not start
    from the variants that other commands left in the store.

    `split`, `qrels`, `candidates` and `depth` are for a folder of queries and documents.

    With `kube`, the accurate candidates are also timed on each kind of node in the cluster, and the
    result's `nodes` has a Bundle for each. The Jobs' images go to the repository of `image`.
    """
    began, here = time.monotonic(), detect()
    _check_max_changed(max_changed)
    if max_drop is None or max_drop is _DEFAULT_DROP:
        max_drop = max_changed or float(_DEFAULT_DROP)
    _check_options(data, max_drop, goal, max_p99_ms, budget)
    on_cluster = {"image": image, "namespace": namespace, "cpus": cpus, "memory": memory}
    if kube:
        fleet = fleet_request(on_cluster, base_image, timeout, target, output)
    else:
        needless = on_cluster | {"timeout": timeout, "base_image": base_image}
        refuse_given(needless, "is for a cluster.", "Add --kube.")
    task_options = with_query_options(task_options, split, qrels, candidates, depth)
    dataset, cpu = DatasetSpec.of(data, columns, task_options, label_map), detect(target)
    recipe = Recipe(machine=cpu, calibration=calibration_data(calibration, columns))
    named, spec = backends_named(backend), ModelSpec(model=model, **model_options)
    origin = resolve(spec.for_inputs(data))
    destination = None if output is None else Path(output).absolute()
    if destination:
        if archives.format_of_output(destination):
            raise InputError(
                f"{output} is a bare model file, which cannot hold the settings.",
                "Name a folder or a .zip.",
            )
        archives.check_output(
            destination, force, [model, data, calibration, target, *model_options.values()]
        )
    examples = read_examples(origin, dataset)
    if isinstance(origin, EngineOrigin):
        unused = {"max_changed": max_changed, "target": target, "kube": kube}
        refuse_given(unused, "is not for a model that runs on an engine.", "Leave it out.")
        request = EngineRequest(
            data=dataset,
            calibration=recipe.calibration,
            backends=named,
            goal=Goal(goal, max_p99_ms),
            max_drop=max_drop,
            strict=strict,
            budget=budget,
            seed=seed,
            output=destination,
        )
        return tune_on_engines(origin, examples, request, began)
    asked = [own.name for own in named or origin.table_backends()]
    check_conversion(origin, recipe, asked)
    if data is not None:
        origin.check_conversion(examples, asked)
    backends = backends_to_try(named, origin, (here, cpu), budget)
    base = for_tuning(origin.bundle(backends[0].format))
    _check_target(base.info, cpu)
    base = Bundle(base.path, base.info.model_copy(update={"tuning": None}))
    task = task_of(base).for_data(examples)
    examples = task.for_scoring(examples, label_map)
    has_labels = examples.labels or dataset.names_labels
    labels = labels_in(task, examples, label_map) if has_labels else None
    parts = split_data(base, examples, recipe.calibration, seed)
    if max_changed:
        _check_guarantee(task, parts, max_changed, len(examples))

    nodes = []
    if kube:
        waiting = time.monotonic()
        nodes = describe_nodes(fleet, backends)
        began += time.monotonic() - waiting

    baseline = Trial(base.info.variant, bundle=base)
    setting = Setting(baseline, backends[0], plan_layout(here), base.info.fixed_batch or 1)
    run = TuningRun(
        origin=origin,
        goal=Goal(goal, max_p99_ms),
        target=cpu,
        budget=budget,
        labels=labels,
        parts=parts,
        gate=Gate(max_drop, strict, len(parts.confirm), max_changed),
        tries_cascades=cascade,
        tries_stored=use_stored,
        trials=[baseline],
        chosen=Timing(setting),
        other_cpus=[node.machine for node in nodes if node.machine and not node.error],
    )
    # Starting Python and writing the Bundle take time too.
    overhead = min(3 + 0.01 * budget + base.size_bytes / 1e8, 0.4 * budget)
    with suppress(OutOfTime), within(began + budget - overhead - time.monotonic()):
        run.execute(backends)

    rows = rows_of(run.trials, run.timings, run.chosen, run.goal)
    is_elsewhere = machine_kind(cpu) != machine_kind(here)
    doubt = too_little_data(run)
    result = TuneResult(
        path=Path(),
        model=base.info.name,
        machine=here,
        target=None if target is None else cpu.name,
        timings_from_elsewhere=is_elsewhere,
        goal=goal,
        max_drop=max_drop,
        strict=strict,
        max_p99_ms=max_p99_ms,
        metric=task.metrics[0] if labels else "agreement",
        passed=max_p99_ms is None or run.goal.allows(run.chosen),
        inconclusive=doubt is not None,
        notes=tuple(filter(None, [*notes_on(run, is_elsewhere), doubt])),
        budget_seconds=budget,
        seconds=round(time.monotonic() - began, 1),
        split=SplitRecord(
            data=dataset.short_name if data else str(examples.source),
            seed=seed,
            search=run.parts.search.rows,
            confirm=run.parts.confirm.rows,
            calibration=parts.calibration_rows,
            calibrated_on=str(parts.calibration),
            overlap=parts.overlap,
            training_samples=len(parts.training or ()),
        ),
        preparation=run.preparation(backends[0]),
        guarantee=run.guarantee(),
        chosen=next(row for row in rows if row.status == "chosen"),
        candidates=rows,
        **noise_fields(timing.noise for timing in run.timings.values()),
    )
    if kube:
        finalists = finalists_of(run, backends)
        nodes = time_on_nodes(fleet, nodes, run, finalists)
        return save_for_fleet(run, result, nodes, finalists, destination)
    return replace(result, path=save(run.chosen.setting, result, destination))


def _check_options(
    data: object, max_drop: float, goal: str, limit: float | None, budget: float
) -> None:
    if data == "":
        raise InputError("--data is empty.", "Give it a folder or a file of examples.")
    check_max_drop(max_drop)
    if goal not in GOALS:
        raise InputError(f"There is no goal named {goal!r}.", suggest(goal, GOALS))
    if limit is not None and not 0 < limit < math.inf:
        raise InputError(f"--max-p99-ms cannot be {limit}.", "Give it in milliseconds, above 0.")
    if not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InputError(f"The budget cannot be {budget!r}.", "Give it in seconds, above 0.")


def _check_max_changed(limit: float | None) -> None:
    if limit is not None and not (isinstance(limit, int | float) and 0 < limit < 100):
        raise InputError(
            f"--max-changed cannot be {limit!r}.", "Give a percentage above 0 and below 100."
        )


def _check_guarantee(task: Task, parts: Parts, limit: float, rows: int) -> None:
    """Refuse a model whose answers cannot be counted, and data too small to show the bound."""
    given = (kind.kind for kind in task.info.output_kinds if kind.is_given)
    if kinds := {*task.decoded_outputs().values(), *given} - {"classes", "ignore"}:
        raise InputError(
            f"--max-changed counts answers that differ, and {task.info.name} gives {min(kinds)} "
            "outputs, which always do.",
            "Use --max-drop.",
        )
    unseen, needed = len(set(parts.confirm.digests)), samples_to_bound(limit)
    if unseen < needed:
        parts_count = 3 if parts.calibration_rows else 2
        remedy = (
            f"Give --data at least {parts_count * needed:,} different rows, and better three "
            "times as many. They need no labels."
        )
        if parts_count * needed > MAX_SAMPLES:
            remedy = f"Raise it, since `tune` uses at most {MAX_SAMPLES:,} rows."
        raise InputError(
            f"--max-changed {limit:g} needs {needed:,} unseen samples even if no answer changes, "
            f"and the {rows:,} rows leave {unseen:,}.",
            remedy,
        )


def _check_target(info: BundleInfo, target: Machine) -> None:
    if info.target and not info.target.suits(target.features):
        raise InputError(
            f"{info.name} is {info.variant} for {info.target.name}, and is not right on "
            f"{target.name}.",
            "Tune the float model.",
        )
