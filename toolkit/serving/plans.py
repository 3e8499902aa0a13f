"""Deciding how each model is served: its name, Bundle and backend, and its workers' layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Literal

from toolkit import progress
from toolkit.backends import Backend
from toolkit.builds.environments import Environment
from toolkit.bundle import Bundle
from toolkit.errors import InputError
from toolkit.execution.ready import ready_environment
from toolkit.hardware import Layout, Machine, default_threads, detect, plan_layout
from toolkit.hardware.layouts import divide
from toolkit.models.names import MODEL_NAME as MODEL_NAME
from toolkit.models.names import check_served_name, served_name
from toolkit.models.prepare import prepare_with_backend
from toolkit.models.recipes import Recipes
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.models.tuned import TunedSettings, tuned_settings
from toolkit.protocol.shapes import DeclaredShape
from toolkit.tasks import task_type_of
from toolkit.tasks.common.retrieval import SearchTask


@dataclass(frozen=True)
class Sizing:
    """The sizes and limits for each model. None is taken from a tuned Bundle, or the Machine."""

    threads: int | None = None
    instances: int | Literal["auto"] | None = None
    max_batch: int | None = None
    max_queue: int = 128
    timeout: float = 120.0
    # The share of a cascade's early answers that are checked against its last stage.
    audit: float = 0.0
    # Whether each of the models that were named at start-up gets cores of its own.
    divide_cores: bool = False

    def __post_init__(self) -> None:
        for name in ("threads", "instances", "max_batch", "max_queue"):
            value = getattr(self, name)
            is_unset = value is None or (name, value) == ("instances", "auto")
            if not is_unset and not (isinstance(value, int) and value >= 1):
                raise InputError(f"{name} cannot be {value!r}.", "Use a whole number from 1 up.")
        if not 0 < self.timeout < math.inf:
            raise InputError("The timeout must be above zero.", "It is in seconds.")
        if not (isinstance(self.audit, int | float) and 0 <= self.audit <= 1):
            raise InputError(f"--audit cannot be {self.audit!r}.", "Give a share from 0 to 1.")
        # Refuse a layout that does not fit this CPU before any model is built.
        plan_layout(detect(), self.threads, self.instances or "auto")


@dataclass(frozen=True)
class ModelList:
    """The models that were named at start-up, and the options for building them."""

    models: Sequence[ModelName]
    names: Sequence[str]
    variants: Sequence[str]
    backends: Sequence[str]
    # The options that describe each of the models.
    spec: ModelSpec
    recipes: Recipes


@dataclass(frozen=True)
class Plan:
    """Everything that is needed to start serving one version of a model."""

    name: str
    version: str
    bundle: Bundle
    backend: Backend
    environment: Environment
    layout: Layout
    sizing: Sizing
    # The names that clients use for inputs and outputs, where they differ from the model's.
    aliases: Mapping[str, str]
    # The shapes that a repository's configuration declares, by the names that clients use.
    input_shapes: Mapping[str, DeclaredShape] = field(default_factory=dict)
    output_shapes: Mapping[str, DeclaredShape] = field(default_factory=dict)


def plan_model(
    name: str,
    version: str,
    bundle: Bundle,
    backend: Backend,
    aliases: Mapping[str, str],
    sizing: Sizing,
    share: Machine | None = None,
) -> Plan:
    """Lay out a Bundle's workers on this Machine or a `share` of it, and install its build."""
    machine = detect()
    if sizing.audit and not bundle.info.cascade:
        progress.warn(f"{name} is not a cascade, so --audit has nothing to check in it.")
    tuned = tuned_settings(bundle.info, machine)
    if share:
        layout = _layout_in(share, sizing, tuned)
    elif tuned and not (sizing.threads or sizing.instances):
        layout = plan_layout(machine, tuned.threads, tuned.instances)
    else:
        layout = plan_layout(machine, sizing.threads, sizing.instances or "auto")
    # Under a quota, the cores are shared with other containers, which would all pin the same ones.
    if (machine.usable_cpus or 0) < len(machine.allowed_cpus or ()):
        layout = replace(layout, cpus=None)
    # A search model is tuned on whole calls, which say nothing of a batch size.
    if tuned and not sizing.max_batch and not issubclass(task_type_of(bundle.info), SearchTask):
        sizing = replace(sizing, max_batch=tuned.batch or None)
    return Plan(name, version, bundle, backend, ready_environment(backend), layout, sizing, aliases)


def _layout_in(share: Machine, sizing: Sizing, tuned: TunedSettings | None) -> Layout:
    """Fit a model to its share of the cores. What the user asked for is kept even if it is more."""
    cpus = share.usable_cpus or 1
    if tuned and not (sizing.threads or sizing.instances):
        threads = min(tuned.threads, default_threads(share))
        return plan_layout(share, threads, min(tuned.instances, cpus // threads))
    instances = sizing.instances if isinstance(sizing.instances, int) else 1
    if instances * (sizing.threads or 1) > cpus:
        return Layout(instances, sizing.threads or 1)
    return plan_layout(share, sizing.threads, sizing.instances or "auto")


def plan_models(given: ModelList, sizing: Sizing) -> list[Plan]:
    """Build the Bundle of each model that was named at start-up, and plan how to serve it."""
    if not given.models:
        return []
    lengths = {len(given.models), len(given.variants), len(given.backends)}
    count = max(*lengths, len(given.names))
    if not lengths <= {0, 1, count} or len(given.names) not in (0, count):
        raise InputError(
            "The lists of models, names, variants and backends differ in length.",
            "Give one variant or backend for all, or one for each; and a name for each.",
        )
    for name in given.names:
        check_served_name(name)
    built = _build_bundles(given, count)
    names = given.names or _default_names(built)
    if len(set(names)) < count:
        raise InputError(
            f"Two models would share a name: {', '.join(names)}.", "Give each a --name."
        )
    is_divided = sizing.divide_cores and count > 1
    shares: Sequence[Machine | None] = divide(detect(), count) if is_divided else [None] * count
    plans = [
        plan_model(name, "1", bundle, backend, {}, sizing, share)
        for name, (bundle, backend), share in zip(names, built, shares, strict=True)
    ]
    if is_divided:
        sizes = (f"{own.name} {own.layout.instances}x{own.layout.threads}" for own in plans)
        progress.note(f"The cores are divided (instances x threads): {', '.join(sizes)}.")
    return plans


def _build_bundles(given: ModelList, count: int) -> list[tuple[Bundle, Backend]]:
    found = [resolve(replace(given.spec, model=model)) for model in given.models]
    origins = islice(cycle(found), count)
    variants, backends = cycle([*given.variants] or [None]), cycle([*given.backends] or [None])
    return [
        prepare_with_backend(origin, given.recipes[variant], backend)
        for origin, variant, backend in zip(origins, variants, backends, strict=False)
    ]


def _default_names(built: Sequence[tuple[Bundle, Backend]]) -> list[str]:
    """Name each after its model, adding the variant or the backend only to tell two apart."""
    names = []
    for bundle, backend in built:
        namesakes = [pair for pair in built if pair[0].info.name == bundle.info.name]
        name = bundle.info.name
        if any(other.info.variant != bundle.info.variant for other, _ in namesakes):
            name += f"-{bundle.info.variant}"
        if any(other.name != backend.name for _, other in namesakes):
            name += f"-{backend.name}"
        names.append(served_name(name))
    return names
