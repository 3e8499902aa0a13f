"""The worker's side of `bench --profile`: a model's time by stage and by operator."""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from toolkit import progress
from toolkit.backends import BACKENDS, Session, Settings
from toolkit.backends.checks.loading import (
    blaming_the_model,
    open_unchecked,
    settings_for,
)
from toolkit.benchmark.timing import TimingJob, repeat, timing_inputs
from toolkit.data import DatasetSpec, Examples
from toolkit.processors.runner import BatchRunner
from toolkit.results.records import Profile, Share
from toolkit.tasks import Task, task_of

STAGES = ("reading", "preprocessing", "inference", "decoding")

_SECONDS = 1.0
_TOP_OPERATORS = 8
_MAX_CALLS = 200

# Some examples of a data set, and the seconds that it took to read each.
ReadExamples = tuple[Examples, float]


def check_profile_data(data: DatasetSpec, task: type[Task]) -> None:
    """Refuse data or options that do not suit a task, before any time is spent."""
    task.options.of(data.task_options)
    if data.source is not None:
        task.read(data.path, data.columns)


def read_for_profile(task: type[Task], data: DatasetSpec, batch: int) -> ReadExamples:
    """Read as many examples as a profile can use, and time the reading."""
    began = perf_counter()
    # `check_profile_data` has given the reader's warnings.
    with progress.reporting_to(progress.WarningKeeper()):
        examples = task.read(data.path, data.columns)
    seconds = (perf_counter() - began) / len(examples)
    return examples.sample(_MAX_CALLS * batch), seconds


def profile_model(job: TimingJob, data: DatasetSpec, read: ReadExamples | None = None) -> Profile:
    """Measure where the time for one item goes. With no data, the inputs are made up."""
    bundle, backend, batch = job.bundle, BACKENDS[job.backend], job.batch
    inputs = timing_inputs(bundle, batch, job.length)
    with blaming_the_model(f"profile {bundle.info.name} on {job.backend}"):
        session = open_unchecked(bundle, backend, Settings(job.threads))
        call_seconds = min(repeat(lambda: session.infer(inputs), 0.1, 2)[0])
        calls = min(max(round(_SECONDS / call_seconds), 2), _MAX_CALLS)
        stages, source = {"inference": call_seconds / batch}, "made-up tensors"
        if bundle.info.task:
            stages, source = _time_stages(job, session, data, read, calls * batch)
        settings = settings_for(bundle, backend, Settings(job.threads))
        operators = backend.operator_seconds(bundle.model_path, settings, inputs, min(calls, 20))
    ranked = Counter(operators).most_common()
    shown = dict(ranked[:_TOP_OPERATORS])
    if rest := ranked[_TOP_OPERATORS:]:
        shown["the others"] = sum(seconds for _, seconds in rest)
    per_item = {name: seconds / batch for name, seconds in shown.items()}
    return Profile(source, _as_shares(stages), _as_shares(per_item))


def _time_stages(
    job: TimingJob, session: Session, data: DatasetSpec, read: ReadExamples | None, count: int
) -> tuple[dict[str, float], str]:
    """Return each stage's seconds an example, and in words what it was timed on."""
    task = task_of(job.bundle)
    with tempfile.TemporaryDirectory() as folder:
        options = {**task.run_options, **data.task_options}
        if data.source:
            path = data.path
        else:
            path = task.processor.write_sample(Path(folder), count, job.length)
            options = {**task.sample_options, **options}
        own = data if data.source else DatasetSpec.of(path)
        examples, listing = read or read_for_profile(type(task), own, job.batch)
        examples = task.for_scoring(replace(examples, options=options), None).sample(count)
        task.predict(BatchRunner(task.info, session), examples.take([0]))
        with BatchRunner(task.info, session, max_rows=job.batch) as runner:
            task.predict(runner, examples)
    seconds = {name: runner.seconds[name] / len(examples) for name in STAGES}
    seconds["reading"] += listing
    return seconds, f"{len(examples):,} " + (f"of {path.name}" if data.source else "made-up inputs")


def _as_shares(seconds: dict[str, float]) -> tuple[Share, ...]:
    total = sum(seconds.values()) or 1
    return tuple(Share(name, 1000 * own, 100 * own / total) for name, own in seconds.items())
