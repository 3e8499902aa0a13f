"""The last steps of `tune`: benchmark the candidates, and test the fastest on held-out data."""

from collections.abc import Sequence
from contextlib import suppress

from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.tuning.timing import Goal, Timer, Timing
from toolkit.tuning.trials import Scorer, Trial

# The more candidates are tested on the held-out data, the likelier it is that one passes by luck.
MAX_CONFIRMATIONS = 4


def choose(trials: Sequence[Trial], scorer: Scorer, timer: Timer, goal: Goal) -> Timing | None:
    """Return the fastest setting that passes on the held-out data. Float needs no such test.

    `trials` starts with the float model. The result is None if the deadline came before float
    could be benchmarked.
    """
    base = trials[0]
    # If time is short, the most pruned and the latest candidates are the ones that get benchmarked.
    scored = [trial for trial in reversed(trials[1:]) if trial.search]
    passed = sorted((t for t in scored if not t.refusal), key=lambda t: -(t.prune or 0))
    for backend in scorer.backends:
        # The first timings decide between int8 and float, so they get more of the time.
        is_first = not timer.timings_of(base)
        with suppress(OutOfTime), within((0.7 if is_first else 0.3) * seconds_left()):
            timer.time_trials([*passed, base], backend)
    if not timer.timings_of(base):
        return None

    faster = [trial for trial in passed if _is_faster(trial, base, timer)]
    chosen = _fastest_confirmed(faster, scorer, timer, goal) or base
    best = _best_setting(chosen, scorer, timer, goal, needs_confirming=chosen is not base)
    # Candidates that lost too much are benchmarked last, only to show their speed in the report.
    with suppress(OutOfTime):
        timer.time_trials([t for t in scored if t not in passed], best.setting.backend)
    return best


def _is_faster(trial: Trial, base: Trial, timer: Timer) -> bool:
    """Return whether `trial` beats the best setting of `base` by more than the noise."""
    best = Goal("latency", None).best(timer.timings_of(base))
    return any(timing.beats(best) for timing in timer.timings_of(trial))


def _fastest_confirmed(
    candidates: Sequence[Trial], scorer: Scorer, timer: Timer, goal: Goal
) -> Trial | None:
    """Test the candidates on the held-out data, fastest first, and return the first that passes."""

    def speed(trial: Trial) -> float:
        return max(timing.speed for timing in timer.timings_of(trial))

    ranked = sorted(candidates, key=speed, reverse=True)
    # The last test goes to the remaining candidate that changed the fewest predictions in the
    # search, because only float is left if it fails.
    fastest, rest = ranked[: MAX_CONFIRMATIONS - 1], ranked[MAX_CONFIRMATIONS - 1 :]
    rest.sort(key=lambda trial: trial.search.changed if trial.search else 0)
    tested = fastest + rest[:1]
    chosen = next((t for t in tested if _confirm(t, goal.best(timer.timings_of(t)), scorer)), None)
    # The report must explain each candidate that is faster than the choice.
    for trial in rest[1:]:
        if chosen is None or speed(trial) > speed(chosen):
            trial.refusal = f"Only {MAX_CONFIRMATIONS} candidates are scored on the unseen samples."
    return chosen


def _best_setting(
    trial: Trial, scorer: Scorer, timer: Timer, goal: Goal, *, needs_confirming: bool
) -> Timing:
    """Explore the backends, threads, instances and batch sizes of the chosen candidate."""
    confirmed_on = goal.best(timer.timings_of(trial)).setting.backend
    with suppress(OutOfTime), within(0.6 * seconds_left()):
        timer.explore(trial, goal)
    best, earlier_score = goal.best(timer.timings_of(trial)), trial.confirmed
    # Runtimes round int8 differently, so another backend must pass the held-out test too.
    if (
        not needs_confirming
        or best.setting.backend == confirmed_on
        or _confirm(trial, best, scorer)
    ):
        return best
    # That test wrote its failure into the trial, which still passes on the first backend.
    trial.confirmed, trial.refusal = earlier_score, None
    return goal.best([t for t in timer.timings_of(trial) if t.setting.backend == confirmed_on])


def _confirm(trial: Trial, timing: Timing, scorer: Scorer) -> bool:
    """Score `trial` on the held-out data, record the outcome in it, and return if it passed."""
    try:
        return scorer.confirm(trial, timing.setting.backend)
    except ToolkitError as error:
        trial.refusal = error.message
    except OutOfTime:
        trial.refusal = "The time ran out before it was confirmed."
    return False
