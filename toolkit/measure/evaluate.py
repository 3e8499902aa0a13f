"""`toolkit eval`: accuracy on labelled data, and the paired drop against a baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends import Backend
from toolkit.bundle import Accuracy, Bundle
from toolkit.data import Examples
from toolkit.deploy.places import Place, Where, runner_for
from toolkit.errors import InputError
from toolkit.files import using_home
from toolkit.hardware import default_threads, detect
from toolkit.measure.choices import Names, backends_for, variants_named
from toolkit.measure.results import EvalResult, EvalRow
from toolkit.measure.scoring import answers_of, drop, estimate, points
from toolkit.measure.statistics import Estimate
from toolkit.tasks import Task, task_of
from toolkit.tasks.base import Answer, Marks
from toolkit.zoo.images import origin_in_image
from toolkit.zoo.resolve import ModelName, ModelOptions, Origin, resolve
from toolkit.zoo.store import record_accuracy
from toolkit.zoo.tuned import tuned_settings
from toolkit.zoo.variants import VariantOptions, in_variant

_MAX_FOLDERS = 16


@dataclass(frozen=True)
class _Run:
    bundle: Bundle
    backend: Backend

    @property
    def key(self) -> tuple[str, str]:
        return self.bundle.checksum, self.backend.name


@dataclass(frozen=True)
class _Scored:
    run: _Run
    place: Place
    answers: list[Answer]
    marks: dict[str, Marks]


@using_home()
def evaluate(
    model: ModelName | None,
    data: str | Path,
    *,
    variant: Names = None,
    backend: Names = None,
    limit: int | None = None,
    max_drop: float | None = None,
    baseline: ModelName | None = None,
    label_map: Mapping[str, str] | None = None,
    task_options: Mapping[str, Any] | None = None,
    **other_options: Any,
) -> EvalResult:
    """Score each variant on each backend. With `max_drop`, the result says whether all `passed`."""
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop cannot be {max_drop}.", "Give it in points, from 0 up.")
    if data == "":
        raise InputError("--data is empty.", "Give it a folder or a file of labelled examples.")
    where = Where.taken_from(other_options)
    variants = variants_named(variant)
    options = VariantOptions.taken_from(other_options, variants, detect())
    described, calibration = ModelOptions(**other_options), options.calibration
    origin = None if model is None else resolve(model, described)
    other = None if baseline is None else resolve(baseline, described.for_baseline(baseline))
    is_flattered = calibration and Path(calibration).resolve() == Path(data).resolve()
    if is_flattered:
        progress.warn("--calibration and --data are the same, which flatters the result.")

    with runner_for(where) as runner:
        origin = origin or origin_in_image(runner)
        backends = backends_for(origin, backend, variants, runner)
        for refusal in filter(None, (b.refusal(name) for b in backends for name in variants)):
            raise refusal
        examples = origin.task_type().read_for(Path(data), options.columns, task_options)
        own = _Run(origin.bundle(backends[0].format), backends[0])
        task = task_of(own.bundle)
        examples = task.posed(examples, label_map).sample(limit)
        expected = task.expected(examples, label_map)
        runs = [
            _Run(in_variant(origin.bundle(runtime.format), name, options), runtime)
            for runtime in backends
            for name in variants or [own.bundle.info.variant]
        ]
        reference = _baseline(runs, own, other)
        if reference is None and max_drop is not None:
            raise _no_baseline(own.bundle)
        distinct = {run.key: run for run in filter(None, [reference, *runs])}
        scored = {
            key: _score(run, runner.place(run.backend), examples, expected, task)
            for key, run in distinct.items()
        }

    against = scored[reference.key] if reference else None
    rows = tuple(_row(scored[run.key], against, task) for run in runs)
    for run, row in zip(runs, rows, strict=True):
        if reference and not is_flattered and _is_made_from(run.bundle, reference.bundle):
            name = "/".join(Path(data).resolve().parts[-2:])
            record_accuracy(run.bundle, Accuracy.of(name, row.metric, row))
    drops = [row.drop.value for row in rows if row.drop]
    return EvalResult(
        machine=runner.machine,
        runner=runner.name,
        image=rows[0].image,
        data=str(data),
        max_drop=max_drop,
        passed=None if max_drop is None else max(drops) <= max_drop,
        baseline=_row(against, against, task) if against else None,
        rows=rows,
        expected=tuple(expected),
    )


def _baseline(runs: list[_Run], own: _Run, other: Origin | None) -> _Run | None:
    chosen = own if own.bundle.info.variant == "float" else None
    if other:
        bundle = other.bundle()
        _check_comparable(bundle, own.bundle)
        fits = (
            own.backend.format == bundle.info.format and bundle.info.variant in own.backend.variants
        )
        chosen = _Run(bundle, own.backend if fits else other.backend(None, []))
    # A model is no baseline for itself.
    return chosen if chosen and any(run.key != chosen.key for run in runs) else None


def _is_made_from(bundle: Bundle, baseline: Bundle) -> bool:
    ours, theirs = bundle.info, baseline.info
    is_fed_alike = (ours.image, ours.text) == (theirs.image, theirs.text)
    return is_fed_alike and ours.parent == theirs.files[theirs.model_file]


def _no_baseline(bundle: Bundle) -> InputError:
    info = bundle.info
    return InputError(
        f"--max-drop has no baseline to compare {info.name} ({info.variant}) with.",
        "Add --variant int8, or name another model with --baseline."
        if info.variant == "float"
        else "Name the float model with --baseline.",
    )


def _check_comparable(baseline: Bundle, bundle: Bundle) -> None:
    if task_of(baseline).scale() != task_of(bundle).scale():
        raise InputError(
            f"The baseline {baseline.info.name} and {bundle.info.name} do not have the same task "
            "and classes.",
            "Give --baseline the model that this one was made from.",
        )
    theirs, ours = ([name.casefold() for name in b.labels() or ()] for b in (baseline, bundle))
    if theirs != ours and sorted(theirs) == sorted(ours):
        raise InputError(
            f"The baseline {baseline.info.name} has the same classes in another order.",
            "Give --baseline the model that this one was made from.",
        )


def _score(
    run: _Run, place: Place, examples: Examples, expected: list[Answer], task: Task
) -> _Scored:
    bundle, tuned = run.bundle, tuned_settings(run.bundle.info, place.machine)
    threads = tuned.threads_alone(place.machine) if tuned else default_threads(place.machine)
    photos = [Path(photo).resolve() for photo in examples.inputs] if bundle.info.image else []
    with place.start(threads, [bundle.path, *_folders_of(photos)]) as worker:
        if photos:
            examples = replace(examples, inputs=tuple(str(worker.inside(p)) for p in photos))
        job = (bundle.at(worker.inside(bundle.path)), run.backend.name, threads, examples)
        answers = worker.send(answers_of, *job).result()
    return _Scored(run, place, answers, task.marks(answers, expected))


def _folders_of(files: list[Path]) -> list[Path]:
    """A few folders that hold them all. A thousand class folders would be too many mounts."""
    folders = {file.parent for file in files}
    while len(folders) > _MAX_FOLDERS:
        depth = max(len(folder.parts) for folder in folders)
        folders = {folder.parent if len(folder.parts) == depth else folder for folder in folders}
    return sorted(folders)


def _row(scored: _Scored, baseline: _Scored | None, task: Task) -> EvalRow:
    metric, metrics = task.metrics[0], {name: estimate(own) for name, own in scored.marks.items()}
    lost = agreement = None
    if baseline is scored:
        lost, agreement = Estimate(0.0, 0.0, 0.0), 100.0
    elif baseline:
        lost = drop(scored.marks[metric], baseline.marks[metric])
        agreement = points(task.agreement(scored.answers, baseline.answers))
    bundle = scored.run.bundle
    return EvalRow(
        model=bundle.info.name,
        backend=scored.run.backend.name,
        variant=bundle.info.variant,
        metric=metric,
        **vars(metrics[metric]),
        samples=len(scored.answers),
        drop=lost,
        agreement=agreement,
        metrics=metrics,
        build=dict(scored.place.versions),
        image=scored.place.image_id,
        bundle_checksum=bundle.checksum,
        predicted=tuple(map(task.brief, scored.answers)),
    )
