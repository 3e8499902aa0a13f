"""Finding the model that a MODEL argument names."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.backends.engines.ctranslate2 import kind_in
from toolkit.builds.environments import in_image
from toolkit.bundle import INFO_FILE, LIBRARY_NAMES, TORCHSCRIPT, Bundle, Source, open_bundle, seal
from toolkit.convert.describe import Description, apply_description, check_description
from toolkit.errors import InputError, SystemFault, Unsupported, suggest
from toolkit.hardware import detect
from toolkit.models.archives import from_zip, holds_a_bundle
from toolkit.models.choices import CHOICES_FILE, read_choices
from toolkit.models.conversions import converted
from toolkit.models.embeddings import without_head
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.estimator_origin import EstimatorOrigin
from toolkit.models.origin import Origin
from toolkit.models.sources import (
    checkpoints,
    engine_checkpoints,
    engine_files,
    estimators,
    hub,
    onnx_repositories,
)
from toolkit.models.sources.manifests import Entry, entries, entry_for, entry_named
from toolkit.models.sources.model_files import SUFFIXES, ModelFile, models_at
from toolkit.models.sources.own_models import imported, imported_estimator
from toolkit.models.sources.zips import unpacked
from toolkit.models.spec import COCO, IMAGENET, ModelSpec
from toolkit.models.store import stored
from toolkit.models.tflite_origin import TfliteOrigin
from toolkit.processors.preprocess import names_a_file
from toolkit.tasks import TASKS, task_name

_HUB_ID = re.compile(r"([A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*")
# A name with no owner that is this similar to a zoo name is taken for a typing mistake.
_TYPO_SIMILARITY = 0.8
# The seconds that the Hub has to recognize any other such name.
_OWNERLESS_WAIT = 5
_FILE_SUFFIXES = (*SUFFIXES, ".zip", ".json", engine_files.GGUF_SUFFIX)


def resolve(spec: ModelSpec) -> Origin:
    """Find the one model that `spec` names."""
    first, *others = resolve_all(spec)
    if others:
        raise InputError(
            f"{spec.model} holds several models that are not variants of one: "
            f"{', '.join(own.name for own in (first, *others)[:8])}.",
            "Give the path of one. `toolkit bench` times them all.",
        )
    return first


def resolve_all(spec: ModelSpec) -> list[Origin]:
    """Look in the zoo, then on disk, then on the Hugging Face Hub. A folder may hold many."""
    model = spec.model
    if not isinstance(model, str | os.PathLike):
        return [_from_object(model, spec)]
    text, is_name = os.fspath(model), isinstance(model, str)
    path = Path(text).expanduser()
    is_local = bool(text) and os.path.exists(path)  # noqa: PTH110  (it never raises)
    entry = entry_named(text) if is_name else None
    if (
        entry
        and entry.source
        and not entry.architecture
        and spec.revision not in (None, entry.revision)
    ):
        text, entry, is_local = entry.source, None, False
    elif entry is None and is_name and not is_local:
        entry = entry_for(text, spec.revision)
    if entry:
        return _from_entry(entry, spec)
    _refuse_zoo_options(text, spec)
    if is_local:
        return _from_path(path, spec)
    if not is_name or not _HUB_ID.fullmatch(text) or text.endswith(_FILE_SUFFIXES):
        raise _unknown_model(text)
    # A fault in the options is reported before the Hub is asked.
    spec.description().identity()
    find = hub.find_snapshot if "/" in text else _find_ownerless
    return [_from_hub(find(text, spec.revision), spec)]


def _find_ownerless(name: str, revision: str | None) -> hub.Snapshot:
    """Find one of the Hub's oldest models, such as bert-base-uncased, whose ids have no owner."""
    if get_close_matches(name.casefold(), entries(), 1, _TYPO_SIMILARITY):
        raise _unknown_model(name)
    try:
        return hub.find_snapshot(name, revision, _OWNERLESS_WAIT)
    # An image has no client for the Hub.
    except (SystemFault, ModuleNotFoundError) as error:
        raise _unknown_model(name, " in the zoo, and the Hub could not be reached") from error
    except InputError as error:
        raise _unknown_model(name, " at that revision" if revision else "") from error


