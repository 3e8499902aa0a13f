"""The last steps of `tune`: time what passed the search, and confirm the fastest on unseen data."""

from collections.abc import Sequence
from contextlib import suppress

from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.tuning.timing import Goal, Timer, Timing
from toolkit.tuning.trials import Scorer, Trial

# Each further candidate that is scored on the unseen part makes a pass by chance more likely.
MAX_CONFIRMATIONS = 4


def choose(trials: Sequence[Trial], scorer: Scorer, timer: Timer, goal: Goal) -> Timing | None:
    """Return the fastest confirmed setting, or None if there was no time to time even float.

    `trials` starts with the float model.
    """
    base = trials[0]
    scored = [trial for trial in reversed(trials[1:]) if trial.search]
    passed = sorted((t for t in scored if not t.refusal), key=lambda t: -(t.prune or 0))
    for backend in scorer.backends:
        # The first backend's timings decide between int8 and float, so they may take longer.
        share = 0.3 if timer.timings_of(base) else 0.7
        with suppress(OutOfTime), within(share * seconds_left()):
            timer.time_trials([*passed, base], backend)

    def speed(trial: Trial) -> float:
        return max((timing.speed for timing in timer.timings_of(trial)), default=0)

    faster = sorted((t for t in passed if _is_faster(t, base, timer)), key=speed, reverse=True)
    # The last confirmation goes to the most accurate of the rest, as the alternative is float.
    safest = sorted(
        faster[MAX_CONFIRMATIONS - 1 :], key=lambda t: t.search.changed if t.search else 0
    )
    for trial in safest[1:]:
        trial.refusal = f"Only {MAX_CONFIRMATIONS} candidates are scored on the unseen samples."
    chosen = base
    for trial in faster[: MAX_CONFIRMATIONS - 1] + safest[:1]:
        if _is_confirmed(trial, goal.best(timer.timings_of(trial)), scorer):
            chosen = trial
            break
    if not timer.timings_of(chosen):
        return None
    for trial in safest[1:]:
        trial.refusal = trial.refusal if speed(trial) > speed(chosen) else None

    first = goal.best(timer.timings_of(chosen))
    with suppress(OutOfTime), within(0.6 * seconds_left()):
        timer.explore(chosen, goal)
    best, confirmed = goal.best(timer.timings_of(chosen)), chosen.confirmed
    # Runtimes round int8 differently, so a confirmation holds only for the one that it ran on.
    has_other_backend = chosen is not base and best.setting.backend != first.setting.backend
    if has_other_backend and not _is_confirmed(chosen, best, scorer):
        chosen.confirmed, chosen.refusal = confirmed, None
        best = goal.best(
            [t for t in timer.timings_of(chosen) if t.setting.backend == first.setting.backend]
        )

    # Those that the search refused are timed for the frontier only.
    with suppress(OutOfTime):
        timer.time_trials([t for t in scored if t not in passed], best.setting.backend)
    return best


def _is_faster(trial: Trial, base: Trial, timer: Timer) -> bool:
    """Return whether `trial` beats the best setting of `base` by more than the noise."""
    if not timer.timings_of(base):
        return False
    best = Goal("latency", None).best(timer.timings_of(base))
    return any(timing.beats(best) for timing in timer.timings_of(trial))


def _is_confirmed(trial: Trial, timing: Timing, scorer: Scorer) -> bool:
    try:
        return scorer.confirm(trial, timing.setting.backend)
    except ToolkitError as error:
        trial.refusal = error.message
    except OutOfTime:
        trial.refusal = "The time ran out before it was confirmed."
    return False
