"""Choosing the candidates that the nodes time. Any of them may win, so each must be confirmed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from toolkit import progress
from toolkit.backends import Backend
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.errors import ToolkitError
from toolkit.tuning.choice import MAX_CONFIRMATIONS
from toolkit.tuning.run import TuningRun
from toolkit.tuning.trials import Scorer, Trial


@dataclass(frozen=True)
class Finalist:
    """A candidate that is accurate enough, with its scores on each backend on which it is."""

    trials: dict[Backend, Trial]

    @property
    def trial(self) -> Trial:
        return next(iter(self.trials.values()))


def finalists_of(run: TuningRun, backends: Sequence[Backend]) -> list[Finalist]:
    """Return the model as it came, and then the confirmed candidates, the closest to it first."""
    base, chosen = run.trials[0], run.chosen.setting
    assert base.bundle
    original = Finalist({backend: base for backend in backends if base.runs_on(backend)})
    if run.gate.max_changed is not None:
        # A further test would come after the fixed sequence, and would void the guarantee.
        is_changed = chosen.trial is not base
        return [original, Finalist({chosen.backend: chosen.trial})] if is_changed else [original]
    with open_executor(RuntimeSpec()) as executor:
        scorer = Scorer(base.bundle, backends, executor, run.parts, run.labels, run.gate)
        found = [Finalist(dict(_confirmed(trial, scorer, run))) for trial in _worth_testing(run)]
    passed = (own for own in found if own.trials)
    return [original, *sorted(passed, key=lambda own: own.trial.changed)]


def _worth_testing(run: TuningRun) -> list[Trial]:
    """Return those that passed on the unseen samples, and as many more as may be tested there."""

    def speed(trial: Trial) -> float:
        return max((t.speed for s, t in run.timings.items() if s.trial is trial), default=0.0)

    passed = [trial for trial in run.trials[1:] if trial.search and not trial.refusal]
    confirmed = [trial for trial in passed if trial.confirmed]
    others = sorted((trial for trial in passed if not trial.confirmed), key=speed, reverse=True)
    # CPUs differ most in how fast they run each variant, so the fastest of each comes first.
    fastest = {trial.variant: trial for trial in reversed([*confirmed, *others])}
    others.sort(key=lambda trial: fastest[trial.variant] is not trial)
    tests_left = MAX_CONFIRMATIONS - sum(bool(trial.confirmed) for trial in run.trials[1:])
    if left_out := others[max(tests_left, 0) :]:
        progress.note(
            f"At most {MAX_CONFIRMATIONS} candidates are scored on the unseen samples, so the "
            f"nodes do not time {'; '.join(map(str, left_out))}."
        )
    return [*confirmed, *(trial for trial in others if trial not in left_out)]


def _confirmed(trial: Trial, scorer: Scorer, run: TuningRun) -> Iterator[tuple[Backend, Trial]]:
    """Test a candidate on each backend, since runtimes round int8 differently."""
    for backend in filter(trial.runs_on, scorer.backends):
        own = replace(trial)
        try:
            scorer.confirm(own, backend)
        except ToolkitError as error:
            own.refusal = error.message
        has_margin = own.pooled is None or run.gate.has_margin(own.pooled)
        if not (own.refusal or has_margin or trial is run.chosen.setting.trial):
            own.refusal = "Its expected drop leaves too little margin."
        if own.refusal:
            progress.note(f"{trial} on {backend.name} is not timed on the nodes. {own.refusal}")
        else:
            yield backend, own
