"""Timing a model on the user's own inputs, on which a cascade's time depends."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from toolkit.agreement.recording import record, stage_counts
from toolkit.benchmark.rounds import Candidate
from toolkit.benchmark.workload import Workload, enclosing_folders
from toolkit.data import DatasetSpec, Examples
from toolkit.results.cascades import StageShare, stage_shares
from toolkit.tasks import task_of

WORST_CASE_WARNING = (
    "With no --data, a cascade is timed in its worst case, in which every input passes through "
    "every stage. Give --data typical inputs to see its mean time."
)

# A cascade's shares are measured on at most so many of the inputs.
_MAX_SAMPLES = 1000


@dataclass
class TimingData:
    """The data of one command. It is read once for each task, and each cascade runs on it once."""

    spec: DatasetSpec
    # An empty folder that lasts until the timing is over.
    folder: Path
    _examples: dict[str | None, Examples] = field(default_factory=dict)
    _stages: dict[str, list[int]] = field(default_factory=dict)

    def given_to(self, candidate: Candidate) -> tuple[Candidate, tuple[StageShare, ...]]:
        """Return the candidate with batches of the data, and the share of each of its stages."""
        bundle, spec = candidate.bundle, self.spec
        task, info = task_of(bundle), bundle.info
        if info.task not in self._examples:
            options = {**task.tune_options, **spec.task_options}
            examples = task.read(spec.path, spec.columns, options)
            examples = examples if task.text_key else task.for_scoring(examples, spec.label_map)
            self._examples[info.task] = examples.sample(_MAX_SAMPLES).shuffled()
        examples = self._examples[info.task]
        if info.cascade and bundle.checksum not in self._stages:
            self._stages[bundle.checksum] = _stages_of(candidate, examples)
        stages = self._stages.get(bundle.checksum, [])
        folder = Path(tempfile.mkdtemp(dir=self.folder), "workload")
        workload = Workload.of_calls(examples, candidate.batch) if task.text_key else None
        (workload or Workload(examples, stages=stages)).write(folder, bundle, candidate.batch)
        shares = stage_shares(info, stage_counts(info, stages)) if info.cascade else ()
        return replace(candidate, inputs=folder, length=None), shares


def _stages_of(candidate: Candidate, examples: Examples) -> list[int]:
    bundle, threads = candidate.bundle, candidate.layout.threads
    processor = task_of(bundle).processor
    folders = [bundle.path, *enclosing_folders(processor, [examples])]
    with candidate.launcher.start(threads, folders) as worker:
        moved = processor.with_paths(examples, lambda path: worker.inside(path.resolve()))
        inside = bundle.at(worker.inside(bundle.path))
        reply = worker.send(record, inside, candidate.backend.name, threads, moved, ())
        return reply.result().stages
