"""Choosing a baseline, and running it and the models on the examples in workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from toolkit import progress
from toolkit.agreement.comparison import kinds_for, with_kinds_given_for
from toolkit.agreement.recording import (
    Kinds,
    Recorded,
    finish_recording,
    record_chunk,
    recording_title,
    stage_counts,
    start_recording,
)
from toolkit.agreement.summaries import Summary
from toolkit.backends import Backend, default_backend
from toolkit.benchmark.workload import enclosing_folders
from toolkit.builds.settings import cpu_kind
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.data.spool import Spool
from toolkit.deploy.executors import Executor
from toolkit.errors import InputError
from toolkit.evaluation.dataset import Dataset
from toolkit.execution.channel import Worker
from toolkit.hardware import default_threads
from toolkit.models.origin import Origin
from toolkit.models.tuned import tuned_settings
from toolkit.processors.base import Processor
from toolkit.results.cascades import Audit, stage_shares
from toolkit.results.records import EvalRow
from toolkit.tasks import Answer, task_of


@dataclass(frozen=True)
class Run:
    """One Bundle on one backend."""

    bundle: Bundle
    backend: Backend

    @property
    def key(self) -> tuple[str, str]:
        """Equal for two runs that would give the same answers."""
        return self.bundle.checksum, self.backend.name


def choose_baseline(
    runs: Sequence[Run], origin: Origin, named: Origin | None, *, in_image: bool
) -> Run | None:
    """Return the baseline that the user `named`, or else the model's float form if it has one."""
    first, source = runs[0].backend, named or origin
    is_conversion = all(run.bundle.info.variant == "float" for run in runs) and not in_image
    if source.native not in (None, "onnx") and not source.info and is_conversion:
        # A conversion is compared with the framework that it came from.
        native = (run.backend for run in runs if run.backend.format == source.native)
        backend = next(native, default_backend(str(source.native)))
    else:
        fits = named is None or (first.format == named.format and not named.refusal(first, None))
        backend = first if fits else source.backend(None, [])
    chosen = Run(source.bundle(backend.format), backend)
    if named:
        _check_comparable(chosen.bundle, runs[0].bundle)
    elif chosen.bundle.info.variant != "float":
        return None
    # A model is no baseline for itself.
    return chosen if any(run.key != chosen.key for run in runs) else None


def _check_comparable(baseline: Bundle, bundle: Bundle) -> None:
    hint = "Give --baseline the model that this one was made from."
    if task_of(baseline).answer_space() != task_of(bundle).answer_space():
        raise InputError(
            f"The baseline {baseline.info.name} and {bundle.info.name} do not have the same task "
            "and classes.",
            hint,
        )
    theirs, ours = ([name.casefold() for name in b.labels() or ()] for b in (baseline, bundle))
    if theirs != ours and sorted(theirs) == sorted(ours):
        raise InputError(
            f"The baseline {baseline.info.name} has the same classes in another order.", hint
        )


def record_runs(
    runs: Sequence[Run], baseline: Run | None, executor: Executor, examples: Dataset
) -> dict[tuple[str, str], Recorded]:
    """Record each run once, by its key. The baseline is first, as it decides the outputs' kinds."""
    recordings = {}
    if baseline:
        bundle = with_kinds_given_for(baseline.bundle, runs[0].bundle.info)
        recordings[baseline.key] = record_run(
            Run(bundle, baseline.backend), executor, examples, None
        )
    for run in runs:
        if run.key not in recordings:
            kinds: Kinds = ()
            answers: Sequence[Answer] = ()
            if baseline:
                found = recordings[baseline.key]
                kinds = kinds_for(run.bundle.info, baseline.bundle.info, found.kinds)
                answers = found.answers
            recordings[run.key] = record_run(run, executor, examples, kinds, answers)
    return recordings


