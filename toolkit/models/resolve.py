"""What a MODEL argument names."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from toolkit.bundle import INFO_FILE, TORCHSCRIPT, Bundle, Source, open_bundle, seal
from toolkit.convert.describe import Description, apply_description, check_description
from toolkit.errors import InputError, Unsupported, suggest
from toolkit.files import home, write_atomically
from toolkit.models.archives import from_zip, holds_a_bundle
from toolkit.models.conversions import converted
from toolkit.models.origin import Origin
from toolkit.models.sources import checkpoints, estimators
from toolkit.models.sources.estimators import Estimator
from toolkit.models.sources.manifests import Entry, entries, entry_for, entry_named
from toolkit.models.sources.model_files import SUFFIXES, ModelFile, models_at
from toolkit.models.sources.own_models import imported, imported_estimator
from toolkit.models.sources.zips import unpacked
from toolkit.models.store import stored
from toolkit.processors.image_transforms import PRESET_NAMES

ModelName = str | os.PathLike[str] | Estimator

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")
_FILE_SUFFIXES = (*SUFFIXES, ".zip", ".json")
_IMAGENET = "imagenet"


@dataclass(frozen=True)
class ModelOptions(Description):
    """Everything, beside its name, that says which model is meant and what it is."""

    revision: str | None = None
    trust_pickle: bool = False
    # For a zoo entry: a checkpoint in place of its own, or an estimator's number of columns.
    weights: str | Path | None = None
    features: int | None = None

    def description(self) -> Description:
        given = {name: getattr(self, name) for name in vars(Description())}
        if self.labels == _IMAGENET and not Path(_IMAGENET).is_file():
            given["labels"] = file = home() / "downloads" / "imagenet-names.txt"
            if not file.is_file():
                write_atomically(file, "\n".join(checkpoints.imagenet_names()))
        return Description(**given)

    def for_baseline(self, model: ModelName) -> "ModelOptions":
        """A bare file needs describing as the model was. Any other baseline describes itself."""
        if not isinstance(model, Estimator) and Path(model).suffix.lower() in SUFFIXES:
            return replace(self, weights=None, features=None)
        entry = entry_named(model) if isinstance(model, str) else None
        own: dict[str, Any] = {"trust_pickle": self.trust_pickle}
        if entry:
            own |= {"features": self.features} if entry.estimator else {"weights": self.weights}
        return ModelOptions(**own)


def resolve(model: ModelName, options: ModelOptions) -> Origin:
    first, *others = resolve_all(model, options)
    if others:
        raise InputError(
            f"{model} holds several models that are not variants of one: "
            f"{', '.join(own.name for own in (first, *others)[:8])}.",
            "Give the path of one. `toolkit bench` races them all.",
        )
    return first


def resolve_all(model: ModelName, options: ModelOptions) -> list[Origin]:
    """A zoo name, else a local model or Bundle, else a Hugging Face id. A folder may hold many."""
    if not isinstance(model, str | os.PathLike):
        return [_from_object(model, options)]
    text, is_name = os.fspath(model), isinstance(model, str)
    path = Path(text).expanduser()
    is_local = bool(text) and os.path.exists(path)  # noqa: PTH110  (it never raises)
    entry = entry_named(text) if is_name else None
    if (
        entry
        and entry.source
        and not entry.architecture
        and options.revision not in (None, entry.revision)
    ):
        text, entry, is_local = entry.source, None, False
    elif entry is None and is_name and not is_local:
        entry = entry_for(text, options.revision)
    if entry:
        return _from_entry(entry, options)
    _refuse_zoo_options(text, options)
    if is_local:
        return _from_path(path, options)
    if not is_name or not _HUB_ID.fullmatch(text) or text.endswith(_FILE_SUFFIXES):
        raise _unknown(text)
    export = partial(checkpoints.from_hub, text, options.revision, _task(options))
    return [_exportable(text, None, export, options)]


def _task(options: ModelOptions) -> str | None:
    return Description(task=options.task).identity().get("task")


def _refuse_zoo_options(name: str, options: ModelOptions, allowed: str = "") -> None:
    kinds = {"weights": "the zoo's networks", "features": "the zoo's estimators"}
    for option, kind in kinds.items():
        if option != allowed and getattr(options, option) is not None:
            raise InputError(f"--{option} is for {kind}, not for {name}.", "Leave it out.")


def _unknown(text: str) -> InputError:
    if "/" in text or text.endswith(_FILE_SUFFIXES):
        return InputError(f"There is no file or folder {text}.", "Check the path.")
    return InputError(
        f"There is no model named {text!r}.",
        f"{suggest(text, entries())} `toolkit list` shows the zoo; a path or a Hugging Face id "
        "(owner/name) works too.",
    )


def _untrusted(path: Path) -> InputError:
    return InputError(
        f"{path} is pickled, and loading it can run any code.",
        "Add --trust-pickle if you trust where it came from.",
    )


def _exportable(
    name: str, task: str | None, export: Callable[[str], Bundle], options: ModelOptions
) -> Origin:
    description = options.description()
    description.identity()

    def make(wanted: str) -> Bundle:
        if wanted == "sklearn":
            raise Unsupported(f"{name} is no scikit-learn estimator.", "Use another --backend.")
        exported = wanted if wanted in ("torch", TORCHSCRIPT) else "onnx"
        return converted(_described(export(exported), description), wanted)

    return Origin(name, _task(options) or task, make)


def _from_entry(entry: Entry, options: ModelOptions) -> list[Origin]:
    _refuse_zoo_options(
        entry.name, options, "features" if entry.estimator else "" if entry.path else "weights"
    )
    said = {
        name: getattr(entry, name) for name in vars(Description()) if name != "task" or entry.path
    }
    for name in ("labels", "preprocess"):
        if said[name] not in (None, _IMAGENET, *PRESET_NAMES):
            said[name] = entry.folder / said[name]
    options = replace(options, **{k: v for k, v in said.items() if not getattr(options, k)})
    if entry.path:
        if not (path := entry.folder / Path(entry.path).expanduser()).exists():
            raise InputError(
                f"There is no file or folder {path}.", f"Mend `path` in {entry.name}.toml."
            )
        found = _from_path(path, options)
        return found if found[1:] else [_renamed(found[0], entry)]
    if entry.estimator:
        features = estimators.DEFAULT_FEATURES if options.features is None else options.features
        native = cache(
            lambda: _described(estimators.fitted(entry, features), options.description())
        )
        return [
            Origin(
                entry.name,
                entry.task,
                lambda f: converted(native(), f),
                "sklearn",
                features=features,
            )
        ]
    export = partial(checkpoints.from_entry, entry, _task(options), _weights(entry, options))
    return [_exportable(entry.name, entry.task, export, options)]


def _renamed(origin: Origin, entry: Entry) -> Origin:
    def make(wanted: str) -> Bundle:
        bundle = origin.bundle(wanted)
        source = bundle.info.source.model_copy(update={"license": entry.license})
        return Bundle(
            bundle.path, bundle.info.model_copy(update={"name": entry.name, "source": source})
        )

    supplied = {name: _renamed(own, entry) for name, own in origin.supplied.items()}
    return replace(origin, name=entry.name, make=make, supplied=supplied)


def _weights(entry: Entry, options: ModelOptions) -> Path | None:
    if options.weights is None:
        if entry.source is None:
            raise InputError(
                f"{entry.name} has no weights of its own.",
                "Give --weights a torchreid checkpoint of resnet50 or resnet50_fc512.",
            )
        return None
    path = Path(options.weights).expanduser().absolute()
    if not (path.is_file() if entry.architecture else path.is_dir()):
        wanted = "a .safetensors or .pth file" if entry.architecture else "a Hugging Face folder"
        raise InputError(f"--weights {options.weights} is not {wanted}.", "Check the path.")
    if path.is_file() and path.suffix != ".safetensors" and not options.trust_pickle:
        raise _untrusted(path)
    return path


def _from_object(estimator: object, options: ModelOptions) -> Origin:
    name = type(estimator).__name__
    if not isinstance(estimator, Estimator) or isinstance(estimator, type):
        raise InputError(
            f"A {name} is not a model's name, its path, or a scikit-learn estimator.",
            "Save it, and give the path.",
        )
    _refuse_zoo_options(name, options)
    native = _described(estimators.from_object(estimator), options.description())
    make = partial(estimators.object_in, estimator, native)
    return Origin(name, native.info.task, make, "sklearn", estimator=estimator)


def _from_path(path: Path, options: ModelOptions) -> list[Origin]:
    if options.revision:
        raise InputError(f"{path} is local, so it has no revisions.", "Leave out --revision.")
    is_zip = path.suffix.lower() == ".zip" and path.is_file()
    if holds_a_bundle(path) if is_zip else path.name == INFO_FILE or (path / INFO_FILE).exists():
        bundle = from_zip(path) if is_zip else open_bundle(path.parent if path.is_file() else path)
        if bundle.info.is_pickled and not options.trust_pickle:
            raise _untrusted(path)
        return [Origin.of(_described(bundle, options.description()))]
    files = models_at(unpacked(path) if is_zip else path, path)
    if len(files) == 1:
        if files[0].is_pickled and not options.trust_pickle:
            raise _untrusted(path if is_zip else files[0].path)
        return [_from_files(files, options)]
    if len({(file.variant, file.format) for file in files}) < len(files):
        return [replace(_from_files([file], options), name=file.name) for file in files]
    variants = sorted({file.variant for file in files}, key=lambda name: (name != "float", name))
    name = path.resolve().stem
    origins = {
        v: replace(_from_files([f for f in files if f.variant == v], options), name=name)
        for v in variants
    }
    return [replace(origins.pop(variants[0]), supplied=origins)]


def _from_files(files: Sequence[ModelFile], options: ModelOptions) -> Origin:
    """One model in one variant, in one format or several."""
    first = min(files, key=lambda file: (file.kind != "checkpoint", file.kind != "onnx"))
    description = options.description()
    if first.kind == "checkpoint":
        name = first.path.resolve().name
        export = partial(checkpoints.from_folder, first.path, Source(name=name), _task(options))
        return _exportable(name, None, export, options)

    @cache
    def native(file: ModelFile) -> Bundle:
        if file.is_pickled and not options.trust_pickle:
            raise _untrusted(file.path)
        if file.kind == "sklearn":
            return _described(imported_estimator(file.path, options.trust_pickle), description)
        return imported(file, description, options.trust_pickle)

    def make(wanted: str) -> Bundle:
        return converted(native(next((f for f in files if f.format == wanted), first)), wanted)

    # For a lone ONNX file, reading it tells.
    variant = "float" if first.kind == "onnx" and not first.name else first.variant
    return Origin(first.path.stem, description.identity().get("task"), make, first.format, variant)


def _described(bundle: Bundle, description: Description) -> Bundle:
    given = description.identity()
    if given.get("task") == bundle.info.task:
        given.pop("task", None)
    if not given:
        return bundle

    def make(folder: Path) -> Bundle:
        bundle.copy_files(folder)
        # What was measured with other preprocessing or labels no longer holds.
        info = bundle.info.model_copy(update={"accuracy": None, "tuning": None})
        described = seal(folder, apply_description(folder, info, description))
        check_description(described)
        return described

    label = f"{bundle.info.name} {bundle.info.variant}"
    return stored(label, ["describe", bundle.checksum, given], make)