def _from_hub(snapshot: hub.Snapshot, spec: ModelSpec) -> Origin:
    """Take a repository's checkpoint, or an ONNX file if it has none or `--file` names one."""
    name, has_onnx = snapshot.repository, any(file.endswith(".onnx") for file in snapshot.files)
    if gguf := engine_files.gguf_in(snapshot, spec.file):
        source = Source(name=f"{name}/{gguf}", revision=snapshot.commit)
        return _from_gguf(snapshot.fetch([gguf]) / gguf, source, spec)
    if not spec.file and (snapshot.matching(hub.WEIGHTS_PATTERNS) or not has_onnx):
        if checkpoint := engine_checkpoints.on_hub(snapshot):
            return _for_engines(checkpoint, spec)
        export = partial(checkpoints.from_hub, snapshot, _task_named(spec))
        return _exportable(name, None, export, spec)
    file = onnx_repositories.chosen_file(name, snapshot.files, spec.file)
    return _from_onnx(name, partial(onnx_repositories.from_hub, snapshot, file), spec)


def _from_onnx(name: str, read: Callable[[Description], Bundle], spec: ModelSpec) -> Origin:
    native = cache(partial(read, spec.description()))
    return Origin(name, _task_named(spec), lambda wanted: converted(native(), wanted), "onnx")


def origin_of(bundle: Bundle) -> Origin:
    """Return a Bundle as a model, if its task and a backend for its format are installed."""
    info = bundle.info
    if info.task:
        # This refuses a task that is not installed, and makes a plug-in known to workers.
        TASKS.plugin(task_name(info.task))
    if not any(backend.format == info.format for backend in BACKENDS.values()):
        raise Unsupported(
            f"{info.name} is in the format {info.format!r}, which no installed backend takes.",
            "Install the package that adds a backend for it.",
        )
    bundle = without_head(bundle)
    info, make = bundle.info, partial(converted, bundle)
    if generation := info.generation:
        described = info.name, info.task, make, info.format, info.variant, info
        return EngineOrigin(*described, kind=generation.kind)
    return _origin_type(info.format)(info.name, info.task, make, info.format, info.variant, info)


def _origin_type(model_format: str) -> type[Origin]:
    if model_format == "tflite":
        return TfliteOrigin
    return EstimatorOrigin if model_format in LIBRARY_NAMES else Origin


def _task_named(spec: ModelSpec) -> str | None:
    return Description(task=spec.task).identity().get("task")


def _refuse_zoo_options(name: str, spec: ModelSpec, allowed: str = "") -> None:
    kinds = {"weights": "the zoo's networks", "features": "the zoo's estimators"}
    for option, kind in kinds.items():
        if option != allowed and getattr(spec, option) is not None:
            raise InputError(f"--{option} is for {kind}, not for {name}.", "Leave it out.")


def _unknown_model(text: str, where: str = "") -> InputError:
    if "/" in text or text.endswith(_FILE_SUFFIXES):
        return InputError(f"There is no file or folder {text}.", "Check the path.")
    return InputError(
        f"There is no model named {text!r}{where}.",
        f"{suggest(text, entries())} `toolkit list` shows the zoo; a path or a Hugging Face id "
        "(owner/name) works too.",
    )


def _file_not_wanted(name: object) -> InputError:
    return InputError(
        f"--file is for a Hugging Face repository or a folder, not for {name}.", "Leave it out."
    )


def _untrusted_pickle(path: Path) -> InputError:
    return InputError(
        f"{path} is pickled, and loading it can run any code.",
        "Add --trust-pickle if you trust where it came from.",
    )


def untrusted_code(name: object) -> InputError:
    return InputError(
        f"{name} holds a processor in Python, and loading it can run any code.",
        "Add --trust-code if you trust where it came from.",
    )


def _exportable(
    name: str, task: str | None, export: Callable[[str], Bundle], spec: ModelSpec
) -> Origin:
    description = spec.description()
    # This reads the description's files, so that a fault in one is reported before the export.
    description.identity()

    def make(wanted: str) -> Bundle:
        if wanted in LIBRARY_NAMES:
            kind = "a scikit-learn estimator" if wanted == "sklearn" else "a model of boosted trees"
            raise Unsupported(f"{name} is not {kind}.", "Use another --backend.")
        exported = wanted if wanted in ("torch", TORCHSCRIPT) else "onnx"
        return converted(_with_description(export(exported), description), wanted)

    return Origin(name, _task_named(spec) or task, make)


def _for_engines(checkpoint: engine_checkpoints.Checkpoint, spec: ModelSpec) -> Origin:
    name, task, description = checkpoint.name, _task_named(spec), spec.description()
    description.identity()
    if task and TASKS[task].head is not TASKS[checkpoint.task].head:
        raise checkpoints.trained_for_another(name, checkpoint.task, task)

    def convert(wanted: str, method: str | None = None, calibration: str = "") -> Bundle:
        bundle = engine_checkpoints.converted(checkpoint, wanted, method, calibration)
        return _with_description(bundle, description)

    task, kind, model_type = task or checkpoint.task, checkpoint.kind, checkpoint.model_type
    return EngineOrigin(name, task, convert, kind=kind, model_type=model_type, convert=convert)


