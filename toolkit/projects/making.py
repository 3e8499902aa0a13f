"""Making a project's Bundles: a fixed variant for the first time, or any one from its lock."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from toolkit import progress
from toolkit.backends import BACKENDS, backend_named
from toolkit.builds import environments
from toolkit.bundle import REFERENCE_FILE, Accuracy, Bundle
from toolkit.data import Examples, holds_arrays
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.durations import seconds_in
from toolkit.errors import GateError, InputError
from toolkit.evaluation.runs import Run, choose_baseline
from toolkit.evaluation.variants import EvalRequest, evaluate_variants
from toolkit.hardware import Machine, detect
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.origin import Origin
from toolkit.models.prepare import prepare_with_backend
from toolkit.models.recipes import recipes_from
from toolkit.models.resolve import origin_of, resolve
from toolkit.models.store import stored_as_it_is
from toolkit.projects.applied import Applied, GateState, current_packages, main_packages
from toolkit.projects.inputs import ModelInputs
from toolkit.projects.lock_file import LockedBundle, LockedCpu, LockedModel
from toolkit.projects.project_file import VARIANT_KEYS
from toolkit.results.records import TuneResult
from toolkit.results.saved import tuning_result
from toolkit.tuning.engines.prompt_lookup import LOOKUP_OPTION
from toolkit.tuning.remaking import Choice, is_trained, remake

# A Bundle that is made again may lose this share of `max_drop` beyond the locked drop's interval.
_SLACK = 0.25


def depends_on_cpu(inputs: ModelInputs, origin: Origin, *, is_searched: bool) -> bool:
    """Return whether another target could get another Bundle."""
    can_change = origin.has_variants and not isinstance(origin, EngineOrigin)
    variant = inputs.settings.variant or ""
    return can_change and (is_searched or "int8" in variant or "bf16" in variant)


def examples_read(inputs: ModelInputs, origin: Origin) -> Iterator[Examples]:
    """Yield the data and the calibration data, if they can refer to other files."""
    task = origin.task_type()
    if task.processor_type.tokenizes or not origin.has_variants:
        return
    options = {**task.tune_options, **inputs.data.task_options}
    for key in ("data", "calibration"):
        if (path := inputs.paths.get(key)) and not holds_arrays(path):
            with progress.reporting_to(progress.WarningKeeper()):
                read = task.read_for_tuning if key == "data" else task.read
                examples = read(path, inputs.data.columns, options)
            yield examples


def from_search(
    origin: Origin, bundle: Bundle, result: TuneResult, cpu: LockedCpu | None
) -> tuple[LockedBundle, Applied]:
    """Return the lock's entry and the store's record for what `tune` chose."""
    confirmed, backend = result.chosen.confirmed, str(result.chosen.backend)
    accuracy = Accuracy.of(result.split.data, result.metric, confirmed) if confirmed else None
    locked = _described(origin, bundle, "tune", cpu, backend, accuracy)
    applied = Applied(
        folder=bundle.path.name,
        checksum=bundle.checksum,
        gate="passed" if accuracy else "unchanged",
        accuracy=accuracy,
        packages=current_packages(),
    )
    return locked, applied


def make_fixed(
    inputs: ModelInputs, origin: Origin, cpu: LockedCpu | None
) -> tuple[LockedBundle, Applied]:
    """Make the variant that the project names, or take the model as it comes, and gate it."""
    bundle, backend = _fixed_variant(
        inputs, origin, cpu, next(iter(inputs.settings.backends), None)
    )
    accuracy = _gated(inputs, origin, bundle, backend) if inputs.settings.data else None
    locked = _described(origin, bundle, "get", cpu, backend, accuracy)
    state: GateState = "passed" if accuracy else _state_unscored(origin, bundle)
    return locked, _kept(bundle, locked, state, accuracy)


def make_again(inputs: ModelInputs, model: LockedModel, locked: LockedBundle) -> Applied:
    """Make a locked Bundle with no search, and check it. One that fails its check is not kept."""
    origin, accuracy = resolve(inputs.spec(model.revision)), None
    why_not_here = locked.why_not_on(detect())
    if locked.made_by == "tune":
        choice = _choice(inputs, locked)
        remade = remake(origin, choice)
        bundle = remade.bundle
        if not why_not_here:
            with open_executor(RuntimeSpec()) as executor:
                trial = remade.confirmed(executor)
            if trial.refusal:
                raise GateError(
                    f"Its Bundle fails the gate that it was locked with. {trial.refusal}"
                )
            accuracy = Accuracy.of(choice.result.split.data, choice.result.metric, trial.confirmed)
    else:
        bundle, _ = _fixed_variant(inputs, origin, locked.cpu, locked.backend)
        if inputs.settings.data and not why_not_here:
            accuracy = _gated(inputs, origin, bundle, locked.backend)

    identical, notes = _model_checksum(bundle) == locked.model_checksum, []
    state: GateState = "passed" if accuracy else _state_unscored(origin, bundle)
    if accuracy and locked.accuracy:
        _compare(accuracy, locked.accuracy, inputs.settings.allowed_drop)
    if why_not_here and locked.accuracy:
        state = "unmeasured"
        notes.append(f"It was not measured on this CPU. {why_not_here}")
    if not identical:
        notes.append(_account_of_difference(origin, locked, state, why_not_here))
    elif bundle.checksum != locked.checksum:
        notes.append(
            "Its model is the locked one, bit for bit. The Bundle's checksum differs, by its "
            "reference outputs or its description."
        )
    # An identical Bundle gets the lock's figures, so that its image is the same on every machine.
    applied = _kept(bundle, locked, state, locked.accuracy if identical else accuracy)
    changes = {"accuracy": accuracy or locked.accuracy, "identical": identical, "notes": (*notes,)}
    return applied.model_copy(update=changes)


def _state_unscored(origin: Origin, bundle: Bundle) -> GateState:
    is_as_it_came = bundle.info.variant == "float" or (
        origin.native and bundle.checksum == origin.bundle(bundle.info.format).checksum
    )
    return "unchanged" if is_as_it_came else "unmeasured"


def _choice(inputs: ModelInputs, locked: LockedBundle) -> Choice:
    result = locked.tuning and tuning_result(locked.tuning, "the lock's evidence")
    if not (result and result.preparation):
        raise InputError("The lock does not say how it was tuned.")
    return Choice(
        result=result,
        format=locked.format,
        recipe=locked.recipe,
        stages=locked.stages,
        has_lookup=locked.prompt_lookup,
        cpu=_machine(locked.cpu),
        data=inputs.data,
        calibration=inputs.calibration,
    )


def _machine(cpu: LockedCpu | None) -> Machine:
    return cpu.as_machine() if cpu else detect()


def _fixed_variant(
    inputs: ModelInputs, origin: Origin, cpu: LockedCpu | None, backend: str | None
) -> tuple[Bundle, str]:
    settings = inputs.settings
    options = {key: getattr(settings, key) for key in VARIANT_KEYS} | {
        "recover": settings.recover and seconds_in(settings.recover),
        "calibration": inputs.paths.get("calibration"),
        "columns": inputs.data.columns,
    }
    # With data, the project's own limit takes the place of int8's self-check.
    recipes = recipes_from(
        options, [settings.variant], _machine(cpu), should_verify=not settings.data
    )
    bundle, chosen = prepare_with_backend(origin, recipes[settings.variant], backend)
    return bundle, chosen.name


def _gated(inputs: ModelInputs, origin: Origin, bundle: Bundle, backend: str) -> Accuracy | None:
    """Score a Bundle against its source on all of the data. Raise if it loses too much.

    It returns None if the Bundle is that source.
    """
    if not choose_baseline([Run(bundle, backend_named(backend))], origin, origin, in_image=False):
        return None
    settings, limit = inputs.settings, inputs.settings.allowed_drop
    request = EvalRequest(data=inputs.data, variants=(), max_drop=limit, answers_on_disk=True)
    recipes = recipes_from({}, (), detect())
    recipes = {**recipes, None: replace(recipes[None], calibration=inputs.calibration)}
    with open_executor(RuntimeSpec.taken_from({}, [backend])) as executor:
        result = evaluate_variants(origin_of(bundle), origin, request, recipes, executor)
    (row,) = result.rows
    accuracy = Accuracy.of(inputs.data.short_name, row.metric, row)
    if not result.passed or (settings.strict and accuracy.drop_high > limit):
        raise GateError(
            f"{row.variant} misses max_drop = {limit:g}: {accuracy}.",
            "Leave out variant, so that `apply` searches for one that passes, or raise max_drop.",
        )
    return accuracy


def _compare(found: Accuracy, locked: Accuracy, max_drop: float) -> None:
    """Raise if a Bundle is clearly worse than the lock says, even where it is within its gate."""
    # The drop would not show a fault that the source has too. One answer may flip on another CPU.
    allowed = max(max_drop, 1) + 100 / found.samples + locked.drop_high - locked.drop_low
    loses_more = found.drop_low > locked.drop_high + _SLACK * max_drop + 1e-6
    if loses_more or not abs(found.value - locked.value) <= allowed:
        raise GateError(
            f"Its Bundle does not match the locked evidence. It has {found}; the lock has {locked}."
        )


def _account_of_difference(
    origin: Origin, locked: LockedBundle, state: GateState, why_not_here: str | None
) -> str:
    """Say why a Bundle is not the locked one and how it was checked. Raise if it could not be."""
    now = _packages(origin, locked.backend, is_trained(locked.recipe))
    changed = [f"{k} {now[k]} for {v}" for k, v in locked.packages.items() if now.get(k, v) != v]
    cause = "rounding differs between CPUs and numbers of threads"
    if changed:
        cause = f"it was made with {', '.join(changed)}"
    if is_trained(locked.recipe):
        cause = "its training depends on the machine and its speed"
    account = f"Its Bundle is not bit-identical to the locked one, most likely as {cause}."
    if state == "unmeasured":
        raise InputError(
            f"{account} It cannot be checked. {why_not_here or 'The model has no data.'}",
            "Run this on a CPU like its target." if why_not_here else "Give the model data.",
        )
    if state == "unchanged":
        return f"{account} It is the locked source, with no step that loses accuracy."
    locked_drop = f", where the lock has {locked.accuracy.drop:z.2f}" if locked.accuracy else ""
    return f"{account} Its drop was measured again on the same rows, and passed{locked_drop}."


def _kept(
    bundle: Bundle, locked: LockedBundle, state: GateState, accuracy: Accuracy | None
) -> Applied:
    """Store the Bundle with its settings and its evidence, as `tune` does."""
    is_measured = accuracy and bundle.info.variant != "float"
    evidence = {"accuracy": accuracy} if is_measured else {}
    tuning = {"tuning": locked.tuning} if locked.made_by == "tune" else {}
    info = bundle.info.model_validate(bundle.info.model_copy(update=evidence | tuning).model_dump())
    kept = stored_as_it_is("tuned" if tuning else info.variant, Bundle(bundle.path, info))
    return Applied(
        folder=kept.path.name,
        checksum=kept.checksum,
        gate=state,
        accuracy=accuracy,
        packages=current_packages(),
    )


def _described(
    origin: Origin,
    bundle: Bundle,
    made_by: Literal["tune", "get"],
    cpu: LockedCpu | None,
    backend: str,
    accuracy: Accuracy | None,
) -> LockedBundle:
    info = bundle.info
    described = {
        "made_by": made_by,
        "cpu": cpu,
        "needs": info.target.any_features if info.target else (),
        **info.model_dump(include={"variant", "format", "recipe"}),
        "backend": backend,
        "stages": [own.model_dump() for own in info.cascade.stages] if info.cascade else (),
        "prompt_lookup": bool(info.generation and info.generation.defaults.get(LOOKUP_OPTION)),
        "checksum": bundle.checksum,
        "model_checksum": _model_checksum(bundle),
        "packages": _packages(origin, backend, is_trained(info.recipe)),
        "accuracy": accuracy and accuracy.model_dump(),
        "tuning": info.tuning.model_dump() if info.tuning and made_by == "tune" else None,
    }
    return LockedBundle.model_validate(described)


def _model_checksum(bundle: Bundle) -> str:
    """Identify what a Bundle computes, without the figures that were measured as it was made."""
    info = bundle.info
    files = {k: v for k, v in info.files.items() if k.rpartition("/")[2] != REFERENCE_FILE}
    measured: dict[str, object] = {
        "quantization": None,
        "pruning": None,
        "parent": None,
        "components": {},
    }
    return Bundle(bundle.path, info.model_copy(update={**measured, "files": files})).checksum


def _packages(origin: Origin, backend: str, is_trained: bool) -> dict[str, str]:
    """Return the versions in the builds that export, convert, train and run the model."""
    used = [BACKENDS["torch"]] if is_trained or origin.native is None else []
    used += [BACKENDS[origin.native]] if origin.native and origin.native in BACKENDS else []
    found = dict[str, str]()
    for environment in (environments.find(own.build) for own in (*used, backend_named(backend))):
        found |= environment.versions if environment else {}
    return dict(sorted((found | main_packages()).items()))
