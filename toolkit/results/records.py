"""The one schema of Results: what commands return, what `--json` prints, and what is read back.

The bounds in the annotations are checked only when a saved Result is read. They keep a damaged
file from reaching the statistics and the charts.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WrapValidator,
    with_config,
)
from pydantic_core import to_jsonable_python

from toolkit import progress
from toolkit.backends import Activity
from toolkit.bundle import Accuracy, OutputAgreement
from toolkit.hardware import Machine
from toolkit.hardware.contention import Contention
from toolkit.results.cascades import Audit, Guarantee, StageShare
from toolkit.results.expected_drop import blended_by_errors, blended_drop, usual_drop
from toolkit.results.noise import Control, Noise, worst_noise
from toolkit.results.statistics import Estimate, paired_ratio

# A tiny model makes a million calls in a run. Percentiles use them all; a Result keeps this many.
MAX_KEPT_SAMPLES = 5000

WORST_CASE = "the worst case"

_FINITE = ConfigDict(allow_inf_nan=False)
_Amount = Annotated[float, Field(ge=0, le=1e15)]
_Count = Annotated[int, Field(ge=1, le=10**9)]
_Base64 = Annotated[str, Field(pattern="^[A-Za-z0-9+/=]*$")]
_Machine = Annotated[Machine, PlainValidator(lambda saved: Machine.from_json(dict(saved)))]
# JSON has no NaN, so a figure that could not be computed is saved as null.
_Figure = Annotated[
    float, WrapValidator(lambda saved, check: math.nan if saved is None else check(saved))
]
# A tuple, unless `eval` was asked to keep the answers on disk.
_Answers = Annotated[Sequence[Any], AfterValidator(tuple)]
_Metrics = Annotated[
    Mapping[str, Estimate],
    BeforeValidator(lambda saved: {k: v for k, v in dict(saved).items() if v["value"] is not None}),
]


def _as_json(value: Any) -> Any:
    if isinstance(value, Machine):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return to_jsonable_python(value, inf_nan_mode="null", fallback=list)


@dataclass(frozen=True)
class Percentiles:
    p50: _Amount
    p90: _Amount
    p99: _Amount
    # Results from before cascades lack it.
    mean: _Amount | None = None

    @classmethod
    def of(cls, milliseconds: NDArray[Any]) -> "Percentiles":
        p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
        return cls(p50, p90, p99, float(milliseconds.mean()))


@dataclass(frozen=True)
class Share:
    """The time that one item spends in a stage or an operator."""

    name: str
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
    """The traffic that a server was sent, by concurrent clients or at a rate a second."""

    concurrency: _Count | None
    rate: _Amount | None
    requests: int
    failures: int
    first_failure: str | None
    # The CPU that the load generator itself used, in cores.
    generator_cpu: float
    # Whether all were answered, and within `max_p99_ms`; None if there was no limit.
    within_limit: bool | None


@dataclass(frozen=True)
class TokenRates:
    """Tokens a second, over all instances. Output is counted from each answer's second token."""

    prompt: Estimate
    output: Estimate | None


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    """One model at one setting, with its timings or the error that prevented them."""

    model: str
    backend: str
    variant: str
    batch: _Count
    seq_len: _Count | None = None
    features: _Count | None = None
    threads: _Count | None = None
    instances: _Count | None = None
    latency_ms: Percentiles | None = None
    throughput: _Amount | None = None
    speedup: Estimate | None = None
    # For generation, where `seq_len` is the prompt's length.
    new_tokens: _Count | None = None
    time_to_first_token_ms: Estimate | None = None
    tokens_per_second: TokenRates | None = None
    # The rate at which decoding reads the weights, in percent of the memory's bandwidth.
    bandwidth_percent: _Amount | None = None
    # For speech: the time taken, divided by the sound's length.
    real_time_factor: Estimate | None = None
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
    # The data that it was timed on, or WORST_CASE for a cascade that was given none.
    timed_on: str | None = None
    stages: tuple[StageShare, ...] = ()
    profile: Profile | None = None
    load: Load | None = None
    # On a cluster: the kind of node, its CPU, and the dollars that a million items cost there.
    node: str | None = None
    cpu: str | None = None
    cost_per_million: _Amount | None = None
    samples_ms: tuple[_Amount, ...] = field(default=(), repr=False)
    round_throughputs: tuple[_Amount, ...] = field(default=(), repr=False)
    # The noise in the rounds that timed this row.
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
    """A line of a table's file on which a model's answer differs from the baseline's."""

    line: int
    baseline: Any
    found: Any


@dataclass(frozen=True)
class Difference:
    """A photo on which a model differs from the baseline, with each one's drawing as JPEG."""

    photo: str
    baseline: _Base64
    found: _Base64


