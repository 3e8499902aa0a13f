"""Scoring a model's variants on some backends, against labels and against a baseline."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from toolkit import progress
from toolkit.agreement.limits import check_max_drop
from toolkit.agreement.recording import Recorded
from toolkit.backends import Backend
from toolkit.benchmark.choices import variants_named
from toolkit.bundle import Accuracy, Bundle
from toolkit.data import DatasetSpec, Examples
from toolkit.data.spool import Spool
from toolkit.deploy.executors import Executor, Launcher
from toolkit.errors import InputError, Unsupported
from toolkit.evaluation.dataset import Dataset
from toolkit.evaluation.differences import largest_differences
from toolkit.evaluation.disagreements import with_disagreements
from toolkit.evaluation.runs import Run, audit_stages, choose_baseline, record_runs
from toolkit.evaluation.scoring import (
    Loss,
    all_within,
    drop,
    estimate,
    labels_in_chunks,
    loss,
    shortfall,
)
from toolkit.models.origin import Origin
from toolkit.models.prepare import check_conversion, prepare_for
from toolkit.models.recipes import Recipes
from toolkit.models.store import record_accuracy
from toolkit.results.cascades import stage_shares
from toolkit.results.records import EvalResult, EvalRow, MixedScores, Skipped
from toolkit.results.statistics import NO_DROP
from toolkit.tasks import Answer, Task, task_of, task_type_of


@dataclass(frozen=True, kw_only=True)
class EvalRequest:
    """The data to score on, what to score, and the gate. An empty list stands for the default."""

    data: DatasetSpec
    variants: Sequence[str]
    max_drop: float | None
    # Whether the Result's answers for each example stay in temporary files.
    answers_on_disk: bool = False

    def __post_init__(self) -> None:
        check_max_drop(self.max_drop)


def evaluate_variants(
    origin: Origin,
    named_baseline: Origin | None,
    request: EvalRequest,
    recipes: Recipes,
    executor: Executor,
) -> EvalResult:
    """Score each variant on each backend, and store in each variant what it lost against float."""
    data, max_drop, calibration = request.data, request.max_drop, recipes[None].calibration
    is_calibration_data = bool(calibration and calibration.path.resolve() == data.path.resolve())
    if is_calibration_data:
        progress.warn("--calibration and --data are the same, which flatters the result.")
    variants, asked = variants_named(request.variants), executor.backends
    check_conversion(origin, recipes[None], [backend.name for backend in asked])
    pairs, skipped = _supported_pairs(origin, asked or [origin.backend(None, variants)], variants)
    task, examples, expected = _read_data(origin, pairs[0][0], data)

    runs, lacking = _prepared_runs(origin, recipes, pairs)
    baseline = choose_baseline(runs, origin, named_baseline, in_image=bool(executor.image))
    if baseline is None and expected is None and max_drop is None and runs[0].bundle.info.cascade:
        # With no labels, a cascade is still worth comparing with its own last stage.
        baseline = Run(runs[0].bundle.last_stage(), runs[0].backend)
    if baseline is None and (max_drop is not None or expected is None):
        if max_drop is None and task.takes_labels and task.metrics != ("agreement",):
            raise _no_labels(task, next(iter(examples)))
        raise _no_baseline(runs[0].bundle, "--max-drop" if expected else "Data without labels")
    recordings = record_runs(runs, baseline, executor, examples)
    reference = recordings[baseline.key] if baseline else None
    losses = {k: loss(task, own, reference, expected) for k, own in recordings.items() if reference}

    collect: Callable[[Iterable[Answer]], Sequence[Answer]]
    collect = Spool if request.answers_on_disk else tuple
    predicted = {k: collect(map(task.as_expected, own.answers)) for k, own in recordings.items()}

    def row_for(run: Run) -> EvalRow:
        answers, launcher = recordings[run.key].answers, executor.launcher(run.backend)
        row = _scored_row(run, launcher, task, answers, expected, losses.get(run.key))
        row = replace(row, predicted=predicted[run.key])
        if run.bundle.info.cascade and run in runs:
            row = audit_stages(row, run, recordings, executor, examples)
        if reference:
            further = task.divergences(answers, reference.answers)
            row = replace(
                row, metrics={**row.metrics, **{k: estimate(v) for k, v in further.items()}}
            )
        if baseline and run.key == baseline.key:
            return replace(row, drop=NO_DROP)
        if reference and (
            mixed := task.on_baseline_index(answers, reference.answers, iter(examples))
        ):
            row = replace(row, on_baseline_index=_mixed_scores(task, mixed, reference, expected))
        if reference:
            row = replace(
                row, differences=largest_differences(task, answers, reference.answers, examples)
            )
            source = None if named_baseline else origin
            return with_disagreements(row, answers, reference.answers, task, examples, source)
        return row

    rows = tuple(map(row_for, runs))
    for run, row in zip(runs, rows, strict=True):
        is_proof = not is_calibration_data and all(output.is_certain for output in row.outputs)
        if baseline and is_proof and _is_made_from(run.bundle, baseline.bundle):
            record_accuracy(run.bundle, Accuracy.of(data.short_name, row.metric, row))
    return EvalResult(
        machine=executor.machine,
        runner=executor.name,
        image=rows[0].image,
        data=str(data.source),
        max_drop=max_drop,
        passed=None if max_drop is None else all_within([losses[r.key] for r in runs], max_drop),
        baseline=row_for(baseline) if baseline else None,
        rows=rows,
        unsupported=(*skipped, *lacking),
        expected=collect(expected or ()),
    )


def _supported_pairs(
    origin: Origin, backends: Sequence[Backend], variants: Sequence[str]
) -> tuple[list[tuple[Backend, str | None]], tuple[Skipped, ...]]:
    """Pair each backend with each variant that it runs, and list the rest. One pair must run."""
    names: list[str | None] = [*variants] or [None]
    refusals = {(own, name): origin.refusal(own, name) for own in backends for name in names}
    if all(refusals.values()):
        raise next(filter(None, refusals.values()))
    skipped = (
        Skipped(backend.name, name or origin.variant, str(refusal))
        for (backend, name), refusal in refusals.items()
        if refusal
    )
    return [pair for pair, refusal in refusals.items() if not refusal], tuple(skipped)


def _prepared_runs(
    origin: Origin, recipes: Recipes, pairs: Sequence[tuple[Backend, str | None]]
) -> tuple[list[Run], list[Skipped]]:
    """Make each pair's Bundle. Only its converter knows whether an engine has an architecture."""
    runs, skipped = [], []
    for backend, name in pairs:
        try:
            runs.append(Run(prepare_for(origin, recipes[name], backend), backend))
        except Unsupported as error:
            skipped.append(Skipped(backend.name, name or origin.variant, str(error)))
            if not backend.generates or len(skipped) == len(pairs):
                raise
    return runs, skipped