def _from_gguf(file: Path, source: Source, spec: ModelSpec) -> Origin:
    return origin_of(_with_description(engine_files.from_gguf(file, source), spec.description()))


def _from_entry(entry: Entry, spec: ModelSpec) -> list[Origin]:
    _refuse_zoo_options(
        entry.name, spec, "features" if entry.estimator else "" if entry.path else "weights"
    )
    defaults: dict[str, Any] = {
        name: getattr(entry, name, default)
        for name, default in vars(Description()).items()
        if name != "task" or entry.path
    }
    if entry.processor and not spec.processor:
        if not spec.trust_code:
            raise untrusted_code(entry.name)
        defaults["processor"] = str(entry.folder / entry.processor)
    for name in ("labels", "preprocess"):
        if defaults[name] not in (None, IMAGENET, COCO) and names_a_file(defaults[name]):
            defaults[name] = entry.folder / defaults[name]
    unset = defaults.keys() - spec.embedding.keys()
    spec = replace(spec, **{name: defaults[name] for name in unset if not getattr(spec, name)})
    spec = replace(spec, file=spec.file or entry.file)
    if spec.file and not entry.path:
        if not entry.source or entry.architecture or spec.weights:
            raise _file_not_wanted(entry.name)
        origin = _from_hub(hub.find_snapshot(entry.source, entry.revision), spec)
        return [_renamed(origin, entry)]
    if entry.path:
        if not (path := entry.folder / Path(entry.path).expanduser()).exists():
            raise InputError(
                f"There is no file or folder {path}.", f"Correct `path` in {entry.name}.toml."
            )
        found = _from_path(path, spec)
        return found if found[1:] else [_renamed(found[0], entry)]
    if entry.estimator:
        features = estimators.DEFAULT_FEATURES if spec.features is None else spec.features
        native = cache(
            lambda: _with_description(estimators.fitted(entry, features), spec.description())
        )
        return [
            EstimatorOrigin(
                entry.name,
                entry.task,
                lambda f: converted(native(), f),
                "sklearn",
                features=features,
            )
        ]
    if checkpoint := engine_checkpoints.of_entry(entry, weights := _weights(entry, spec)):
        return [_for_engines(checkpoint, spec)]
    export = partial(checkpoints.from_entry, entry, _task_named(spec), weights)
    return [_exportable(entry.name, entry.task, export, spec)]


def _renamed(origin: Origin, entry: Entry) -> Origin:
    def renamed(bundle: Bundle) -> Bundle:
        source = bundle.info.source.model_copy(update={"license": entry.license})
        return Bundle(
            bundle.path, bundle.info.model_copy(update={"name": entry.name, "source": source})
        )

    supplied = {name: _renamed(own, entry) for name, own in origin.supplied.items()}
    return replace(origin.transformed(renamed), name=entry.name, supplied=supplied)


def _weights(entry: Entry, spec: ModelSpec) -> Path | None:
    if spec.weights is None:
        if entry.source is None:
            raise InputError(
                f"{entry.name} has no weights of its own.",
                "Give --weights a torchreid checkpoint of resnet50 or resnet50_fc512.",
            )
        return None
    path = Path(spec.weights).expanduser().absolute()
    if not (path.is_file() if entry.architecture else path.is_dir()):
        wanted = "a .safetensors or .pth file" if entry.architecture else "a Hugging Face folder"
        raise InputError(f"--weights {spec.weights} is not {wanted}.", "Check the path.")
    if path.is_file() and path.suffix != ".safetensors" and not spec.trust_pickle:
        raise _untrusted_pickle(path)
    return path


def _from_object(estimator: Any, spec: ModelSpec) -> Origin:
    name = type(estimator).__name__
    if not estimators.is_model_object(estimator):
        raise InputError(
            f"A {name} is not a model's name, its path, or a scikit-learn estimator.",
            "Save it, and give the path.",
        )
    _refuse_zoo_options(name, spec)
    if spec.file:
        raise _file_not_wanted(name)
    native = _with_description(estimators.from_object(estimator), spec.description())
    make = partial(estimators.object_in, estimator, native)
    return EstimatorOrigin(name, native.info.task, make, native.info.format, estimator=estimator)


