"""From a model and a Recipe to the Bundle that is run."""

from collections.abc import Collection

from toolkit.backends import Backend
from toolkit.bundle import TEXT, Bundle, BundleInfo
from toolkit.errors import Unsupported
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.origin import Origin
from toolkit.models.recipes import Recipe, apply_recipe


def prepare(model: Origin, recipe: Recipe, model_format: str | None = None) -> Bundle:
    """Export or import a model, and apply a Recipe. A variant that came with it is preferred."""
    if supplied := model.supplied.get(recipe.variant or ""):
        return supplied.bundle(model_format)
    if isinstance(model, EngineOrigin):
        return model.in_variant(recipe, model_format)
    return apply_recipe(model.bundle(model_format), recipe)


def prepare_for(model: Origin, recipe: Recipe, backend: Backend) -> Bundle:
    """Prepare the Bundle in a backend's format, or raise the reason why that cannot run it."""
    if refusal := model.refusal(backend, recipe.variant):
        raise refusal
    bundle = prepare(model, recipe, backend.format)
    _check_texts(bundle.info, backend)
    return bundle


def prepare_with_backend(model: Origin, recipe: Recipe, name: str | None) -> tuple[Bundle, Backend]:
    """Return the named backend or the model's default one, and the Bundle for it."""
    check_conversion(model, recipe, [name])
    backend = model.backend(name, [recipe.variant])
    return prepare_for(model, recipe, backend), backend


def check_conversion(model: Origin, recipe: Recipe, asked: Collection[str | None]) -> None:
    """Check an estimator's conversion on the calibration data, as it has nothing to calibrate.

    `asked` has the backends or the format that the user named, if any.
    """
    if (data := recipe.calibration) and model.needs_conversion_check(asked):
        model.check_conversion(model.task_type().read(data.path, data.columns), asked)


def _check_texts(info: BundleInfo, backend: Backend) -> None:
    if not backend.tokenizes_texts and info.table and info.table.has_vectorizer:
        raise Unsupported(
            f"{backend.name} cannot split texts into tokens, as {info.name} does.",
            "Use onnxruntime.",
        )
    if not backend.carries_texts and any(s.dtype == TEXT for s in (*info.inputs, *info.outputs)):
        raise Unsupported(
            f"{backend.name} cannot carry texts, which {info.name} has.", "Use onnxruntime."
        )
