"""From the options of `build` to the description of an image for each platform."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from toolkit import progress
from toolkit.backends import Backend, backend_or_default
from toolkit.bundle import Bundle
from toolkit.deploy.contents import (
    Alternative,
    ImageModel,
    ImageSpec,
    refusal,
)
from toolkit.deploy.dockerfile import base_image_named
from toolkit.deploy.packages import Package, given_packages, needed_by, settled
from toolkit.errors import InputError
from toolkit.hardware import Machine, detect
from toolkit.hardware.features import Use, flags_for
from toolkit.hardware.identity import named_machine
from toolkit.models.names import check_served_name, served_name
from toolkit.models.origin import Origin
from toolkit.models.prepare import check_conversion, prepare_for
from toolkit.models.recipes import Recipe, recipes_from
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.models.store import accuracy_of
from toolkit.models.tuned import tuned_cpu

# One model, several, or each served name with its model or with that model's alternative Bundles.
Models = ModelName | Sequence[ModelName] | Mapping[str, ModelName | Sequence[ModelName]]
Targets = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Docker allows 125 layers in all, and each model has one.
MAX_MODELS = 64


@dataclass(frozen=True)
class ImageOptions:
    """What an image is to hold, from the options of `dockerfile`, `build` and `kube`."""

    # Each MODEL, with the name that the user gave it, if any.
    models: tuple[tuple[str | None, ModelSpec], ...]
    # It is empty if the user named none.
    targets: tuple[Machine, ...]
    recipe: Recipe
    backend: str | None
    base_image: str
    packages: tuple[Package, ...] = ()
    with_parquet: bool = False

    @classmethod
    def from_arguments(cls, model: Models | None, arguments: dict[str, Any]) -> Self:
        rest, named = dict(arguments), _named_models(model)
        variant, backend = rest.pop("variant", None), rest.pop("backend", None)
        if not named and variant:
            raise InputError("--variant needs a MODEL.", "Name one, such as resnet50.")
        base_image = base_image_named(rest.pop("base_image", None))
        with_parquet = bool(rest.pop("with_parquet", False))
        packages = given_packages(rest.pop("package", None) or (), rest.pop("requirements", None))
        targets = tuple(dict.fromkeys(map(detect, _as_list(rest.pop("target", None)))))
        recipe = recipes_from(rest, [variant], targets[0] if targets else detect())[variant]
        described = ModelSpec(**rest)
        models = tuple((name, replace(described, model=own)) for name, own in named)
        return cls(models, targets, recipe, backend, base_image, tuple(packages), with_parquet)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _named_models(given: Models | None) -> list[tuple[str | None, ModelName]]:
    if not isinstance(given, Mapping):
        return [(None, own) for own in _as_list(given)]
    for name, models in given.items():
        check_served_name(name)
        if not _as_list(models):
            raise InputError(f"{name} has no model.", "Give it a MODEL, or a list of Bundles.")
    return [(name, own) for name, models in given.items() for own in _as_list(models)]


class _Found(NamedTuple):
    """One served model, as one MODEL or as several Bundles."""

    given_name: str | None
    origins: list[Origin]


def image_specs(options: ImageOptions) -> list[ImageSpec]:
    """Prepare the Bundles that the targets need, and describe an image for each architecture."""
    found = _find_models(options)
    targets = options.targets or _implied_targets(found)
    by_arch = [
        tuple(own for own in targets if own.arch == arch)
        for arch in dict.fromkeys(target.arch for target in targets)
    ]
    if found:
        models = [_prepared(own, options, targets) for own in found]
        if len(set(names := [model.name for model in models])) < len(names):
            raise _shared_name(next(name for name in names if names.count(name) > 1))
        specs = [
            ImageSpec(own, options.base_image, tuple(_for_targets(m, own) for m in models))
            for own in by_arch
        ]
    else:
        backend = backend_or_default(options.backend)
        specs = [ImageSpec.bare(backend, own, options.base_image) for own in by_arch]
    return [
        replace(spec, packages=_packages(spec, options), with_parquet=options.with_parquet)
        for spec in specs
    ]


def _find_models(options: ImageOptions) -> list[_Found]:
    found: dict[str, _Found] = {}
    for name, spec in options.models:
        origin = resolve(spec)
        key = name or served_name(origin.name)
        origins = found.setdefault(key, _Found(name, [])).origins
        origins.append(origin)
        if name is None and len(origins) > 1 and not all(own.info for own in origins):
            raise _shared_name(key)
    if len(found) > MAX_MODELS:
        raise InputError(f"An image holds at most {MAX_MODELS} models.", "Build several images.")
    return list(found.values())


def _shared_name(name: str) -> InputError:
    return InputError(
        f"Two models would share the name {name}.",
        "Give each a --name. Only Bundles of one model are taken for alternatives.",
    )


def _implied_targets(found: Sequence[_Found]) -> tuple[Machine, ...]:
    """Return the CPUs that alternative Bundles were made for, or else this one."""
    infos = [own.info for model in found if model.origins[1:] for own in model.origins if own.info]
    cpus = (
        tuned_cpu(info) or (info.target and named_machine(info.target.name)) or detect()
        for info in infos
    )
    return tuple(dict.fromkeys(cpus)) or (detect(),)


def _prepared(found: _Found, options: ImageOptions, targets: Sequence[Machine]) -> ImageModel:
    """Make a model's Bundles. Every target must be able to run one of them."""
    alternatives: list[Alternative] = []
    refusals: dict[Machine, InputError] = {}
    for origin in found.origins:
        check_conversion(origin, options.recipe, [options.backend])
        backend = origin.backend(options.backend, [options.recipe.variant])
        made: dict[bool, Bundle] = {}
        errors = []
        for target in targets:
            # A backend that does not suit the target is refused before the Bundle is made.
            if (error := refusal(backend, None, target)) is None:
                # All else about a CPU leaves a variant's weights as they are.
                is_wide = any(flag in target for flag in flags_for(Use.WIDE_SUMS))
                if is_wide not in made:
                    made[is_wide] = _bundle(
                        origin, replace(options.recipe, machine=target), backend
                    )
                if (error := refusal(backend, made[is_wide], target)) is None:
                    _add(alternatives, made[is_wide], backend, target)
                    continue
            if len(found.origins) == 1:
                raise error
            refusals.setdefault(target, error)
            errors.append(error)
        if len(errors) == len(targets):
            progress.warn(f"A Bundle is left out, as it suits no target: {errors[0].message}")
    for target in targets:
        if not any(target in own.targets for own in alternatives):
            raise refusals[target]
    if len(found.origins) > 1:
        _check_same_model([own.bundle for own in alternatives])
    return ImageModel(tuple(alternatives), found.given_name)