def _from_path(path: Path, spec: ModelSpec) -> list[Origin]:
    if spec.revision:
        raise InputError(f"{path} is local, so it has no revisions.", "Leave out --revision.")
    if spec.file:
        if not path.is_dir():
            raise _file_not_wanted(path)
        folder, name = path.absolute(), path.resolve().name
        names = [own.relative_to(folder).as_posix() for own in folder.rglob("*.onnx")]
        file = onnx_repositories.chosen_file(str(path), names, spec.file)
        source = Source(name=f"{name}/{file}")
        read = partial(onnx_repositories.from_folder, folder, file, name, source)
        return [_from_onnx(name, read, spec)]
    if (path / CHOICES_FILE).is_file() and any(path.glob(f"*/{INFO_FILE}")):
        chosen = read_choices(path).choose(detect())
        # An image's entry point has said so already.
        if not in_image():
            progress.note(str(chosen))
        return [
            replace(own, chosen=chosen) for own in _from_path(path / chosen.choice.folder, spec)
        ]
    is_zip = path.suffix.lower() == ".zip" and path.is_file()
    if holds_a_bundle(path) if is_zip else path.name == INFO_FILE or (path / INFO_FILE).exists():
        bundle = from_zip(path) if is_zip else open_bundle(path.parent if path.is_file() else path)
        if bundle.info.is_pickled and not spec.trust_pickle:
            raise _untrusted_pickle(path)
        if bundle.info.processor and not spec.trust_code:
            raise untrusted_code(path)
        return [origin_of(_with_description(bundle, spec.description()))]
    if path.is_dir() and (kind := kind_in(path)):
        bundle = engine_files.from_folder(path, kind)
        return [origin_of(_with_description(bundle, spec.description()))]
    if gguf := engine_files.gguf_at(path):
        return [_from_gguf(gguf, Source(name=gguf.name), spec)]
    files = models_at(unpacked(path) if is_zip else path, path)
    if len(files) == 1:
        if files[0].is_pickled and not spec.trust_pickle:
            raise _untrusted_pickle(path if is_zip else files[0].path)
        return [_from_files(files, spec)]
    if len({(file.variant, file.format) for file in files}) < len(files):
        return [replace(_from_files([file], spec), name=file.name) for file in files]
    variants = sorted({file.variant for file in files}, key=lambda name: (name != "float", name))
    name = path.resolve().stem
    origins = {
        v: replace(_from_files([f for f in files if f.variant == v], spec), name=name)
        for v in variants
    }
    return [replace(origins.pop(variants[0]), supplied=origins)]


def _from_files(files: Sequence[ModelFile], spec: ModelSpec) -> Origin:
    """Return the origin of one variant of a model, which may be there in several formats."""
    first = min(files, key=lambda file: (file.kind != "checkpoint", file.kind != "onnx"))
    description = spec.description()
    if first.kind == "checkpoint":
        name = first.path.resolve().name
        if checkpoint := engine_checkpoints.in_folder(first.path, Source(name=name)):
            return _for_engines(checkpoint, spec)
        export = partial(checkpoints.from_folder, first.path, Source(name=name), _task_named(spec))
        return _exportable(name, None, export, spec)

    @cache
    def native(file: ModelFile) -> Bundle:
        if file.is_pickled and not spec.trust_pickle:
            raise _untrusted_pickle(file.path)
        if file.kind in LIBRARY_NAMES:
            return _with_description(imported_estimator(file, spec.trust_pickle), description)
        return imported(file, description, spec.trust_pickle)

    def make(wanted: str) -> Bundle:
        return converted(native(next((f for f in files if f.format == wanted), first)), wanted)

    # The variant of a single ONNX file is known only once it has been read.
    variant = "float" if first.kind == "onnx" and not first.name else first.variant
    task = description.identity().get("task")
    return _origin_type(first.format)(first.path.stem, task, make, first.format, variant)


def _with_description(bundle: Bundle, description: Description) -> Bundle:
    given = description.identity()
    given.pop("has_array_inputs", None)
    if given.get("task") == bundle.info.task:
        given.pop("task", None)
    if not given:
        return bundle

    # What was measured with other preprocessing or labels no longer holds. The default prompt only
    # says which kind of text is coming, so the tuned settings still do.
    tuning = bundle.info.tuning if given.keys() == {"prompt"} else None

    def make(folder: Path) -> Bundle:
        bundle.copy_files(folder)
        info = bundle.info.model_copy(update={"accuracy": None, "tuning": tuning})
        described = seal(folder, apply_description(folder, info, description))
        check_description(described)
        return described

    label = f"{bundle.info.name} {bundle.info.variant}"
    kept = [tuning.model_dump(mode="json")] if tuning else []
    return stored(label, ["describe", bundle.checksum, given, *kept], make)
