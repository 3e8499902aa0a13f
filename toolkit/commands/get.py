"""`toolkit get model`, which makes a Bundle of any model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.bundle import LIBRARY_NAMES, MODEL_FILES, TORCHSCRIPT, Accuracy, Bundle, OutputKind
from toolkit.convert.engines.converters import CONVERTERS
from toolkit.errors import InputError, suggest
from toolkit.files import size_on_disk, using_home
from toolkit.hardware import detect
from toolkit.models import archives
from toolkit.models.default_variant import choose_variant
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.older_runtimes import check_opset, in_opset
from toolkit.models.prepare import check_conversion, prepare
from toolkit.models.recipes import Recipe, recipes_from
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.models.store import accuracy_of, with_oldest_runtime
from toolkit.tasks import task_of

TRITON = "triton"


@dataclass(frozen=True)
class GetResult:
    path: Path
    model_file: Path
    variant: str
    format: str
    size_bytes: int
    # Why this variant was chosen, if the caller left the choice open.
    reason: str | None
    accuracy: Accuracy | None
    bundle: Bundle

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def outputs(self) -> tuple[OutputKind, ...]:
        """The kinds that the Bundle has saved, and for other outputs those that its task gives."""
        info = self.bundle.info
        saved = {kind.output for kind in info.output_kinds}
        decoded = task_of(self.bundle).decoded_outputs()
        others = (OutputKind(output=n, kind=kind) for n, kind in decoded.items() if n not in saved)
        return (*info.output_kinds, *others)

    def to_json(self) -> dict[str, Any]:
        described = {
            "name",
            "task",
            "source",
            "savings",
            "recipe",
            "quantization",
            "pruning",
            "cascade",
            "target",
            "tuning",
            "opset",
            "oldest_runtime",
        }
        return {
            "path": str(self.path),
            "model_file": str(self.model_file),
            "variant": self.variant,
            "format": self.format,
            "size_bytes": self.size_bytes,
            "reason": self.reason,
            "accuracy": self.accuracy and self.accuracy.model_dump(),
            "outputs": [
                {"name": own.output, **own.model_dump(include={"kind", "axis", "channels"})}
                for own in self.outputs
            ],
            "checksum": self.bundle.checksum,
            **self.bundle.info.model_dump(mode="json", include=described),
        }


@using_home()
def get(
    model: ModelName,
    *,
    variant: str | None = None,
    format: str | None = None,
    target: str | os.PathLike[str] | None = None,
    output: str | Path | None = None,
    force: bool = False,
    max_drop: float | None = None,
    opset: int | None = None,
    **other_options: Any,
) -> GetResult:
    """Make a Bundle of `model`. With no `variant`, choose one for this CPU or for `target`.

    `max_drop` is how many points of agreement int8 may lose in its self-check. `opset` is the
    highest ONNX opset that the model may have, for an older runtime. With the format "triton",
    `output` is a model repository, which the model is added to.
    """
    paths = [model, target, *other_options.values()]
    recipes = recipes_from(other_options, [variant], detect(target), max_drop=max_drop)
    if max_drop is not None:
        _check_max_drop(recipes["int8" if variant is None else variant])
    origin = resolve(ModelSpec(model=model, **other_options))
    destination = None if output is None else Path(output).absolute()
    if format == TRITON:
        from toolkit.serving import triton_repository

        repository = triton_repository.check_repository(destination)
        if isinstance(origin, EngineOrigin):
            raise triton_repository.not_one_graph(origin.name)
    elif destination:
        archives.check_output(destination, force, paths)
    wanted, reason = _format(format, destination), None
    if opset is not None:
        check_opset(opset, wanted)
        wanted = "onnx"
    check_conversion(origin, recipes[variant], [wanted])
    if variant is None:
        bundle, reason = choose_variant(origin, recipes, wanted)
    else:
        bundle = prepare(origin, recipes[variant], wanted)
    bundle = with_oldest_runtime(bundle if opset is None else in_opset(bundle, opset))

    path, model_file, size = bundle.path, bundle.model_path, bundle.size_bytes
    if format == TRITON:
        if origin.info and origin.info.tuning and not bundle.info.tuning and opset is None:
            progress.warn(
                f"{origin.name} was tuned in another format or variant, so Triton does not get "
                "those settings. Tune this one, with --backend onnxruntime."
            )
        folder = triton_repository.write_model(bundle, repository, force, paths)
        path, model_file = repository, folder / triton_repository.VERSION / bundle.info.model_file
    elif destination:
        if (
            archives.format_of_output(destination)
            and destination.suffix.lower() != bundle.model_path.suffix
        ):
            raise InputError(
                f"{output} is not a name for this model.", f"End it in {bundle.model_path.suffix}."
            )
        archives.write_output(bundle, destination)
        path, is_bare = destination, archives.format_of_output(destination)
        size = size_on_disk(destination) if is_bare else size
        model_file = destination if is_bare else destination / bundle.info.model_file
    variant, written = bundle.info.variant, TRITON if format == TRITON else bundle.info.format
    return GetResult(path, model_file, variant, written, size, reason, accuracy_of(bundle), bundle)


def _check_max_drop(recipe: Recipe) -> None:
    if "int8" not in str(recipe.variant):
        raise InputError("--max-drop is for int8 variants.", "Measure others with `toolkit eval`.")
    if recipe.calibration is None:
        raise InputError(
            "--max-drop needs sample inputs to measure the drop on.", "Add --calibration."
        )
    if recipe.steps and recipe.steps[-1].technique != "int8":
        raise InputError(
            "--max-drop cannot check a model that is pruned by its positions.",
            "Measure it with `toolkit eval`.",
        )


def _format(asked: str | None, output: Path | None) -> str | None:
    if asked == TRITON:
        return "onnx"
    formats = {*MODEL_FILES, *LIBRARY_NAMES, TORCHSCRIPT, TRITON, *CONVERTERS}
    if asked is not None and asked not in formats:
        raise InputError(f"There is no format named {asked!r}.", suggest(asked, formats))
    implied = output and archives.format_of_output(output)
    asked = TORCHSCRIPT if (asked, implied) == ("torch", TORCHSCRIPT) else asked
    if asked and implied and asked != implied:
        raise InputError(f"{output} is not a name for the {asked} format.", "Change its suffix.")
    return asked or implied or None
