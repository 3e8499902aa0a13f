"""`toolkit eval`: accuracy on labelled data, and every output's agreement with a baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.agreement.comparison import kinds_for, with_kinds_given_for
from toolkit.agreement.recording import Kinds, Recording, record
from toolkit.backends import Backend, default_backend
from toolkit.benchmark.choices import Names, backends_asked, variants_named
from toolkit.bundle import Accuracy, Bundle
from toolkit.commands.build import origin_in_image
from toolkit.commands.fleet import Fleet, eval_fleet, flags_for, note_own_model, task_flags
from toolkit.data import Examples
from toolkit.deploy.executors import Executor, ExecutorOptions, Launcher, open_executor
from toolkit.errors import InputError
from toolkit.evaluation.scoring import Loss, estimate, labels_in, loss
from toolkit.files import using_home
from toolkit.hardware import default_threads, detect
from toolkit.models.origin import Origin
from toolkit.models.resolve import ModelName, ModelOptions, resolve
from toolkit.models.store import record_accuracy
from toolkit.models.tuned import tuned_settings
from toolkit.models.variants import VariantOptions
from toolkit.results.disagreements import with_disagreements
from toolkit.results.records import EvalResult, EvalRow, Skipped
from toolkit.results.statistics import Estimate
from toolkit.tasks import Task, task_of
from toolkit.tasks.base import Answer
from toolkit.tasks.tabular import Tabular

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
    place: Launcher
    recording: Recording

    @property
    def answers(self) -> list[Answer]:
        return self.recording.answers


@using_home()
def evaluate(
    model: ModelName | None,
    data: str | Path | None = None,
    *,
    variant: Names = None,
    backend: Names = None,
    limit: int | None = None,
    max_drop: float | None = None,
    baseline: ModelName | None = None,
    label_map: Mapping[str, str] | None = None,
    task_options: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
    **other_options: Any,
) -> EvalResult:
    """Score each variant on each backend. With `max_drop`, the result says whether all `passed`."""
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop cannot be {max_drop}.", "Give it in points, from 0 up.")
    if fleet := Fleet.taken_from(other_options):
        if max_drop is not None and baseline is None:
            raise InputError(
                "On a cluster, --max-drop needs a --baseline.",
                "Give a Bundle's path on the volume.",
            )
        passed: dict[str, Any] = {
            "data": fleet.on_volume(data),
            "limit": limit,
            "label_map": label_map,
        }
        passed |= {"backend": backend, "variant": variant}
        passed |= {"baseline": baseline and fleet.on_volume(baseline, from_root=True)}
        passed |= task_flags(other_options.pop("columns", None), task_options)
        note_own_model([model])
        return eval_fleet(fleet, flags_for(passed, other_options), max_drop, timeout)
    if not data:
        raise InputError("--data is missing or empty.", "Give it a folder or a file of examples.")
    where = ExecutorOptions.taken_from(other_options)
    variants = variants_named(variant)
    options = VariantOptions.taken_from(other_options, variants, detect())
    options = replace(options, allows_unsound=True)
    described, calibration = ModelOptions(**other_options), options.calibration
    origin = None if model is None else resolve(model, described)
    other = None if baseline is None else resolve(baseline, described.for_baseline(baseline))
    is_flattered = calibration and Path(calibration).resolve() == Path(data).resolve()
    if is_flattered:
        progress.warn("--calibration and --data are the same, which flatters the result.")

    with open_executor(where) as runner:
        origin = origin or origin_in_image(runner)
        origin.check_calibration(options, [own.name for own in backends_asked(backend, runner)])
        backends = backends_asked(backend, runner) or [origin.backend(None, variants)]
        pairs, skipped = _supported(origin, backends, variants)
        examples = origin.task_type().read_for(Path(data), options.columns, task_options)
        task = task_of(origin.bundle(origin.native or pairs[0][0].format))
        examples = task.posed(examples, label_map).sample(limit)
        has_labels = examples.labels or label_map or options.columns.label
        expected = labels_in(task, examples, label_map) if has_labels else None
        runs = [_Run(origin.on(own, name, options), own) for own, name in pairs]
        reference = _baseline(runs, origin, other, bool(runner.image))
        if reference is None and (max_drop is not None or expected is None):
            if max_drop is None and task.takes_labels and task.metrics != ("agreement",):
                raise _no_labels(task, examples)
            raise _no_baseline(runs[0].bundle, "--max-drop" if expected else "Data without labels")
        scored = _score_all(runs, reference, runner, examples)

    against = scored[reference.key] if reference else None
    losses = {
        key: loss(task, own.recording, against.recording, expected)
        for key, own in scored.items()
        if against
    }
    rows = tuple(_row(scored[r.key], losses.get(r.key), against, task, expected) for r in runs)
    if against and isinstance(task, Tabular):
        source = origin if other is None and origin.native == "sklearn" else None
        rows = tuple(
            with_disagreements(
                row, scored[run.key].answers, against.answers, task, examples, source
            )
            for run, row in zip(runs, rows, strict=True)
        )
    for run, row in zip(runs, rows, strict=True):
        is_proof = not is_flattered and all(own.is_certain for own in row.outputs)
        if reference and is_proof and _is_made_from(run.bundle, reference.bundle):
            name = "/".join(Path(data).resolve().parts[-2:])
            record_accuracy(run.bundle, Accuracy.of(name, row.metric, row))
    return EvalResult(
        machine=runner.machine,
        runner=runner.name,
        image=rows[0].image,
        data=str(data),
        max_drop=max_drop,
        passed=None if max_drop is None else _passes([losses[r.key] for r in runs], max_drop),
        baseline=_row(against, losses[against.run.key], against, task, expected)
        if against
        else None,
        rows=rows,
        unsupported=skipped,
        expected=tuple(expected or ()),
    )


def _passes(losses: list[Loss], max_drop: float) -> bool:
    verdicts = [own.is_within(max_drop) for own in losses]
    if False not in verdicts and None in verdicts:
        outputs = (output for own in losses for output in own.gated)
        raise InputError(
            f"It cannot be told whether the drop is within {max_drop:g}.",
            next(own for own in outputs if own.is_within(max_drop) is None).undecided(),
        )
    return all(verdicts)


def _supported(
    origin: Origin, backends: list[Backend], variants: list[str]
) -> tuple[list[tuple[Backend, str | None]], tuple[Skipped, ...]]:
    """Each backend with each variant that it runs, and the others. It is an error if none does."""
    names: list[str | None] = [*variants] or [None]
    refusals = {(own, name): origin.refusal(own, name) for own in backends for name in names}
    if all(refusals.values()):
        raise next(filter(None, refusals.values()))
    skipped = (
        Skipped(own.name, name or origin.variant, str(why))
        for (own, name), why in refusals.items()
        if why
    )
    return [pair for pair, why in refusals.items() if not why], tuple(skipped)


def _baseline(
    runs: list[_Run], origin: Origin, other: Origin | None, in_image: bool
) -> _Run | None:
    first, source = runs[0].backend, other or origin
    is_converted = all(run.bundle.info.variant == "float" for run in runs) and not in_image
    if source.native not in (None, "onnx") and not source.info and is_converted:
        # A conversion answers to the framework that it came from.
        own = (run.backend for run in runs if run.backend.format == source.native)
        backend = next(own, default_backend(str(source.native)))
    else:
        fits = other is None or (first.format == other.format and not other.refusal(first, None))
        backend = first if fits else source.backend(None, [])
    chosen = _Run(source.bundle(backend.format), backend)
    if other:
        _check_comparable(chosen.bundle, runs[0].bundle)
    elif chosen.bundle.info.variant != "float":
        return None
    # A model is no baseline for itself.
    return chosen if any(run.key != chosen.key for run in runs) else None


def _is_made_from(bundle: Bundle, baseline: Bundle) -> bool:
    ours, theirs = bundle.info, baseline.info
    is_fed_alike = (ours.image, ours.text) == (theirs.image, theirs.text)
    return is_fed_alike and ours.parent == theirs.files[theirs.model_file]


def _no_labels(task: Task, examples: Examples) -> InputError:
    """The task's own words for what is missing, and the way to do without."""
    try:
        task.expected(examples, None)
    except InputError as error:
        return InputError(
            error.message,
            f"{error.hint} With no labels, add --variant int8 or a --baseline to compare.",
        )
    return _no_baseline(task.bundle, "Data without labels")


