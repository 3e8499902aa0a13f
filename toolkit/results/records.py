"""What bench and eval return. `to_json` is what `--json` prints."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from toolkit import progress
from toolkit.backends import Activity
from toolkit.bundle import Accuracy, OutputAgreement
from toolkit.hardware import Machine
from toolkit.hardware.contention import Contention
from toolkit.results.noise import Control, Noise, worst_noise
from toolkit.results.statistics import Estimate, paired_ratio

# A tiny model makes a million calls in a run. Percentiles use them all; a Result keeps this many.
MAX_KEPT_SAMPLES = 5000


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Share:
    name: str
    # For one item.
    ms: float
    percent: float


@dataclass(frozen=True)
class Profile:
    # What the stages were timed on, in words.
    data: str
    stages: tuple[Share, ...]
    operators: tuple[Share, ...]


@dataclass(frozen=True)
class Load:
    """What a server was sent: by so many clients at once, or at so many requests a second."""

    concurrency: int | None
    rate: float | None
    requests: int
    failures: int
    first_failure: str | None
    # The load generator's own, in cores.
    generator_cpu: float
    # Whether all were answered, and within `max_p99_ms`; None if there was no limit.
    within_limit: bool | None


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    model: str
    backend: str
    variant: str
    batch: int
    seq_len: int | None
    features: int | None = None
    threads: int | None
    instances: int | None
    latency_ms: Percentiles | None = None
    throughput: float | None = None
    speedup: Estimate | None = None
    peak_rss_bytes: int | None = None
    load_seconds: float | None = None
    error: str | None = None
    # Whether the error is only that this backend cannot run this model.
    unsupported: bool = False
    plugin: Activity | None = None
    cpus: tuple[tuple[int, ...], ...] | None = None
    build: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    bundle_checksum: str | None = None
    accuracy: Accuracy | None = None
    profile: Profile | None = None
    load: Load | None = None
    # On a cluster: the kind of node, its CPU, and dollars at its --price.
    node: str | None = None
    cpu: str | None = None
    cost_per_million: float | None = None
    samples_ms: tuple[float, ...] = field(default=(), repr=False)
    round_throughputs: tuple[float, ...] = field(default=(), repr=False)
    # Of the race that the row was in.
    contention: Contention | None = None
    control: Control | None = None

    @property
    def noise(self) -> Noise:
        return Noise(self.contention, self.control)


@dataclass(frozen=True)
class BatchWinner:
    """The fastest row among those of one model and size."""

    model: str
    seq_len: int | None
    features: int | None
    batch: int
    row: int
    # Whether it is surely ahead of all the others.
    is_clear: bool


@dataclass(frozen=True)
class Disagreement:
    # In the table's file.
    line: int
    baseline: Any
    found: Any


@dataclass(frozen=True)
class Skipped:
    backend: str
    variant: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class EvalRow:
    model: str
    backend: str
    variant: str
    metric: str = ""
    # These are NaN in the row of a Job that failed, which has an `error`.
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    samples: int = 0
    drop: Estimate | None = None
    agreement: float | None = None
    outputs: tuple[OutputAgreement, ...] = ()
    # Every metric of the task, `metric` among them.
    metrics: Mapping[str, Estimate] = field(default_factory=dict)
    build: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    bundle_checksum: str | None = None
    predicted: tuple[Any, ...] = field(default=(), repr=False)
    node: str | None = None
    cpu: str | None = None
    error: str | None = None
    # For a table: the rows on which it differs from the baseline, and the step that causes that.
    disagreements: tuple[Disagreement, ...] = field(default=(), repr=False)
    step_at_fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class _Result:
    machine: Machine
    runner: str = "process"
    # The id of the first row's image.
    image: str | None = None
    # On a cluster, by kind of node. `machine` is the first.
    machines: Mapping[str, Machine] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        fields = {
            name: to_jsonable_python(value, inf_nan_mode="null")
            for name, value in vars(self).items()
        }
        machines = {name: own.to_json() for name, own in self.machines.items()}
        return {**fields, "machine": self.machine.to_json(), "machines": machines}


@dataclass(frozen=True, kw_only=True)
class BenchResult(_Result):
    winner: int | None
    winners: tuple[BatchWinner, ...] = ()
    # For a server: the limit, and the most requests a second that kept within it.
    max_p99_ms: float | None = None
    max_rate: float | None = None
    # The worst of each among the rows.
    contention: Contention | None = None
    control: Control | None = None
    warnings: tuple[str, ...] = ()
    rows: tuple[BenchRow, ...]


@dataclass(frozen=True, kw_only=True)
class EvalResult(_Result):
    data: str
    max_drop: float | None
    # None where no gate was set.
    passed: bool | None
    baseline: EvalRow | None
    rows: tuple[EvalRow, ...]
    unsupported: tuple[Skipped, ...] = ()
    expected: tuple[Any, ...] = field(repr=False)


def noise_fields(races: Iterable[Noise]) -> dict[str, Any]:
    """Warn of the worst noise in these races, and give the fields that record it in a Result."""
    noise = worst_noise(races)
    warnings = tuple(filter(None, [noise.warning()]))
    for warning in warnings:
        progress.warn(warning)
    return {"contention": noise.contention, "control": noise.control, "warnings": warnings}


def timed_row(row: BenchRow, latencies: Sequence[float], rates: Sequence[float]) -> BenchRow:
    """From each call's seconds, and each round's items a second."""
    milliseconds = 1000 * np.array(latencies)
    kept = milliseconds[:: math.ceil(len(milliseconds) / MAX_KEPT_SAMPLES)]
    return replace(
        row,
        latency_ms=Percentiles(*np.percentile(milliseconds, [50, 90, 99]).tolist()),
        throughput=fmean(rates),
        samples_ms=tuple(kept.round(5).tolist()),
        round_throughputs=tuple(rates),
    )


def with_speedups(rows: Sequence[BenchRow]) -> Iterator[BenchRow]:
    """Each against the first of its batch size that worked in every round."""
    first: dict[int, BenchRow] = {}
    for row in rows:
        if row.error or not all(row.round_throughputs):
            yield row
        else:
            reference = first.setdefault(row.batch, row).round_throughputs
            yield replace(row, speedup=paired_ratio(row.round_throughputs, reference))
