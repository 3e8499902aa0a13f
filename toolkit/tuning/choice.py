"""The last steps: race what passed the search, and confirm the fastest on unseen data."""

from collections.abc import Sequence
from contextlib import suppress

from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.tuning.settings import Goal, Timing, Track
from toolkit.tuning.trials import Judge, Trial

# Each further look at the confirming part makes a lucky pass likelier.
MAX_LOOKS = 4


def choose(trials: Sequence[Trial], judge: Judge, track: Track, goal: Goal) -> Timing | None:
    """`trials` starts with float. None if there was no time to race even that."""
    base = trials[0]
    scored = [trial for trial in reversed(trials[1:]) if trial.search]
    passed = sorted((t for t in scored if not t.refusal), key=lambda t: -(t.prune or 0))
    for backend in judge.backends:
        # The first backend's timings decide between int8 and float, so they may take longer.
        share = 0.3 if track.of(base) else 0.7
        with suppress(OutOfTime), within(share * seconds_left()):
            track.time_trials([*passed, base], backend)

    def speed(trial: Trial) -> float:
        return max((timing.speed for timing in track.of(trial)), default=0)

    faster = sorted((t for t in passed if _is_faster(t, base, track)), key=speed, reverse=True)
    # The last look goes to the safest, as float would be a long way to fall.
    safest = sorted(faster[MAX_LOOKS - 1 :], key=lambda t: t.search.changed if t.search else 0)
    for trial in safest[1:]:
        trial.refusal = f"Only {MAX_LOOKS} candidates are shown the unseen samples."
    chosen = base
    for trial in faster[: MAX_LOOKS - 1] + safest[:1]:
        if _is_confirmed(trial, goal.best(track.of(trial)), judge):
            chosen = trial
            break
    if not track.of(chosen):
        return None
    for trial in safest[1:]:
        trial.refusal = trial.refusal if speed(trial) > speed(chosen) else None

    first = goal.best(track.of(chosen))
    with suppress(OutOfTime), within(0.6 * seconds_left()):
        track.explore(chosen, goal)
    best, confirmed = goal.best(track.of(chosen)), chosen.confirmed
    # Runtimes round int8 differently, so a confirmation holds for its own only.
    is_moved = chosen is not base and best.setting.backend != first.setting.backend
    if is_moved and not _is_confirmed(chosen, best, judge):
        chosen.confirmed, chosen.refusal = confirmed, None
        best = goal.best(
            [t for t in track.of(chosen) if t.setting.backend == first.setting.backend]
        )

    # Those that the search refused are timed for the frontier only.
    with suppress(OutOfTime):
        track.time_trials([t for t in scored if t not in passed], best.setting.backend)
    return best


def _is_faster(trial: Trial, base: Trial, track: Track) -> bool:
    """Whether `trial` beats the best setting of `base` by more than noise or load can explain."""
    if not track.of(base):
        return False
    best = Goal("latency", None).best(track.of(base))
    return any(timing.beats(best) for timing in track.of(trial))


def _is_confirmed(trial: Trial, timing: Timing, judge: Judge) -> bool:
    try:
        return judge.confirm(trial, timing.setting.backend)
    except ToolkitError as error:
        trial.refusal = error.message
    except OutOfTime:
        trial.refusal = "The time ran out before it was confirmed."
    return False