@dataclass(frozen=True)
class Skipped:
    backend: str
    variant: str
    reason: str


@dataclass(frozen=True)
class MixedScores:
    """Retrieval after an upgrade that keeps the old index, in points."""

    metrics: _Metrics
    drop: Estimate
    agreement: float


@dataclass(frozen=True, kw_only=True)
class EvalRow:
    """The scores of one variant on one backend, in points."""

    model: str
    backend: str
    variant: str
    metric: str = ""
    # These are NaN in the row of a Job that failed, which has an `error`.
    value: _Figure = math.nan
    low: _Figure = math.nan
    high: _Figure = math.nan
    samples: int = 0
    drop: Estimate | None = None
    agreement: float | None = None
    outputs: tuple[OutputAgreement, ...] = ()
    # Every metric of the task, `metric` among them.
    metrics: _Metrics = field(default_factory=dict)
    build: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    bundle_checksum: str | None = None
    predicted: _Answers = field(default=(), repr=False)
    node: str | None = None
    cpu: str | None = None
    error: str | None = None
    # For a table: the rows on which it differs from the baseline, and the step that causes that.
    disagreements: tuple[Disagreement, ...] = field(default=(), repr=False)
    step_at_fault: str | None = None
    # For a cascade: what each stage answered, and how the early answers compare with the last's.
    stages: tuple[StageShare, ...] = ()
    audit: Audit | None = None
    # For an embedding model: the scores of its queries in the index that the baseline made.
    on_baseline_index: MixedScores | None = None
    # For boxes and masks: the photos on which it differs most from the baseline.
    differences: tuple[Difference, ...] = field(default=(), repr=False)


