"""Running a model on examples, and keeping its answers and a summary of every output."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.agreement.kinds import Observed, completed_kind, infer_kinds
from toolkit.agreement.summaries import Summary, summarize
from toolkit.backends import BACKENDS, Session, Settings, Tensors
from toolkit.backends.checks.loading import blaming_the_model, open_checked
from toolkit.bundle import Bundle, BundleInfo, OutputKind
from toolkit.data import Examples
from toolkit.processors.runner import Batch, BatchRunner
from toolkit.tasks import Answer, Prediction, Task, task_of, task_type_of

# Kinds are worked out from the first samples, which wait in memory until then.
_FIRST_SAMPLES, _FIRST_VALUES = 64, 20_000_000
# The signal-to-noise ratio of an output that is judged in another way needs no more samples.
_SNR_SAMPLES = 1000

Kinds = tuple[OutputKind, ...]


@dataclass(frozen=True)
class Recorded:
    """What a model gave on some examples: its answers, and a summary of every output."""

    answers: Sequence[Answer]
    kinds: Kinds
    # For each of `kinds`, a summary of each sample.
    summaries: Sequence[Sequence[Summary]]
    # For a cascade, the index of the stage that gave each answer.
    stages: Sequence[int] = ()


@dataclass(frozen=True)
class Recording(Recorded):
    """The same in memory, as a worker returns it."""

    answers: list[Answer]
    summaries: list[list[Summary]]
    stages: list[int] = field(default_factory=list)
    # For a classifier, the score of each answer.
    scores: list[float] = field(default_factory=list)

    def __add__(self, later: "Recording") -> "Recording":
        joined = [a + b for a, b in zip(self.summaries, later.summaries, strict=True)]
        stages, scores = self.stages + later.stages, self.scores + later.scores
        return Recording(self.answers + later.answers, self.kinds, joined, stages, scores)


def stage_counts(info: BundleInfo, stages: Iterable[int]) -> list[int]:
    """Count the answers of each stage of a cascade."""
    counts = Counter(stages)
    return [counts[index] for index in range(len(info.cascade.stage_names) if info.cascade else 0)]


def record(
    bundle: Bundle, backend_name: str, threads: int, examples: Examples, kinds: Kinds | None
) -> Recording:
    """Run a model on examples, in a worker. With no `kinds`, its answers decide them."""
    model = _RecordedModel(bundle, backend_name, threads, kinds)
    recording = model.record(examples)
    model.finish()
    return recording


def start_recording(bundle: Bundle, backend_name: str, threads: int, kinds: Kinds | None) -> None:
    """Load a model in a worker, for `record_chunk`."""
    _started[:] = [_RecordedModel(bundle, backend_name, threads, kinds)]


def record_chunk(examples: Examples, is_compared: bool) -> Recording:
    """Do what `record` does for the next chunk. Unless it `is_compared`, give only its answers."""
    return replace(_started[0].record(examples, is_compared=is_compared), scores=[])


def finish_recording() -> None:
    _started.pop().finish()


def recording_title(info: BundleInfo, backend_name: str) -> str:
    return f"Running {info.name} ({info.variant}) on {backend_name}"


class _RecordedModel:
    """A loaded model, which records the chunks of a data set in turn."""

    def __init__(
        self, bundle: Bundle, backend_name: str, threads: int, kinds: Kinds | None
    ) -> None:
        session = open_checked(bundle, BACKENDS[backend_name], Settings(threads, cores=threads))
        self._task, self._backend_name = task_of(bundle), backend_name
        self._recorder = Recorder(self._task, kinds, skips_decoded=self._task.compares_answers)
        self._runner = _RecordingRunner(bundle.info, session, self._recorder)

    def record(self, examples: Examples, *, is_compared: bool = True) -> Recording:
        info, runner = self._task.info, self._runner
        runner.is_recording = is_compared
        with (
            blaming_the_model(f"run {info.name} on {self._backend_name}"),
            progress.step(recording_title(info, self._backend_name), len(examples)) as advance,
        ):
            runner.report_to(advance)
            answers = self._task.for_data(examples).answers(runner, examples)
        stages, scores = runner.take_notes()
        return replace(self._recorder.recording(answers), stages=stages, scores=scores)

    def finish(self) -> None:
        self._runner.warn_of_truncation()


_started: list[_RecordedModel] = []


def kinds_of(
    task: Task, samples: Sequence[Tensors], lengths: Iterable[int], *, is_made_up: bool = False
) -> Kinds:
    """Return each output's kind: the user's, or else the task's, or else an inferred one."""
    info, decoded = task.info, {} if task.infers_output_kinds else task.decoded_outputs()
    if not samples and info.generation:
        # An engine gives answers, and no tensors.
        return tuple(OutputKind(output=name, kind=kind) for name, kind in decoded.items())
    kinds: list[OutputKind] = []
    for spec in info.outputs:
        own = [sample[spec.name] for sample in samples]
        seen = Observed(spec, own, spec.batch_axis, set(lengths), is_made_up)
        known = [kind for kind in info.output_kinds if kind.output == spec.name]
        if spec.name in decoded and not any(kind.is_given for kind in known):
            is_per_token = task.processor.tokenizes and own[0].ndim > 2
            axis = -1 if is_per_token and own[0].dtype.kind == "f" else None
            kind = OutputKind(output=spec.name, kind=decoded[spec.name], axis=axis)
            kinds.append(completed_kind(seen, kind))
        else:
            kinds += infer_kinds(seen, known)
    return tuple(kinds)


