"""Which backends a run races, and the forms of the model that they need."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from toolkit import progress
from toolkit.backends import BACKENDS, Backend, default_backend, table_backends
from toolkit.builds import environments
from toolkit.bundle import Bundle
from toolkit.errors import InputError, Unsupported
from toolkit.hardware import Machine
from toolkit.models import building
from toolkit.models.origin import Origin
from toolkit.models.variants import VariantOptions
from toolkit.tuning.trials import Trial

# With less, a runtime that is not installed yet is not worth the wait.
_BUDGET_TO_INSTALL = 300


def backends_to_race(
    named: list[Backend], origin: Origin, cpus: Sequence[Machine], budget: float
) -> list[Backend]:
    """The others are judged against the first: scikit-learn for an estimator, or else ONNX."""
    is_table = not origin.has_variants
    own = default_backend(origin.native or "onnx", [origin.variant])
    if is_table:
        usual = [b for b in table_backends() if origin.native != "onnx" or b.format == "onnx"]
    else:
        is_left_alone = origin.variant != "float" and own.format != "onnx"
        usual = [] if is_left_alone else [b for b in BACKENDS.values() if b.is_usual]
        usual += [own] * (own not in usual)
    first = "sklearn" if is_table else "onnx"
    chosen: list[Backend] = []
    objections = []
    for backend in sorted(named or usual, key=lambda b: b.format != first):
        is_worth = (
            named or not chosen or budget >= _BUDGET_TO_INSTALL or environments.find(backend.build)
        )
        if not is_worth:
            continue
        try:
            if reason := next(filter(None, (backend.build.unsuited(cpu) for cpu in cpus)), None):
                raise Unsupported(reason)
            # Only a model that the run starts from is worth making before its clock is set.
            if not chosen or backend.format == chosen[0].format or is_table:
                origin.on(backend, None, VariantOptions())
            elif refusal := origin.refusal(backend, None):
                raise refusal
            chosen.append(backend)
        except Unsupported as error:
            objections.append(f"{origin.name} cannot be tuned on {backend.name}. {error.message}")
    if objections and (named or not chosen):
        raise InputError(objections[0], "Choose another --backend or --target.")
    for objection in objections if origin.variant == "float" else ():
        progress.note(objection)
    return chosen


def given_forms(
    origin: Origin, backends: Sequence[Backend], cpus: Sequence[Machine]
) -> Iterator[tuple[Trial, Callable[[], Bundle]]]:
    """Those that take no search: the model in other formats, and variants that came with it."""
    first = backends[0].format
    for own in dict.fromkeys(backend.format for backend in backends):
        form, able = None if own == first else own, [b for b in backends if b.format == own]
        if form:
            yield Trial(origin.variant, form=form), partial(origin.bundle, own)
        for variant, other in origin.supplied.items():
            if other.format == own and any(not origin.refusal(b, variant) for b in able):
                yield Trial(variant, "as given", form=form), partial(other.bundle, own)
        if own == "torch" and origin.variant == "float" and all(map(building.has_bf16, cpus)):
            yield (
                Trial("bf16", form=form),
                partial(origin.in_variant, own, "bf16", VariantOptions(cpus[1])),
            )