def _bundle(origin: Origin, recipe: Recipe, backend: Backend) -> Bundle:
    bundle = prepare_for(origin, recipe, backend)
    return Bundle(bundle.path, bundle.info.model_copy(update={"accuracy": accuracy_of(bundle)}))


def _add(known: list[Alternative], bundle: Bundle, backend: Backend, target: Machine) -> None:
    for index, own in enumerate(known):
        if (own.bundle.info, own.backend) == (bundle.info, backend):
            known[index] = replace(own, targets=tuple(dict.fromkeys((*own.targets, target))))
            return
    known.append(Alternative(bundle, backend, (target,)))


def _check_same_model(bundles: Sequence[Bundle]) -> None:
    """Alternatives answer the same requests, so they must have one task and one set of classes."""
    first, *others = bundles
    for other in others:
        if (other.info.task, other.labels()) != (first.info.task, first.labels()):
            raise InputError(
                f"{first.path} and {other.path} have one name, but not the same task and classes.",
                "If they are different models, give each a --name.",
            )
    infos = [own.info for own in bundles if own.info.format == "onnx"]
    if len({info.parent or info.model_digest for info in infos}) > 1:
        progress.warn(
            f"The Bundles of {first.info.name} were made from different float models, and each CPU "
            "gets only one of them. If they are different models, give each a --name."
        )


def _for_targets(model: ImageModel, targets: Sequence[Machine]) -> ImageModel:
    """Keep the alternatives that the targets of one architecture need."""
    usable = [
        replace(own, targets=suited)
        for own in model.alternatives
        if (suited := tuple(target for target in own.targets if target in targets))
    ]
    # One that was tuned on another architecture stays only for a target that has nothing else.
    arch = targets[0].arch
    native = [own for own in usable if (tuned_cpu(own.bundle.info) or targets[0]).arch == arch]
    covered = {target for own in native for target in own.targets}
    kept = [own for own in usable if own in native or not covered.issuperset(own.targets)]
    return replace(model, alternatives=tuple(kept))


def _packages(spec: ImageSpec, options: ImageOptions) -> tuple[Package, ...]:
    needed = [
        package
        for model in spec.models
        for own in model.alternatives
        for package in needed_by(model.name, own.bundle, own.backend)
    ]
    return settled([*needed, *options.packages])