def _read_data(
    origin: Origin, backend: Backend, data: DatasetSpec
) -> tuple[Task, Dataset, Sequence[Answer] | None]:
    """Return the model's task, the examples, and their right answers if they have labels."""
    # The data is read first, so that a fault in it is reported before a long export.
    examples = Dataset(origin.task_type().read_chunks(data.path, data.columns, data.task_options))
    # Any engine's Bundle reads the data alike, and the default one has the most architectures.
    task = task_of(origin.bundle(None if backend.generates else origin.native or backend.format))
    examples = Dataset(task.chunks_for_scoring(examples, data.label_map))
    examples = examples.sample(data.limit)
    task = task.for_data(next(iter(examples)))
    has_labels = examples.has_labels or data.names_labels
    return task, examples, labels_in_chunks(task, examples, data.label_map) if has_labels else None


def _scored_row(
    run: Run,
    launcher: Launcher,
    task: Task,
    answers: Sequence[Answer],
    expected: Sequence[Answer] | None,
    lost: Loss | None,
) -> EvalRow:
    """Score a run's answers. With nothing `expected`, the baseline's answers count as right."""
    if expected is None:
        assert lost and lost.agreement_scores
        metric, sample_scores = "agreement", {"agreement": lost.agreement_scores}
    else:
        metric, sample_scores = task.metrics[0], task.score(answers, expected)
    metrics = {name: estimate(own) for name, own in sample_scores.items()}
    return EvalRow(
        model=run.bundle.info.name,
        backend=run.backend.name,
        variant=run.bundle.info.variant,
        metric=metric,
        **vars(metrics[metric]),
        samples=len(answers),
        drop=lost.drop if lost else None,
        agreement=lost.agreement if lost else None,
        outputs=tuple(output.summary() for output in lost.outputs) if lost else (),
        metrics=metrics,
        build=dict(launcher.versions),
        image=launcher.image_id,
        bundle_checksum=run.bundle.checksum,
        stages=stage_shares(run.bundle.info, ()),
    )


def _mixed_scores(
    task: Task, answers: Sequence[Answer], baseline: Recorded, expected: Sequence[Answer] | None
) -> MixedScores:
    agreement = task.agreement(answers, baseline.answers)
    if expected is None:
        return MixedScores(
            {"agreement": estimate(agreement)}, shortfall(agreement), agreement.points
        )
    ours, theirs = (task.score(own, expected) for own in (answers, baseline.answers))
    metrics, gated = {name: estimate(own) for name, own in ours.items()}, task.metrics[0]
    return MixedScores(metrics, drop(ours[gated], theirs[gated]), agreement.points)


def _is_made_from(bundle: Bundle, baseline: Bundle) -> bool:
    ours, theirs = bundle.info, baseline.info
    is_fed_alike = ours.processor_settings == theirs.processor_settings
    # An engine's variants are all made from one checkpoint, and so is its float model.
    source = theirs.parent if theirs.generation and theirs.is_exact else theirs.model_digest
    return is_fed_alike and ours.parent == source and bundle.checksum != baseline.checksum


def _no_labels(task: Task, examples: Examples) -> InputError:
    """Say in the task's own words what is missing, and add the way to do without labels."""
    try:
        task.expected(examples, None)
    except InputError as error:
        return InputError(
            error.message,
            f"{error.hint} With no labels, add --variant int8 or a --baseline to compare.",
        )
    return _no_baseline(task.bundle, "Data without labels")


def _no_baseline(bundle: Bundle, needed_by: str) -> InputError:
    info = bundle.info
    return InputError(
        f"{needed_by} has no baseline to compare {info.name} ({info.variant}) with.",
        "Add --variant int8, or name another model with --baseline."
        if info.variant == "float" and task_type_of(info).has_variants
        else "Name the float model with --baseline.",
    )
