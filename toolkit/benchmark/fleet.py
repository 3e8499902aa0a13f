"""`bench --kube`: a sweep on each kind of node, and the Jobs' Results joined into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from toolkit import progress
from toolkit.benchmark.choices import refuse_given
from toolkit.benchmark.planning import Sweep
from toolkit.data import DatasetSpec
from toolkit.deploy.fleet import Fleet, column_flags, cpu_name, run_on_each_kind
from toolkit.hardware import Machine, detect
from toolkit.results.noise import widen_across_runs
from toolkit.results.records import BenchResult, BenchRow, noise_fields
from toolkit.results.statistics import NO_CHANGE, WINNING_MARGIN, Estimate, unpaired_ratio


def check_fleet_options(models: Sequence[object], local_options: Mapping[str, Any]) -> None:
    """Refuse the options that cannot reach a Job, and say that a MODEL is not used."""
    if any(models):
        progress.note("On a cluster, the image's own model is measured, whatever MODEL says.")
    refuse_given(
        local_options, "does not go with --kube.", "The image's own model is measured as it is."
    )


def bench_fleet(
    fleet: Fleet, backends: Sequence[str], sweep: Sweep, data: DatasetSpec, profile: bool
) -> BenchResult:
    """Run the sweep on each kind of node. A Job that fails is one row with an `error`."""
    flags = {
        "backend": backends,
        "variant": sweep.variants,
        "profile": profile,
        **sweep.sizes(),
        "duration": sweep.duration and f"{sweep.duration:f}s",
        "timeout": f"{sweep.timeout:f}s",
        "data": fleet.on_volume(data.source)
        if (profile or data.source) and fleet.data_volume
        else None,
        **column_flags(data.columns),
        **data.task_options,
    }
    rows, machines = [], {}
    for kind, result in run_on_each_kind(fleet, "bench", flags, BenchResult, sweep.timeout):
        if isinstance(result, str):
            failed = BenchRow(model="", backend="", variant="", batch=1, error=result)
            rows.append(replace(failed, node=kind.name))
            continue
        machines[kind.name] = machine = result.machine
        for row in result.rows:
            cost = _cost_per_million(row, machine, fleet.price_of(kind))
            rows.append(replace(row, node=kind.name, cpu=cpu_name(machine), cost_per_million=cost))

    timed = {index: row for index, row in enumerate(rows) if not row.error}
    references: dict[tuple[int, int | None], BenchRow] = {}
    for index, row in timed.items():
        reference = references.setdefault((row.batch, row.seq_len), row)
        rows[index] = replace(row, speedup=_speedup(row, reference))
    best = max(timed, key=lambda index: timed[index].throughput or 0, default=None)
    is_clear = best is not None and all(
        _speedup(timed[best], row).low > WINNING_MARGIN for at, row in timed.items() if at != best
    )
    return BenchResult(
        machine=next(iter(machines.values()), None) or detect(),
        machines=machines,
        runner="kube",
        image=fleet.image,
        winner=best if is_clear else None,
        rows=tuple(rows),
        **noise_fields(row.noise for row in rows),
    )


def _speedup(row: BenchRow, reference: BenchRow) -> Estimate:
    if row is reference:
        return NO_CHANGE
    ratio = unpaired_ratio(row.round_throughputs, reference.round_throughputs)
    return widen_across_runs(ratio, row, reference)


def _cost_per_million(row: BenchRow, machine: Machine, hourly_price: float | None) -> float | None:
    """Charge a row for the cores that it uses, as a share of its node's."""
    if hourly_price is None or not row.throughput:
        return None
    used = (row.threads or 1) * (row.instances or 1)
    share = min(used / (machine.physical_cores or machine.logical_cpus or used), 1)
    return hourly_price * share / 3600 / row.throughput * 1e6