def audit_stages(
    row: EvalRow,
    run: Run,
    recordings: Mapping[tuple[str, str], Recorded],
    executor: Executor,
    examples: Dataset,
) -> EvalRow:
    """Add a cascade's shares to its row, and check its early answers against its last stage."""
    info, task = run.bundle.info, task_of(run.bundle)
    recorded, alone = recordings[run.key], Run(run.bundle.last_stage(), run.backend)
    *early, late = counts = stage_counts(info, recorded.stages)
    last = recordings.get(alone.key) or record_run(alone, executor, examples, ())
    disagreements = sum(
        stage < len(early) and task.as_expected(ours) != task.as_expected(theirs)
        for stage, ours, theirs in zip(recorded.stages, recorded.answers, last.answers, strict=True)
    )
    audit = Audit.of(info, 1 - late / sum(counts), sum(early), disagreements)
    if audit.is_past_bound:
        progress.warn(audit.warning(info.name))
    return replace(row, stages=stage_shares(info, counts), audit=audit)


def record_run(
    run: Run,
    executor: Executor,
    examples: Dataset,
    kinds: Kinds | None,
    baseline: Sequence[Answer] = (),
) -> Recorded:
    """Run a model on the examples in a worker. With no `kinds`, its answers decide them."""
    bundle, launcher = run.bundle, executor.launcher(run.backend)
    tuned = tuned_settings(bundle.info, launcher.machine)
    threads = tuned.threads_alone(launcher.machine) if tuned else default_threads(launcher.machine)
    task = task_of(bundle)
    answers: Spool[Answer] = Spool()
    folders = [bundle.path, *enclosing_folders(task.processor, examples)]
    with launcher.start(threads, folders) as worker:
        inside = bundle.at(worker.inside(bundle.path))
        worker.send(start_recording, inside, run.backend.name, threads, kinds).result()
        key = [*run.key, dict(launcher.versions), cpu_kind(launcher.machine)]
        with progress.step(
            recording_title(bundle.info, run.backend.name), len(examples)
        ) as advance:
            model = _ModelInWorker(key, worker, task.processor, advance)
            theirs = iter(baseline)
            for chunk in examples:
                given = task.given_baseline(chunk, theirs) if baseline else chunk
                answers.add_block(task.for_data(chunk).answers_from(model, given))
            worker.send(finish_recording).result()
    return Recorded(answers, model.kinds, model.summaries, model.stages)


@dataclass
class _ModelInWorker:
    """A RunningModel that collects the summaries of its outputs."""

    key: object
    worker: Worker
    processor: Processor
    advance: progress.Advance
    kinds: Kinds = ()
    summaries: list[Spool[Summary]] = field(default_factory=list)
    stages: Spool[int] = field(default_factory=Spool)

    def answers(
        self, examples: Examples, advance: progress.Advance | None = None, is_compared: bool = True
    ) -> list[Answer]:
        moved = self.processor.with_paths(examples, lambda path: self.worker.inside(path.resolve()))
        with progress.reporting_to(_Steps(advance or self.advance)):
            bare = replace(moved, label_places={})
            found = self.worker.send(record_chunk, bare, is_compared).result()
        self.kinds = found.kinds
        self.stages.add_block(found.stages)
        self.summaries = self.summaries or [Spool() for _ in found.kinds]
        for spool, block in zip(self.summaries, found.summaries, strict=True):
            spool.add_block(block)
        return found.answers

    def advancing(self, share: float) -> progress.Advance:
        return lambda amount=1, detail="": self.advance(share * amount, detail)


class _Steps:
    """A Reporter that shows the steps of all the chunks as the progress of one."""

    def __init__(self, advance: progress.Advance) -> None:
        self._advance, self.note = advance, progress.current().note

    def begin(self, step: int, title: str, total: float | None) -> None:
        pass

    def update(self, step: int, advance: float, detail: str) -> None:
        self._advance(advance, detail)

    def end(self, step: int, ok: bool) -> None:
        pass