def _no_baseline(bundle: Bundle, who: str) -> InputError:
    info = bundle.info
    return InputError(
        f"{who} has no baseline to compare {info.name} ({info.variant}) with.",
        "Add --variant int8, or name another model with --baseline."
        if info.variant == "float" and not info.table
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


def _score_all(
    runs: list[_Run], reference: _Run | None, runner: Executor, examples: Examples
) -> dict[tuple[str, str], _Scored]:
    """The baseline runs first, as its answers decide what kind each output is."""
    scored: dict[tuple[str, str], _Scored] = {}
    kinds: Kinds = ()
    if reference:
        told = _Run(with_kinds_given_for(reference.bundle, runs[0].bundle.info), reference.backend)
        first = _score(told, runner.launcher(reference.backend), examples, None)
        scored[reference.key] = replace(first, run=reference)
    for run in runs:
        if run.key not in scored:
            if reference:
                kinds = kinds_for(run.bundle.info, reference.bundle.info, first.recording.kinds)
            scored[run.key] = _score(run, runner.launcher(run.backend), examples, kinds)
    return scored


def _score(run: _Run, place: Launcher, examples: Examples, kinds: Kinds | None) -> _Scored:
    bundle, tuned = run.bundle, tuned_settings(run.bundle.info, place.machine)
    threads = tuned.threads_alone(place.machine) if tuned else default_threads(place.machine)
    task, files = task_of(bundle), []

    def noted(path: Path) -> Path:
        files.append(path.resolve())
        return files[-1]

    examples = task.moved(examples, noted)
    with place.start(threads, [bundle.path, *_folders_of(files)]) as worker:
        seen = bundle.at(worker.inside(bundle.path)), run.backend.name, threads
        found = worker.send(record, *seen, task.moved(examples, worker.inside), kinds).result()
    return _Scored(run, place, found)


def _folders_of(files: list[Path]) -> list[Path]:
    """A few folders that hold them all. A thousand class folders would be too many mounts."""
    folders = {file.parent for file in files}
    while len(folders) > _MAX_FOLDERS:
        depth = max(len(folder.parts) for folder in folders)
        folders = {folder.parent if len(folder.parts) == depth else folder for folder in folders}
    return sorted(folders)


def _row(
    scored: _Scored,
    lost: Loss | None,
    baseline: _Scored | None,
    task: Task,
    expected: list[Answer] | None,
) -> EvalRow:
    """With nothing `expected`, the baseline's answers count as right."""
    if expected is None:
        assert lost and lost.agreement_marks
        marks = {"agreement": lost.agreement_marks}
    else:
        marks = task.marks(scored.answers, expected)
    metric = task.metrics[0] if expected else "agreement"
    metrics = {name: estimate(own) for name, own in marks.items()}
    bundle = scored.run.bundle
    return EvalRow(
        model=bundle.info.name,
        backend=scored.run.backend.name,
        variant=bundle.info.variant,
        metric=metric,
        **vars(metrics[metric]),
        samples=len(scored.answers),
        drop=Estimate(0.0, 0.0, 0.0) if scored is baseline else lost.drop if lost else None,
        agreement=lost.agreement if lost else None,
        outputs=tuple(own.summary() for own in lost.outputs) if lost else (),
        metrics=metrics,
        build=dict(scored.place.versions),
        image=scored.place.image_id,
        bundle_checksum=bundle.checksum,
        predicted=tuple(map(task.brief, scored.answers)),
    )
