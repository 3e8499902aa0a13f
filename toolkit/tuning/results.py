"""What tune returns. `to_json` is what `--json` prints, and what the Bundle keeps as evidence."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from toolkit.bundle import OutputAgreement
from toolkit.hardware import Machine
from toolkit.hardware.contention import Contention
from toolkit.results.noise import Control
from toolkit.results.records import Percentiles
from toolkit.results.statistics import Estimate
from toolkit.tuning.gate import Score
from toolkit.tuning.settings import Goal, Setting, Timing
from toolkit.tuning.trials import Trial


@dataclass(frozen=True, kw_only=True)
class TuneRow:
    """A form of the model at one setting. One that was never timed has no setting."""

    name: str
    variant: str
    recipe: str | None
    prune: float | None
    positions: str | None
    status: Literal["chosen", "slower", "refused", "untimed"]
    reason: str | None = None
    backend: str | None = None
    threads: int | None = None
    instances: int | None = None
    batch: int | None = None
    latency_ms: Percentiles | None = None
    throughput: float | None = None
    speedup: Estimate | None = None
    peak_rss_bytes: int | None = None
    search: Score | None
    expected_drop: float | None
    confirmed: Score | None
    # How each output agrees with float's: on the part that confirms, or else in the search.
    outputs: tuple[OutputAgreement, ...] = ()
    # Whether no other row is both faster and expected to lose no more.
    frontier: bool = False
    resumed: bool
    bundle_checksum: str | None
    # Of the race that the row was in.
    contention: Contention | None = None
    control: Control | None = None


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    data: str
    seed: int
    # Rows of the data, counting from 0.
    search: tuple[int, ...] = field(repr=False)
    confirm: tuple[int, ...] = field(repr=False)
    calibration: tuple[int, ...] = field(repr=False)
    calibrated_on: str
    overlap: int


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    path: Path
    model: str
    machine: Machine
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
    chosen: TuneRow
    candidates: tuple[TuneRow, ...]
    # The worst of each among the candidates.
    contention: Contention | None = None
    control: Control | None = None
    warnings: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        fields = {name: to_jsonable_python(value) for name, value in vars(self).items()}
        return {**fields, "machine": self.machine.to_json()}


def rows_of(
    trials: Sequence[Trial], timings: Mapping[Setting, Timing], chosen: Timing, goal: Goal
) -> tuple[TuneRow, ...]:
    """The fastest first."""
    timed = sorted({**timings, chosen.setting: chosen}.values(), key=lambda t: -t.speed)
    rows = list(_with_frontier([_timed_row(timing, chosen, goal) for timing in timed]))
    seen = {timing.setting.trial for timing in timed}
    for trial in (trial for trial in trials if trial not in seen):
        reason = trial.refusal or "The time ran out before it was timed."
        rows.append(_row(trial, status="refused" if trial.refusal else "untimed", reason=reason))
    return tuple(rows)


def _timed_row(timing: Timing, chosen: Timing, goal: Goal) -> TuneRow:
    setting = timing.setting
    status, reason = "refused", timing.error or setting.trial.refusal
    if setting == chosen.setting:
        status, reason = "chosen", None
    elif reason is None and not goal.allows(timing):
        reason = f"Its p99 is {timing.p99:.3g} ms, over the limit of {goal.max_p99_ms:g}."
    elif reason is None and timing.speed > chosen.speed:
        reason = _why_not_chosen(timing, chosen)
    elif reason is None:
        status = "slower"
    return _row(
        setting.trial,
        status=status,
        reason=reason,
        backend=setting.backend.name,
        threads=setting.layout.threads,
        instances=setting.layout.instances,
        batch=setting.batch,
        latency_ms=timing.latency_ms,
        throughput=timing.throughput or None,
        speedup=timing.speedup,
        peak_rss_bytes=timing.peak_rss_bytes,
        contention=timing.noise.contention,
        control=timing.noise.control,
    )


def _why_not_chosen(faster: Timing, chosen: Timing) -> str:
    if faster.is_distorted_against(chosen):
        return "Its lead may come from the other load on the machine, which favours some layouts."
    if not faster.beats(chosen):
        return "Its lead is within the noise."
    if faster.setting.trial is chosen.setting.trial:
        return f"It was not confirmed on {faster.setting.backend.name}."
    return "It was not confirmed."


def _row(trial: Trial, **fields: Any) -> TuneRow:
    latest = trial.confirmed or trial.search
    return TuneRow(
        name=str(trial),
        variant=trial.variant,
        recipe=trial.recipe,
        prune=trial.prune,
        positions=trial.positions,
        search=trial.search,
        expected_drop=trial.search.expected_drop if trial.search else None,
        confirmed=trial.confirmed,
        outputs=latest.outputs if latest else (),
        resumed=trial.resumed,
        bundle_checksum=trial.bundle.checksum if trial.bundle else None,
        **fields,
    )


def _with_frontier(fastest_first: Sequence[TuneRow]) -> Iterator[TuneRow]:
    least = float("inf")
    for row in fastest_first:
        drop = max(row.expected_drop or 0, 0)
        if row.speedup and drop < least:
            least, row = drop, replace(row, frontier=True)
        yield row
