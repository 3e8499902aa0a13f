"""Choosing the backends that `tune` compares, and the forms of the model that they need."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from toolkit import progress
from toolkit.backends import BACKENDS, Backend, default_backend
from toolkit.builds import environments
from toolkit.bundle import Bundle
from toolkit.errors import InputError, Unsupported
from toolkit.hardware import Machine
from toolkit.models.origin import Origin
from toolkit.models.prepare import prepare, prepare_for
from toolkit.models.recipes import Recipe
from toolkit.models.steps.bf16 import Bf16, has_bf16
from toolkit.tuning.memory import memory_for, room_beside
from toolkit.tuning.trials import Trial

# With a budget of fewer seconds, a runtime that is not installed yet is not worth the wait.
BUDGET_TO_INSTALL = 300
# The method of a variant that came with the model.
AS_GIVEN = "as given"


def backends_to_try(
    named: list[Backend], origin: Origin, cpus: Sequence[Machine], budget: float
) -> list[Backend]:
    """Return the backends that can run the model on `cpus`, with the baseline's first.

    The baseline is its own library for an estimator, and an ONNX runtime for any other model.
    """
    is_estimator = not origin.has_variants
    first_format = origin.native if is_estimator else "onnx"
    chosen: list[Backend] = []
    refusals = []
    for backend in sorted(named or _defaults(origin), key=lambda b: b.format != first_format):
        is_optional = not named and chosen
        if is_optional and budget < BUDGET_TO_INSTALL and not environments.find(backend.build):
            continue
        try:
            if reason := next(filter(None, (backend.build.unsuited(cpu) for cpu in cpus)), None):
                raise Unsupported(reason)
            if is_optional and (reason := backend.missing_tool()):
                raise Unsupported(reason)
            if is_optional and not is_estimator:
                _check_memory(origin.bundle(chosen[0].format), chosen[0], backend)
            # An export to another format waits until the search, where the deadline can stop it.
            if not chosen or backend.format == chosen[0].format or is_estimator:
                prepare_for(origin, Recipe(), backend)
            elif refusal := origin.refusal(backend, None):
                raise refusal
            chosen.append(backend)
        except Unsupported as error:
            refusals.append(f"{origin.name} cannot be tuned on {backend.name}. {error.message}")
    if refusals and (named or not chosen):
        raise InputError(refusals[0], "Choose another --backend or --target.")
    for message in refusals if origin.variant == "float" else ():
        progress.note(message)
    return chosen


def _check_memory(base: Bundle, first: Backend, other: Backend) -> None:
    if memory_for(base, base, other) > room_beside(base, first):
        raise Unsupported("That would take over 8 GB. Name it in --backend to try it anyway.")


def _defaults(origin: Origin) -> list[Backend]:
    if not origin.has_variants:
        return origin.table_backends()
    native = default_backend(origin.native or "onnx", [origin.variant])
    # A model that was compressed in another framework is not converted.
    if origin.variant != "float" and native.format != "onnx":
        return [native]
    return list(dict.fromkeys([*(b for b in BACKENDS.values() if b.is_usual), native]))


def ready_made_trials(
    origin: Origin, backends: Sequence[Backend], cpus: Sequence[Machine]
) -> Iterator[tuple[Trial, Callable[[], Bundle]]]:
    """Yield the trials that need no search: other formats, and variants that came with it."""
    for model_format in dict.fromkeys(backend.format for backend in backends):
        other_format = None if model_format == backends[0].format else model_format
        runtimes = [backend for backend in backends if backend.format == model_format]
        if other_format:
            yield Trial(origin.variant, format=other_format), partial(origin.bundle, model_format)
        for variant, model in origin.supplied.items():
            can_run = any(not origin.refusal(backend, variant) for backend in runtimes)
            if model.format == model_format and can_run:
                trial = Trial(variant, AS_GIVEN, format=other_format)
                yield trial, partial(model.bundle, model_format)
        if model_format == "torch" and origin.variant == "float" and all(map(has_bf16, cpus)):
            make = partial(prepare, origin, Recipe((Bf16(),), cpus[0]), model_format)
            yield Trial("bf16", format=other_format), make
