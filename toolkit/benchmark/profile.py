"""The far end of `bench --profile`: the time by stage and by operator."""

import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from toolkit.backends import BACKENDS, Session, Settings
from toolkit.backends.checks.loading import blaming_the_model, open_unchecked, settings_for
from toolkit.benchmark.timing import repeat, timing_inputs
from toolkit.bundle import Bundle
from toolkit.data import Columns
from toolkit.results.records import Profile, Share
from toolkit.tasks import Task, task_of
from toolkit.tasks.engine import Engine

STAGES = ("reading", "preprocessing", "inference", "decoding")

_SECONDS = 1.0
_TOP_OPERATORS = 8


@dataclass(frozen=True)
class Sample:
    """What the stages are timed on. With no `data`, that is made up to the row's size."""

    data: Path | None
    columns: Columns
    options: dict[str, Any]


def profile_of(
    bundle: Bundle, backend_name: str, threads: int, batch: int, length: int | None, sample: Sample
) -> Profile:
    backend, inputs = BACKENDS[backend_name], timing_inputs(bundle, batch, length)
    with blaming_the_model(f"profile {bundle.info.name} on {backend_name}"):
        session = open_unchecked(bundle, backend, Settings(threads))
        call = min(repeat(lambda: session.infer(inputs), 0.1, 2)[0])
        calls = min(max(round(_SECONDS / call), 2), 200)
        stages, data = {"inference": call / batch}, "made-up tensors"
        if bundle.info.task:
            stages, data = _stages(task_of(bundle), session, batch, length, sample, calls * batch)
        settings = settings_for(bundle, backend, Settings(threads))
        operators = backend.operator_seconds(bundle.model_path, settings, inputs, min(calls, 20))
    top = Counter(operators).most_common()
    rest = [("the others", sum(own for _, own in top[_TOP_OPERATORS:]))] * (
        len(top) > _TOP_OPERATORS
    )
    per_item = {name: seconds / batch for name, seconds in [*top[:_TOP_OPERATORS], *rest]}
    return Profile(data, _shares(stages), _shares(per_item))


def _stages(
    task: Task, session: Session, batch: int, length: int | None, sample: Sample, count: int
) -> tuple[dict[str, float], str]:
    """Seconds an example."""
    with tempfile.TemporaryDirectory() as folder:
        path, options = sample.data, {**task.run_options, **sample.options}
        if path is None:
            path, made_up = task.write_sample(Path(folder), count, length)
            options = {**made_up, **options}
        began = perf_counter()
        examples = task.read(path, sample.columns if sample.data else Columns())
        listing = (perf_counter() - began) / len(examples)
        examples = task.posed(replace(examples, options=options), None).sample(count)
        task.predict(Engine(task.info, session), examples.take([0]))
        with Engine(task.info, session, most_rows=batch) as engine:
            task.predict(engine, examples)
    seconds = {name: engine.seconds[name] / len(examples) for name in STAGES}
    seconds["reading"] += listing
    return seconds, f"{len(examples):,} " + (f"of {path.name}" if sample.data else "made-up inputs")


def _shares(seconds: dict[str, float]) -> tuple[Share, ...]:
    total = sum(seconds.values()) or 1
    return tuple(Share(name, 1000 * own, 100 * own / total) for name, own in seconds.items())
