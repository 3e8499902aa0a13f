"""What bench and eval return. `to_json` is what `--json` prints."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from toolkit.bundle import Accuracy
from toolkit.hardware import Machine
from toolkit.measure.statistics import Estimate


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


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    model: str
    backend: str
    variant: str
    batch: int
    seq_len: int | None
    threads: int | None
    instances: int | None
    latency_ms: Percentiles | None = None
    throughput: float | None = None
    speedup: Estimate | None = None
    peak_rss_bytes: int | None = None
    load_seconds: float | None = None
    error: str | None = None
    cpus: tuple[tuple[int, ...], ...] | None = None
    build: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    bundle_checksum: str | None = None
    accuracy: Accuracy | None = None
    profile: Profile | None = None
    samples_ms: tuple[float, ...] = field(default=(), repr=False)
    round_throughputs: tuple[float, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class EvalRow:
    model: str
    backend: str
    variant: str
    metric: str
    value: float
    low: float
    high: float
    samples: int
    drop: Estimate | None
    agreement: float | None
    # Every metric of the task, `metric` among them.
    metrics: Mapping[str, Estimate]
    build: Mapping[str, str]
    image: str | None
    bundle_checksum: str
    predicted: tuple[Any, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class _Result:
    machine: Machine
    runner: str = "process"
    # The id of the first row's image.
    image: str | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {name: to_jsonable_python(value) for name, value in vars(self).items()}
        return {**fields, "machine": self.machine.to_json()}


@dataclass(frozen=True, kw_only=True)
class BenchResult(_Result):
    winner: int | None
    rows: tuple[BenchRow, ...]


@dataclass(frozen=True, kw_only=True)
class EvalResult(_Result):
    data: str
    max_drop: float | None
    # None where no gate was set.
    passed: bool | None
    baseline: EvalRow | None
    rows: tuple[EvalRow, ...]
    expected: tuple[Any, ...] = field(repr=False)