@with_config(_FINITE)
@dataclass(frozen=True, kw_only=True)
class _Result:
    machine: _Machine
    runner: str = "process"
    # The id of the first row's image.
    image: str | None = None
    # On a cluster, by kind of node. `machine` is the first.
    machines: Mapping[str, _Machine] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return dict(_as_json(vars(self)))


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
    rows: Annotated[tuple[BenchRow, ...], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class EvalResult(_Result):
    data: str
    max_drop: float | None
    # None where no gate was set.
    passed: bool | None
    baseline: EvalRow | None
    rows: Annotated[tuple[EvalRow, ...], Field(min_length=1)]
    unsupported: tuple[Skipped, ...] = ()
    expected: _Answers = field(repr=False)


@dataclass(frozen=True)
class Score:
    """A candidate's accuracy in `tune`, in points. Without labels, float counts as right."""

    samples: int
    value: float
    baseline: float
    drop: Estimate
    agreement: float
    outputs: tuple[OutputAgreement, ...] = ()
    # The largest drop in agreement among the outputs that the labels say nothing about.
    unlabelled_drop: float = 0.0
    # The part of `changed` that a cascade's early stages changed.
    changed_early: float = 0.0
    # For retrieval, a bound on the drop that follows from how the rankings depart from float's.
    predicted_drop: float | None = None
    # For segmentation, the least drop to expect from the share of pixels that changed.
    least_drop: float = 0.0

    @property
    def changed(self) -> float:
        return 100 - self.agreement

    @property
    def expected_drop(self) -> float:
        """A steadier estimate than `drop`, which on a few hundred samples is mostly chance."""
        usual = usual_drop(self.changed, 100 - self.baseline, self.changed_early)
        steady = blended_drop(self.drop.value, usual, self.changed * self.samples / 100)
        if self.predicted_drop is not None:
            error = (self.drop.high - self.drop.low) / 4
            steady = blended_by_errors(self.drop.value, error, self.predicted_drop)
        return float(max([steady, *filter(None, (self.unlabelled_drop, self.least_drop))]))


@dataclass(frozen=True, kw_only=True)
class TuneRow:
    """One of `tune`'s candidates at one setting. One that was never timed has no setting."""

    name: str
    variant: str
    recipe: str | None
    prune: float | None
    positions: str | None
    status: Literal["chosen", "slower", "refused", "untimed"]
    reason: str | None = None
    backend: str | None = None
    threads: _Count | None = None
    instances: _Count | None = None
    batch: _Count | None = None
    latency_ms: Percentiles | None = None
    throughput: _Amount | None = None
    speedup: Estimate | None = None
    peak_rss_bytes: int | None = None
    search: Score | None
    expected_drop: float | None
    confirmed: Score | None
    # How each output agrees with float's: on the part that confirms, or else in the search.
    outputs: tuple[OutputAgreement, ...] = ()
    # For a cascade, what each stage answered in the search. A single model has none.
    stages: tuple[StageShare, ...] = ()
    guarantee: Guarantee | None = None
    # Whether no other row is both faster and expected to lose no more.
    frontier: bool = False
    resumed: bool
    bundle_checksum: str | None
    # The noise in the rounds that timed this row.
    contention: Contention | None = None
    control: Control | None = None


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    """How `tune` divided the data."""

    data: str
    seed: int
    # Rows of the data, counting from 0.
    search: tuple[int, ...] = field(repr=False)
    confirm: tuple[int, ...] = field(repr=False)
    calibration: tuple[int, ...] = field(repr=False)
    calibrated_on: str
    overlap: int
    # How many samples students could be trained on. None of them is in `search` or `confirm`.
    training_samples: int = 0


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """What a run of `tune` settled by the machine's speed. Its choice is made again from this."""

    # The backend that ran the model as it came.
    baseline_backend: str
    # The scale of the work of pruning and fitting, and the seconds that float took for a sample.
    effort: float = 1.0
    sample_seconds: float = 0.0
    # The variant that labelled the samples to train on, and the most time that it had for that.
    teacher: Literal["float", "int8"] = "float"
    labelling_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class TunedNode:
    """What `tune --kube` found on one kind of node. If its Job failed, it has an `error`."""

    node: str
    machine: _Machine | None = None
    # The Bundle that is tuned for it.
    path: Path | None = None
    passed: bool = False
    chosen: TuneRow | None = None
    candidates: tuple[TuneRow, ...] = ()
    warnings: tuple[str, ...] = ()
    error: str | None = None


@with_config(_FINITE)
@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """What `tune` returns. The tuned Bundle keeps its JSON as evidence."""

    path: Path
    model: str
    machine: _Machine
    target: str | None
    timings_from_elsewhere: bool
    goal: str
    max_drop: float
    strict: bool
    max_p99_ms: float | None
    # "agreement" where the data has no labels.
    metric: str
    # Whether `max_p99_ms` was met. The Bundle is within `max_drop` either way.
    passed: bool
    # Whether the data was too small to tell if the true drop is within `max_drop`.
    inconclusive: bool
    notes: tuple[str, ...]
    budget_seconds: float
    seconds: float
    split: SplitRecord
    preparation: Preparation | None = None
    guarantee: Guarantee | None = None
    chosen: TuneRow
    candidates: Annotated[tuple[TuneRow, ...], Field(min_length=1)]
    # The worst of each among the candidates.
    contention: Contention | None = None
    control: Control | None = None
    warnings: tuple[str, ...] = ()
    # With --kube, each kind of node. `passed` is then about these, and the rest about this machine.
    nodes: tuple[TunedNode, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        nodes = [_as_json(vars(node)) for node in self.nodes]
        return {**_as_json(vars(self) | {"nodes": ()}), "nodes": nodes}


@dataclass(frozen=True, kw_only=True)
class CompareRow:
    name: str
    # "throughput", "latency", or the accuracy's metric.
    metric: str
    old: float | None = None
    new: float | None = None
    # Above zero is worse: more time in percent, or points lost.
    slowdown: Estimate | None = None
    drop: Estimate | None = None
    regressed: bool = False
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class CompareResult:
    rows: tuple[CompareRow, ...]
    regressed: bool
    max_slowdown: float
    max_drop: float
    warnings: tuple[str, ...]
    # The noise while two Bundles were timed, or the worst of each kind in two Results.
    contention: Contention | None = None
    control: Control | None = None

    def to_json(self) -> dict[str, Any]:
        return dict(_as_json(vars(self)))


def noise_fields(runs: Iterable[Noise]) -> dict[str, Any]:
    """Warn of the worst noise in these runs, and return the fields that record it in a Result."""
    noise = worst_noise(runs)
    warnings = tuple(filter(None, [noise.warning()]))
    for warning in warnings:
        progress.warn(warning)
    return {"contention": noise.contention, "control": noise.control, "warnings": warnings}


def timed_row(row: BenchRow, latencies: Sequence[float], rates: Sequence[float]) -> BenchRow:
    """Fill in a row's timings from each call's seconds and each round's items a second."""
    milliseconds = 1000 * np.array(latencies)
    kept = milliseconds[:: math.ceil(len(milliseconds) / MAX_KEPT_SAMPLES)]
    return replace(
        row,
        latency_ms=Percentiles.of(milliseconds),
        throughput=fmean(rates),
        samples_ms=tuple(kept.round(5).tolist()),
        round_throughputs=tuple(rates),
    )


def with_speedups(rows: Sequence[BenchRow]) -> Iterator[BenchRow]:
    """Add each row's speed-up over the first row of its batch size that worked in every round."""
    first: dict[int, BenchRow] = {}
    for row in rows:
        if row.error or not all(row.round_throughputs):
            yield row
        else:
            reference = first.setdefault(row.batch, row).round_throughputs
            yield replace(row, speedup=paired_ratio(row.round_throughputs, reference))
