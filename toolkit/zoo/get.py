"""`toolkit get model`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.bundle import MODEL_FILES, Accuracy, Bundle
from toolkit.errors import InputError, suggest
from toolkit.files import size_on_disk, using_home
from toolkit.hardware import detect
from toolkit.zoo import archives
from toolkit.zoo.resolve import ModelName, ModelOptions, resolve
from toolkit.zoo.store import accuracy_of
from toolkit.zoo.variants import VariantOptions, choose_variant, in_variant


@dataclass(frozen=True)
class GetResult:
    path: Path
    model_file: Path
    variant: str
    format: str
    size_bytes: int
    # Why this variant, when the caller left the choice open.
    reason: str | None
    accuracy: Accuracy | None
    bundle: Bundle

    def __fspath__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        described = {
            "name",
            "task",
            "source",
            "savings",
            "quantization",
            "pruning",
            "target",
            "tuning",
        }
        return {
            "path": str(self.path),
            "model_file": str(self.model_file),
            "variant": self.variant,
            "format": self.format,
            "size_bytes": self.size_bytes,
            "reason": self.reason,
            "accuracy": self.accuracy and self.accuracy.model_dump(),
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
    **other_options: Any,
) -> GetResult:
    """Make a Bundle of `model`. With no `variant`, choose one for this CPU or for `target`."""
    paths = [model, target, *other_options.values()]
    options = VariantOptions.taken_from(other_options, [variant], detect(target))
    origin = resolve(model, ModelOptions(**other_options))
    destination = None if output is None else Path(output).absolute()
    if destination:
        archives.check_output(destination, force, paths)
    bundle, reason = origin.bundle(_format(format, destination)), None
    if variant is None:
        bundle, reason = choose_variant(bundle, options)
    else:
        bundle = in_variant(bundle, variant, options)

    path, model_file, size = bundle.path, bundle.model_path, bundle.size_bytes
    if destination:
        archives.write_output(bundle, destination)
        path, size = destination, size_on_disk(destination)
        is_bare = archives.format_of_output(destination)
        model_file = destination if is_bare else destination / bundle.info.model_file
    info = bundle.info
    accuracy = accuracy_of(bundle)
    return GetResult(path, model_file, info.variant, info.format, size, reason, accuracy, bundle)


def _format(asked: str | None, output: Path | None) -> str | None:
    if asked is not None and asked not in MODEL_FILES:
        raise InputError(f"There is no format named {asked!r}.", suggest(asked, MODEL_FILES))
    implied = output and archives.format_of_output(output)
    if asked and implied and asked != implied:
        raise InputError(f"{output} is not a name for the {asked} format.", "Change its suffix.")
    return asked or implied or None
