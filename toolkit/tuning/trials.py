"""Making one changed model, and scoring it against float."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from pydantic import TypeAdapter

from toolkit import progress
from toolkit.agreement.comparison import kinds_for
from toolkit.agreement.recording import Kinds, Recording, record
from toolkit.backends import Backend
from toolkit.builds.settings import cpu_kind
from toolkit.bundle import Bundle, OutputAgreement
from toolkit.deploy.executors import Executor
from toolkit.errors import ToolkitError
from toolkit.execution.deadline import OutOfTime
from toolkit.hardware import default_threads
from toolkit.results.records import Score
from toolkit.tasks import Answer, task_of
from toolkit.tuning.gate import Gate, score
from toolkit.tuning.journal import remembered
from toolkit.tuning.split import Part, Parts

_GLIMPSE = 100
_RECORDING = TypeAdapter(Recording)


@dataclass(eq=False)
class Trial:
    """One form of the model, and what has been learnt of it so far."""

    variant: str
    recipe: str | None = None
    prune: float | None = None
    # What is left of the pixels or the tokens, if `prune` took from those.
    positions: str | None = None
    bundle: Bundle | None = None
    search: Score | None = None
    confirmed: Score | None = None
    # Why it is out of the running.
    refusal: str | None = None
    resumed: bool = False
    # Its format, where that is not the one of the model that it is judged against.
    form: str | None = None

    def runs_on(self, backend: Backend) -> bool:
        assert self.bundle
        own = self.bundle.info.format
        return backend.format == own and not backend.refusal(self.variant, own)

    def __str__(self) -> str:
        parts = [self.variant, f"{self.prune:.0%}" if self.prune else None, self.recipe]
        parts += [f"as {self.form}"] if self.form else []
        return " ".join(filter(None, parts)) + f", {self.positions}" * bool(self.positions)


class Judge:
    """Only `confirm` shows a changed model the part that confirms."""

    def __init__(
        self,
        base: Bundle,
        backends: Sequence[Backend],
        runner: Executor,
        parts: Parts,
        labels: Sequence[Answer] | None,
        gate: Gate,
    ) -> None:
        """`labels` has the right answer for each row of the data."""
        self.gate, self.backends, self._task = gate, backends, task_of(base)
        self._base, self._runner, self._parts, self._labels = base, runner, parts, labels

    def prepare(self, trial: Trial) -> None:
        """Have float answer both parts, which keeps the last steps short."""
        trial.search, trial.resumed = self._score(self._base, self.backends[0], self._stages())
        trial.confirmed, _ = self._score(self._base, self.backends[0], [self._parts.confirm])

    def attempt(self, trial: Trial, make: Callable[[], Bundle]) -> None:
        """Fill in `trial`. If it cannot be made or run, that is its refusal."""
        try:
            trial.bundle = bundle = make()
            backend = next(b for b in self.backends if trial.runs_on(b))
            stages = self._stages()
            for count in range(1, len(stages) + 1):
                trial.search, trial.resumed = self._score(bundle, backend, stages[:count])
                if self.gate.is_hopeless(trial.search):
                    break
        except ToolkitError as error:
            trial.search, trial.refusal = None, error.message
            progress.warn(f"{trial} is left out. {error.message}")
            return
        except OutOfTime:
            trial.search, trial.refusal = None, "The time ran out before it was ready."
            raise
        found = trial.search
        assert found
        figures = (
            f"changed {found.changed:.1f}% of {found.samples:,} answers in the search, for an "
            f"expected drop of {found.expected_drop:.1f}"
        )
        if output := _worst_output(found):
            figures = (
                f"lost {found.expected_drop:.1f} points on {found.samples:,} samples in the "
                f"search, in {output}"
            )
        if self.gate.is_hopeless(found) or not self.gate.is_promising(found):
            bound = "its upper bound would be" if self.gate.strict else "that is"
            trial.refusal = f"It {figures}; {bound} over {self.gate.max_drop:g}."
        progress.note(f"{trial} {figures}{' (resumed from an earlier run)' * trial.resumed}.")

    def confirm(self, trial: Trial, backend: Backend) -> bool:
        assert trial.bundle
        trial.confirmed = found = self._score(trial.bundle, backend, [self._parts.confirm])[0]
        if self.gate.gated(found) > self.gate.max_drop:
            what = "the upper bound" if self.gate.strict else "that"
            trial.refusal = (
                f"On {found.samples:,} unseen samples it lost {found.drop.value:.1f} "
                f"({found.drop.low:.1f} to {found.drop.high:.1f}); {what} is over "
                f"{self.gate.max_drop:g}."
            )
        return trial.refusal is None

    def _stages(self) -> list[Part]:
        """A first glimpse is enough to drop a bad loser."""
        part = self._parts.search
        return [part[:_GLIMPSE], part[_GLIMPSE:]] if len(part) >= 2 * _GLIMPSE else [part]

    def _score(self, bundle: Bundle, backend: Backend, parts: list[Part]) -> tuple[Score, bool]:
        base, first = self._base, self._stages()[0]
        # Float's answers to the first samples decide what kind each output is, for all the parts.
        opening, was_known = self._recording(base, self.backends[0], first, None)

        def of_float(part: Part) -> tuple[Recording, bool]:
            if part.rows == first.rows:
                return opening, was_known
            return self._recording(base, self.backends[0], part, opening.kinds)

        floats = ours = list(map(of_float, parts))
        if bundle is not base or backend is not self.backends[0]:
            kinds = kinds_for(bundle.info, base.info, opening.kinds)
            ours = [self._recording(bundle, backend, part, kinds) for part in parts]
        labels = self._labels and [self._labels[row] for part in parts for row in part.rows]
        mine, theirs = (reduce(add, (own for own, _ in side)) for side in (ours, floats))
        return score(self._task, mine, theirs, labels), ours[-1][1]

    def _recording(
        self, bundle: Bundle, backend: Backend, part: Part, kinds: Kinds | None
    ) -> tuple[Recording, bool]:
        place = self._runner.launcher(backend)

        def work() -> list[Any]:
            threads = default_threads(place.machine)
            with place.start(threads, [bundle.path]) as worker:
                job = worker.send(record, bundle, backend.name, threads, part.examples, kinds)
                return [_RECORDING.dump_python(job.result(), mode="json")]

        inputs = (
            part.digest,
            self._task.processor.exact_content(part.examples),
            kinds and [kind.model_dump(mode="json") for kind in kinds],
        )
        runtime = backend.name, dict(place.versions), cpu_kind(place.machine)
        (found,), was_known = remembered(["answers", bundle.checksum, runtime, inputs], work)
        return _RECORDING.validate_python(found), was_known


def _worst_output(found: Score) -> OutputAgreement | None:
    """The output that the drop comes from, where that is not simply a changed answer."""
    judged = [own for own in found.outputs if own.agreement is not None]
    worst = min(judged, key=lambda own: own.agreement or 0, default=None)
    is_plain = len(found.outputs) == 1 and found.outputs[0].kind == "classes"
    return worst if found.unlabelled_drop and not is_plain else None
