"""The last steps of `tune`: benchmark the candidates, and test the fastest on held-out data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.tuning.gate import Gate
from toolkit.tuning.timing import Goal, Timer, Timing
from toolkit.tuning.trials import Scorer, Trial

# The more candidates are tested on the held-out data, the likelier it is that one passes by luck.
MAX_CONFIRMATIONS = 4
# A sequence for --max-changed is limited only by the time that each test takes.
_MAX_SEQUENCE = 6
# A candidate that is less than this many times as fast as another is not worth a further loss.
_TIE = 1.05


def choose(trials: Sequence[Trial], scorer: Scorer, timer: Timer, goal: Goal) -> Timing | None:
    """Return the fastest setting that passes on the held-out data. Float needs no such test.

    `trials` starts with the float model. The result is None if the deadline came before float
    could be benchmarked.
    """
    base = trials[0]
    # If time is short, cascades and the most pruned candidates are the ones that get benchmarked.
    scored = [trial for trial in reversed(trials[1:]) if trial.search]
    passed = sorted((t for t in scored if not t.refusal), key=_likely_speed, reverse=True)
    for backend in scorer.backends:
        # The first timings decide between int8 and float, so they get more of the time.
        is_first = not timer.timings_of(base)
        with suppress(OutOfTime), within((0.7 if is_first else 0.3) * seconds_left()):
            timer.time_trials([*passed, base], backend)
        # The next backend may have time only for those that were fastest so far.
        passed.sort(key=lambda trial: _speed(timer, trial), reverse=True)
    if not timer.timings_of(base):
        return None

    faster = [trial for trial in passed if _is_faster(trial, base, timer)]
    # Those that miss the limit on p99 come last.
    bests = {trial: goal.best(timer.timings_of(trial)) for trial in faster}
    faster.sort(key=lambda trial: (goal.allows(bests[trial]), _speed(timer, trial)), reverse=True)
    if goal.max_p99_ms is None:
        _put_closer_first(faster, bests)
        _put_static_first(faster, bests)

    def confirm(trial: Trial) -> bool:
        return _confirm(trial, bests[trial], scorer)

    if scorer.gate.max_changed is None:
        chosen = _fastest_confirmed(faster, scorer.gate, confirm) or base
    else:
        chosen = fastest_guaranteed(faster, confirm) or base
    best = _best_setting(chosen, scorer, timer, goal, needs_confirming=chosen is not base)
    # Candidates that lost too much are benchmarked last, only to show their speed in the report.
    with suppress(OutOfTime):
        timer.time_trials([t for t in scored if t not in passed], best.setting.backend)
    return best


def _likely_speed(trial: Trial) -> tuple[bool, bool, float]:
    is_cascade = trial.cascade or (trial.bundle and trial.bundle.info.rescoring)
    return "distilled" in trial.variant, bool(is_cascade), trial.prune or 0


def _put_closer_first(ranked: list[Trial], bests: Mapping[Trial, Timing]) -> None:
    """Of two candidates with the same weights, the one nearer to float wins a tie in speed."""

    def weights(trial: Trial) -> object:
        return trial.method, trial.prune, trial.is_recovered, trial.format, trial.cascade

    waiting = ranked.copy()
    ranked.clear()
    while waiting:
        first = waiting[0]
        ties = (
            own
            for own in waiting
            if weights(own) == weights(first) and bests[first].speed < _TIE * bests[own].speed
        )
        ranked.append(closest := min(ties, key=lambda own: own.changed, default=first))
        waiting.remove(closest)


def _put_static_first(ranked: list[Trial], bests: Mapping[Trial, Timing]) -> None:
    """Fixed scales do less work than scales for each row, so they win a tie in the timings."""
    unpruned = {own.method: own for own in ranked if own.variant == "int8" and not own.cascade}
    plain, static = unpruned.get("plain"), unpruned.get("static")
    if plain and static and ranked.index(plain) < ranked.index(static):
        ours, theirs = bests[static].speedup, bests[plain].speedup
        if ours and theirs and ours.high > theirs.value:
            ranked.remove(static)
            ranked.insert(ranked.index(plain), static)


def _is_faster(trial: Trial, base: Trial, timer: Timer) -> bool:
    """Return whether `trial` beats the best setting of `base` by more than the noise."""
    best = Goal("latency", None).best(timer.timings_of(base))
    return any(timing.beats(best) for timing in timer.timings_of(trial))


def _speed(timer: Timer, trial: Trial) -> float:
    return max((timing.speed for timing in timer.timings_of(trial)), default=0.0)


def _fastest_confirmed(
    ranked: Sequence[Trial], gate: Gate, confirm: Callable[[Trial], bool]
) -> Trial | None:
    """Test the candidates, fastest first, and return the first that passes with a margin.

    If those that pass have no margin, return the one of them that is expected to lose least.
    """
    waiting, tested = list(ranked), list[Trial]()
    without_margin = dict[Trial, float]()
    chosen = None
    while waiting and len(tested) < MAX_CONFIRMATIONS:
        tested.append(trial := _next_to_test(waiting, len(tested), gate))
        if confirm(trial):
            if trial.pooled is None or gate.has_margin(trial.pooled):
                chosen = trial
                break
            without_margin[trial] = trial.pooled.expected_drop
        waiting = _still_worth_testing(waiting[waiting.index(trial) + 1 :], trial, gate)
    chosen = chosen or min(without_margin, key=without_margin.__getitem__, default=None)
    # The report must explain each candidate that is faster than the choice.
    for trial in takewhile(lambda trial: trial is not chosen, ranked):
        if trial in without_margin:
            trial.refusal = (
                f"The data is too small to confirm it, and its expected drop of "
                f"{without_margin[trial]:.2f} leaves too little margin under {gate.max_drop:g}."
            )
        elif trial not in tested and not trial.refusal:
            trial.refusal = (
                f"At most {MAX_CONFIRMATIONS} candidates are scored on the unseen samples, and "
                "those with more margin in the search came first."
            )
    return chosen


def _still_worth_testing(slower: list[Trial], failed: Trial, gate: Gate) -> list[Trial]:
    """Refuse those pruned as far as a last stage that lost too much, as no threshold mends that."""
    ratio = failed.unrecovered_ratio
    if failed.cascade and ratio and failed.pooled and gate.blames_last_stage(failed.pooled):
        for other in slower:
            if other.unrecovered_ratio >= ratio:
                other.refusal = f"It is pruned as far as {failed}, whose last stage lost too much."
    return [other for other in slower if not other.refusal]


def _next_to_test(waiting: Sequence[Trial], tests_done: int, gate: Gate) -> Trial:
    """Test the fastest first, and then those that had a margin in the search.

    The last test goes to the one that changed the fewest answers, as only float is left after it.
    """
    if tests_done == MAX_CONFIRMATIONS - 1:
        return min(waiting, key=lambda trial: trial.changed)
    likely = (trial for trial in waiting if trial.search and gate.has_margin(trial.search))
    return next(likely, waiting[0]) if tests_done else waiting[0]


def fastest_guaranteed(ranked: Sequence[Trial], confirm: Callable[[Trial], bool]) -> Trial | None:
    """Test candidates from the safest to the fastest, and stop when one breaks the guarantee.

    This is fixed-sequence testing. The order comes from the search alone, and a candidate that
    changes too many answers is reached only if the first such one passed its own test. So the
    chance of choosing one is at most that of a single test, however many are tried.
    """
    sequence: list[Trial] = []
    for trial in ranked:
        if not sequence or trial.changed <= sequence[0].changed:
            sequence.insert(0, trial)
    del sequence[1 : max(len(sequence) + 1 - _MAX_SEQUENCE, 1)]
    chosen = None
    for trial in sequence:
        chosen = trial if confirm(trial) else chosen
        if not (trial.guarantee and trial.guarantee.holds):
            break
    for trial in takewhile(lambda trial: trial is not chosen, ranked):
        trial.refusal = trial.refusal or (
            "It was not tested. The guarantee holds only if candidates are tested in a fixed "
            "order, up to the first that fails."
        )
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
        # Another test would come after the sequence has ended, and would void the guarantee.
        or (scorer.gate.max_changed is None and _confirm(trial, best, scorer))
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
