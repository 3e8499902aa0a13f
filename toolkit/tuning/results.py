"""Turning `tune`'s trials and timings into the rows of its Result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from toolkit.agreement.recording import stage_counts
from toolkit.results.cascades import stage_shares
from toolkit.results.records import TuneRow
from toolkit.tuning.timing import Goal, Setting, Timing
from toolkit.tuning.trials import Trial


def rows_of(
    trials: Sequence[Trial], timings: Mapping[Setting, Timing], chosen: Timing, goal: Goal
) -> tuple[TuneRow, ...]:
    """Return a row for each timing, fastest first, and then one for each untimed trial."""
    timed = sorted({**timings, chosen.setting: chosen}.values(), key=lambda t: -t.speed)
    rows = _with_frontier([_timed_row(timing, chosen, goal) for timing in timed])
    seen = {timing.setting.trial for timing in timed}
    return (*rows, *(_untimed_row(trial) for trial in trials if trial not in seen))


def _timed_row(timing: Timing, chosen: Timing, goal: Goal) -> TuneRow:
    setting = timing.setting
    status: Literal["chosen", "slower", "refused"] = "refused"
    reason = timing.error or setting.trial.refusal
    if setting == chosen.setting:
        status, reason = "chosen", None
    elif reason is None and not goal.allows(timing):
        reason = f"Its p99 is {timing.p99:.3g} ms, over the limit of {goal.max_p99_ms:g}."
    elif reason is None and timing.speed > chosen.speed:
        reason = _why_not_chosen(timing, chosen)
    elif reason is None:
        status = "slower"
    return replace(
        _untimed_row(setting.trial),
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


def _untimed_row(trial: Trial) -> TuneRow:
    latest, info = trial.confirmed or trial.search, trial.bundle and trial.bundle.info
    return TuneRow(
        name=str(trial),
        variant=trial.variant,
        recipe=trial.method,
        backend=trial.engine,
        prune=trial.prune,
        positions=trial.positions,
        status="refused" if trial.refusal else "untimed",
        reason=trial.refusal or "The time ran out before it was timed.",
        search=trial.search,
        expected_drop=trial.search.expected_drop if trial.search else None,
        confirmed=trial.confirmed,
        outputs=latest.outputs if latest else (),
        stages=stage_shares(info, stage_counts(info, trial.stages)) if info else (),
        guarantee=trial.guarantee,
        resumed=trial.resumed,
        bundle_checksum=trial.bundle.checksum if trial.bundle else None,
    )


def _with_frontier(fastest_first: Sequence[TuneRow]) -> Iterator[TuneRow]:
    """Mark the Pareto frontier: each row that loses less than all the faster ones."""
    least = float("inf")
    for row in fastest_first:
        drop = max(row.expected_drop or 0, 0)
        if row.speedup and drop < least:
            least, row = drop, replace(row, frontier=True)
        yield row