def sequence_lengths(inputs: Tensors) -> set[int]:
    return {value.shape[1] for value in inputs.values() if value.ndim in (2, 3)}


def samples_in(info: BundleInfo, inputs: Tensors, outputs: Tensors, count: int) -> list[Tensors]:
    """Split a batch's outputs into its first `count` samples, without their padding."""
    is_padded = task_type_of(info).processor_type.tokenizes
    masks = (v for n, v in inputs.items() if is_padded and "mask" in n.lower() and v.ndim == 2)
    mask, specs = next(masks, None), {spec.name: spec for spec in info.outputs}
    is_whole = count == 1 and (info.fixed_batch or 1) == 1

    def cut_out(name: str, value: NDArray[Any], row: int) -> NDArray[Any]:
        axis = info.batch_axis(name)
        cuts = [slice(None)] * value.ndim
        if mask is not None and name in specs:
            length = int(np.flatnonzero(mask[row]).max(initial=0)) + 1
            for at, size in enumerate(value.shape):
                is_free = specs[name].fixed(at) is None if specs[name].shape else value.ndim > 2
                if at and size == mask.shape[1] and is_free:
                    cuts[at] = slice(length)
        if not is_whole and axis is not None and axis < value.ndim:
            cuts[axis] = slice(row, row + 1)
        # A runtime may write the next answer into the same memory.
        return np.array(value[tuple(cuts)])

    return [{n: cut_out(n, np.asarray(v), row) for n, v in outputs.items()} for row in range(count)]


class Recorder:
    """Collects the summaries of samples, which may arrive in any order."""

    def __init__(self, task: Task, kinds: Kinds | None, *, skips_decoded: bool = False) -> None:
        """With `skips_decoded`, the task's decoded outputs are summarized only for their SNR."""
        self._task, self._kinds = task, kinds
        self._skipped = set(task.decoded_outputs()) if skips_decoded else set()
        self._waiting: dict[int, Tensors] = {}
        self._lengths: set[int] = set()
        self._values = 0
        self._summaries: dict[OutputKind, dict[int, Summary]] = {}

    def add(self, indices: Sequence[int], inputs: Tensors, outputs: Tensors) -> None:
        samples = samples_in(self._task.info, inputs, outputs, len(indices))
        self._waiting.update(zip(indices, samples, strict=True))
        if self._kinds is None:
            self._lengths = self._lengths or sequence_lengths(inputs)
            self._values += sum(np.size(value) for value in outputs.values())
            if len(self._waiting) < _FIRST_SAMPLES and self._values < _FIRST_VALUES:
                return
        self._summarize_waiting()

    def recording(self, answers: Sequence[Answer] = ()) -> Recording:
        """Hand over the samples that were added since the last call."""
        kinds = self._summarize_waiting()
        by_index: list[Mapping[int, Summary]] = [self._summaries.get(kind, {}) for kind in kinds]
        self._summaries = {}
        return Recording(list(answers), kinds, [[own[p] for p in sorted(own)] for own in by_index])

    def _summarize_waiting(self) -> Kinds:
        if self._kinds is None:
            self._kinds = kinds_of(self._task, list(self._waiting.values()), self._lengths)
        for name in dict.fromkeys(kind.output for kind in self._kinds if kind.kind != "ignore"):
            parts = [kind for kind in self._kinds if kind.output == name]
            is_skipped = name in self._skipped and not parts[0].is_given
            for index, sample in self._waiting.items():
                if name in sample and (index < _SNR_SAMPLES or not is_skipped):
                    found = summarize(sample[name], parts, index < _SNR_SAMPLES)
                    for part, summary in zip(parts, found, strict=True):
                        self._summaries.setdefault(part, {})[index] = summary
        self._waiting.clear()
        return self._kinds


class _RecordingRunner(BatchRunner):
    """A BatchRunner that also hands every batch's outputs to a Recorder."""

    def __init__(self, info: BundleInfo, session: Session, recorder: Recorder) -> None:
        super().__init__(info, session)
        self._recorder, self._rows_so_far, self.is_recording = recorder, 0, True
        self._notes: tuple[list[int], list[float]] = [], []

    def note_classes(self, predictions: Sequence[Prediction]) -> None:
        stages, scores = self._notes
        scores += (own["score"] for own in predictions)
        if cascade := self._info.cascade:
            stages += (cascade.stage_names.index(own["stage"]) for own in predictions)

    def take_notes(self) -> tuple[list[int], list[float]]:
        notes, self._notes = self._notes, ([], [])
        return notes

    def report_to(self, advance: progress.Advance) -> None:
        self._advance = advance

    def run(self, batches: Iterable[Batch], rows: int, examples: int) -> Iterator[Batch]:
        if not self.is_recording:
            yield from super().run(batches, rows, examples)
            return
        first, self._rows_so_far = self._rows_so_far, self._rows_so_far + rows
        latest: dict[str, NDArray[Any]] = {}

        def remembering_inputs() -> Iterator[Batch]:
            for indices, inputs in batches:
                latest.update(inputs)
                yield indices, inputs

        for indices, outputs in super().run(remembering_inputs(), rows, examples):
            self._recorder.add([first + index for index in indices], latest, outputs)
            yield indices, outputs
