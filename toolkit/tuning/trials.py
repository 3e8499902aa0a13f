"""A trial of one candidate: making it, and scoring it against float."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress
from operator import add
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from toolkit import progress
from toolkit.agreement.comparison import kinds_for
from toolkit.agreement.recording import Kinds, Recording, record
from toolkit.backends import Backend
from toolkit.builds.settings import cpu_kind
from toolkit.bundle import Bundle, OutputAgreement
from toolkit.deploy.executors import Executor
from toolkit.errors import ToolkitError
from toolkit.evaluation.dataset import Dataset
from toolkit.evaluation.runs import Run, record_run
from toolkit.execution.deadline import OutOfTime
from toolkit.hardware import default_threads
from toolkit.models.steps.training_data import TrainingData
from toolkit.results.cascades import Guarantee
from toolkit.results.records import Score
from toolkit.tasks import Answer, task_of
from toolkit.tasks.vision.photo_task import PhotoTask
from toolkit.tuning.gate import Gate, changed_answers, pooled, score
from toolkit.tuning.resuming import cached
from toolkit.tuning.split import Part, Parts

# A candidate is scored on so many samples first, which is enough to drop a very poor one.
_SCREENING_SAMPLES = 100
# With recovery, a model changes about as many answers as one pruned this much less does without.
RECOVERED_RATIO = 0.1
_RECORDING = TypeAdapter(Recording)


@dataclass(eq=False)
class Trial:
    """One candidate, and what has been measured of it so far."""

    variant: str
    # The int8 method, or a word for where a ready-made candidate came from.
    method: str | None = None
    prune: float | None = None
    # What is left of the pixels or the tokens, if those were pruned, or a reranker's stages.
    positions: str | None = None
    bundle: Bundle | None = None
    # Its scores on the part of the data to search on, and on the part to confirm on.
    search: Score | None = None
    confirmed: Score | None = None
    # Why it cannot be chosen.
    refusal: str | None = None
    # Whether its answers were found by an earlier run.
    resumed: bool = False
    # Its format, if that differs from the baseline's.
    format: str | None = None
    # The engine that it was converted for, if it is for one.
    engine: str | None = None
    is_recovered: bool = False
    # For a cascade: its number, which tells it from others with the same last stage, and the stage
    # that answered each sample in the search.
    cascade: int = 0
    stages: Sequence[int] = ()
    # Its score on both parts together, and the test of --max-changed on the part to confirm on.
    pooled: Score | None = None
    guarantee: Guarantee | None = None

    @property
    def changed(self) -> float:
        """The percentage of answers that it changed in the search."""
        return self.search.changed if self.search else 0.0

    @property
    def unrecovered_ratio(self) -> float:
        """The pruning ratio that loses about as much as this one does, without recovery."""
        return round((self.prune or 0) - (RECOVERED_RATIO if self.is_recovered else 0), 2)

    def runs_on(self, backend: Backend) -> bool:
        assert self.bundle
        model_format = self.bundle.info.format
        return backend.format == model_format and not backend.refusal(self.variant, model_format)

    def __str__(self) -> str:
        parts = [self.variant, f"{self.prune:.0%}" if self.prune else None]
        parts += [] if self.cascade else [self.method]
        parts += ["recovered" if self.is_recovered else None, self.format and f"as {self.format}"]
        name = " ".join(filter(None, parts))
        if self.cascade:
            name = f"cascade {self.cascade} to {'float' if name == 'cascade' else name}"
        return f"{name}, {self.positions}" if self.positions else name


class Scorer:
    """Scores candidates against float. Only `confirm` runs one on the part to confirm on."""

    def __init__(
        self,
        base: Bundle,
        backends: Sequence[Backend],
        executor: Executor,
        parts: Parts,
        labels: Sequence[Answer] | None,
        gate: Gate,
    ) -> None:
        """`labels` has the right answer for each row of the data."""
        self.gate, self.backends = gate, backends
        self._task = task_of(base).for_data(parts.search.examples)
        self._base, self._executor, self.parts, self._labels = base, executor, parts, labels

    def evaluate_baseline(self, trial: Trial) -> None:
        """Run float on both parts now, so that a confirmation near the deadline is quick."""
        trial.search, trial.resumed = self._score(
            self._base, self.backends[0], self._search_parts()
        )
        trial.confirmed, _ = self._score(self._base, self.backends[0], [self.parts.confirm])

    def evaluate(self, trial: Trial, make: Callable[[], Bundle]) -> None:
        """Make and score a candidate. If that fails, the error becomes the trial's refusal."""
        try:
            trial.bundle = bundle = make()
            backend = next(b for b in self.backends if trial.runs_on(b))
            parts = self._search_parts()
            for count in range(1, len(parts) + 1):
                trial.search, trial.resumed = self._score(bundle, backend, parts[:count])
                if self.gate.is_hopeless(trial.search):
                    break
        except ToolkitError as error:
            trial.search, trial.refusal = None, error.message
            progress.warn(f"{trial} is left out. {error.message}")
            return
        except OutOfTime:
            trial.search, trial.refusal = None, "The time ran out before it was ready."
            raise
        result = trial.search
        assert result
        if bundle.info.cascade:
            trial.stages = self._recordings(bundle, backend, parts[:count])[0].stages
        figures = (
            f"changed {result.changed:.1f}% of {result.samples:,} answers in the search, for an "
            f"expected drop of {result.expected_drop:.1f}"
        )
        if self.parts.search.examples.corpus:
            figures = (
                f"kept {result.agreement:.1f}% of float's top ten for {result.samples:,} queries "
                f"in the search, for an expected drop of {result.expected_drop:z.1f}"
            )
        elif isinstance(self._task, PhotoTask):
            figures = (
                f"had an agreement of {result.agreement:.1f} with float on {result.samples:,} "
                f"photos in the search, for an expected drop of {result.expected_drop:z.1f}"
            )
        elif output := _worst_output(result):
            figures = (
                f"lost {result.expected_drop:.1f} points on {result.samples:,} samples in the "
                f"search, in {output}"
            )
        if self.gate.is_hopeless(result) or not self.gate.is_promising(result):
            bound = "its upper bound would be" if self.gate.strict else "that is"
            trial.refusal = f"It {figures}; {bound} over {self.gate.max_drop:g}."
            if result.changed > self.gate.most_changed:
                trial.refusal = (
                    f"It {figures}; --max-changed {self.gate.max_changed:g} can be shown for at "
                    f"most {self.gate.most_changed:.1f}% on {self.gate.samples:,} samples."
                )
        source = " (resumed from an earlier run)" if trial.resumed else ""
        progress.note(f"{trial} {figures}{source}.")

    def confirm(self, trial: Trial, backend: Backend) -> bool:
        """Score a candidate on the unseen part, and return whether it passes the gate."""
        assert trial.bundle
        trial.confirmed = result = self._score(trial.bundle, backend, [self.parts.confirm])[0]
        trial.pooled = pooled(trial.search, result) if trial.search else result
        if self.gate.max_changed is not None:
            trial.guarantee = self._guarantee(trial.bundle, backend, self.gate.max_changed)
        if trial.guarantee and not trial.guarantee.holds:
            trial.refusal = f"{trial.guarantee}; that is over {self.gate.max_changed:g}."
        elif self.gate.gated_drop(result) > self.gate.max_drop:
            what = "the upper bound" if self.gate.strict else "that"
            trial.refusal = (
                f"On {result.samples:,} unseen samples it lost {result.drop.value:.1f} "
                f"({result.drop.low:.1f} to {result.drop.high:.1f}); {what} is over "
                f"{self.gate.max_drop:g}."
            )
        return trial.refusal is None

    def searched(self, bundle: Bundle) -> Recording:
        """Return what a single model answered on the part to search on."""
        return self._recordings(bundle, self.backends[0], self._search_parts())[0]

    def score_of(self, ours: Recording, floats: Recording) -> Score:
        """Score answers for the part to search on that were worked out without running a model."""
        return score(self._task, ours, floats, self.labels_of(self.parts.search))

    def labels_of(self, part: Part) -> list[Answer] | None:
        return [self._labels[row] for row in part.rows] if self._labels else None

    def answers_on(self, bundle: Bundle, part: Part) -> list[Answer]:
        return self._recording(bundle, self.backends[0], part, ())[0].answers

    def answers_within(self, training: TrainingData, sample_seconds: float) -> list[Answer]:
        """Return the teacher's answers to as many of the training samples as its time allows."""
        count = min(max(int(training.seconds / (sample_seconds + 1e-9)), 1), len(training.examples))
        part = Part(
            training.examples, tuple(range(len(training.examples))), tuple(training.digests)
        )
        return self.answers_on(training.teacher, part[:count])

    def key_of(self, part: Part) -> list[object]:
        """Return all that a model's answers depend on in the part."""
        examples = part.examples
        documents = [examples.corpus.name, examples.candidates] if examples.corpus else []
        return [part.digest, self._task.processor.exact_content(examples), *documents]

    def _guarantee(self, bundle: Bundle, backend: Backend, max_changed: float) -> Guarantee:
        """Count each input once, since its copies are not independent samples."""
        ours, floats, _ = self._recordings(bundle, backend, [part := self.parts.confirm])
        is_changed = changed_answers(self._task, ours, floats)
        changed = set(compress(part.digests, is_changed))
        return Guarantee.tested(max_changed, len(changed), len(set(part.digests)))

    def _search_parts(self) -> list[Part]:
        """Split the search part into the screening samples and the rest, if it is large enough."""
        part, first = self.parts.search, _SCREENING_SAMPLES
        # An index is most of the work of a search, however few the queries are.
        is_split = len(part) >= 2 * first and (part.examples.candidates or not part.examples.corpus)
        return [part[:first], part[first:]] if is_split else [part]

    def _score(self, bundle: Bundle, backend: Backend, parts: list[Part]) -> tuple[Score, bool]:
        """Return the score on `parts`, and whether the answers came from an earlier run."""
        ours, floats, was_cached = self._recordings(bundle, backend, parts)
        labels = self._labels and [self._labels[row] for part in parts for row in part.rows]
        found = score(self._task, ours, floats, labels)
        if cascade := bundle.info.cascade:
            is_early = np.array(ours.stages) < len(cascade.stages)
            early = 100 * float(np.mean(changed_answers(self._task, ours, floats) & is_early))
            found = replace(found, changed_early=min(early, found.changed))
        return found, was_cached

    def _recordings(
        self, bundle: Bundle, backend: Backend, parts: list[Part]
    ) -> tuple[Recording, Recording, bool]:
        """Return the model's recording and float's, and whether the first was resumed."""
        base, first = self._base, self._search_parts()[0]
        # Float's answers to the first samples decide what kind each output is, for all the parts.
        first_answers, was_cached = self._recording(base, self.backends[0], first, None)

        def of_float(part: Part) -> tuple[Recording, bool]:
            if part.rows == first.rows:
                return first_answers, was_cached
            return self._recording(base, self.backends[0], part, first_answers.kinds)

        floats = ours = list(map(of_float, parts))
        if bundle is not base or backend is not self.backends[0]:
            kinds = kinds_for(bundle.info, base.info, first_answers.kinds)
            ours = [self._recording(bundle, backend, part, kinds) for part in parts]
        mine, theirs = (reduce(add, (own for own, _ in side)) for side in (ours, floats))
        return mine, theirs, ours[-1][1]

    def _recording(
        self, bundle: Bundle, backend: Backend, part: Part, kinds: Kinds | None
    ) -> tuple[Recording, bool]:
        launcher = self._executor.launcher(backend)

        def work() -> list[Any]:
            if part.examples.corpus:
                found = record_run(
                    Run(bundle, backend), self._executor, Dataset([part.examples]), kinds
                )
                whole = Recording(
                    [*found.answers], found.kinds, [[*own] for own in found.summaries]
                )
                return [_RECORDING.dump_python(whole, mode="json")]
            threads = default_threads(launcher.machine)
            with launcher.start(threads, [bundle.path]) as worker:
                job = worker.send(record, bundle, backend.name, threads, part.examples, kinds)
                return [_RECORDING.dump_python(job.result(), mode="json")]

        inputs = *self.key_of(part), kinds and [kind.model_dump(mode="json") for kind in kinds]
        runtime = backend.name, dict(launcher.versions), cpu_kind(launcher.machine)
        (result,), was_cached = cached(["answers", bundle.checksum, runtime, inputs], work)
        return _RECORDING.validate_python(result), was_cached


def _worst_output(result: Score) -> OutputAgreement | None:
    """Return the output that causes the drop, unless the model's only output is its classes."""
    judged = [own for own in result.outputs if own.agreement is not None]
    worst = min(judged, key=lambda own: own.agreement or 0, default=None)
    is_plain = len(result.outputs) == 1 and result.outputs[0].kind == "classes"
    return worst if result.unlabelled_drop and not is_plain else None
