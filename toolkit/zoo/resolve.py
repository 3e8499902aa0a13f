"""What a MODEL argument names, and its Bundle as it comes, before any change of variant."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from toolkit.backends import BACKENDS, Backend, backend_named, default_backend
from toolkit.bundle import INFO_FILE, Bundle, BundleInfo, Source, open_bundle, seal
from toolkit.errors import InputError, suggest
from toolkit.files import file_digest
from toolkit.optimize.describe import Description, apply_description, check_description
from toolkit.runners.ready import run_job
from toolkit.tasks import TASKS, Task, task_of
from toolkit.zoo import checkpoints
from toolkit.zoo.archives import from_zip
from toolkit.zoo.manifests import entries, entry_for
from toolkit.zoo.store import making_models, stored

ModelName = str | os.PathLike[str]

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")
_FILE_SUFFIXES = (".onnx", ".zip", ".json")


@dataclass(frozen=True)
class ModelOptions(Description):
    """Everything, beside its name, that says which model is meant and what it is."""

    revision: str | None = None
    trust_pickle: bool = False

    def description(self) -> Description:
        return Description(**{name: getattr(self, name) for name in vars(Description())})

    def for_baseline(self, model: ModelName) -> "ModelOptions":
        """A bare ONNX baseline needs describing as the model was. Any other describes itself."""
        if Path(model).suffix.lower() == ".onnx":
            return self
        return ModelOptions(trust_pickle=self.trust_pickle)


@dataclass(frozen=True)
class Origin:
    """Where a model comes from. Finding that out is quick; `bundle` may take minutes."""

    name: str
    task: str | None
    make: Callable[[str], Bundle]
    # The one format of a model that comes as a file; None if it can be exported to any.
    format: str | None = None
    # Of a model that comes as a Bundle.
    info: BundleInfo | None = None
    _made: dict[str, Bundle] = field(default_factory=dict)

    def backend(self, name: str | None, variants: Collection[str | None]) -> Backend:
        """The one named; by default one that runs these variants, or the model's own."""
        if name:
            return backend_named(name)
        info = self.info
        wanted = list(filter(None, variants)) or ([info.variant] if info else [])
        tuned = info.tuning.backend if info and info.tuning else None
        return default_backend(self.format or "onnx", wanted, tuned)

    def task_type(self) -> type[Task]:
        """Known without an export where possible, so that bad data is reported before one."""
        return TASKS.get(self.task or "") or type(task_of(self.bundle()))

    def bundle(self, model_format: str | None = None) -> Bundle:
        wanted = model_format or self.format or "onnx"
        if self.format not in (None, wanted):
            raise InputError(
                f"{self.name} is in the {self.format} format, and cannot be turned into {wanted}.",
                "Use a backend for that format, or the checkpoint that it was exported from.",
            )
        if wanted not in self._made:
            self._made[wanted] = self.make(wanted)
        return self._made[wanted]


def resolve(model: ModelName, options: ModelOptions) -> Origin:
    """A zoo name, else a local model or Bundle, else a Hugging Face id."""
    text, description = os.fspath(model), options.description()
    given = description.identity()
    path = Path(text).expanduser()
    is_name = isinstance(model, str)
    is_local = bool(text) and os.path.exists(path)  # noqa: PTH110  (it never raises)

    entry = entries().get(text) if is_name else None
    if entry and options.revision not in (None, entry.revision):
        text, entry, is_local = entry.source, None, False
    elif entry is None and is_name and not is_local:
        entry = entry_for(text, options.revision)

    if is_local and not entry and options.revision:
        raise InputError(f"{text} is local, so it has no revisions.", "Leave out --revision.")

    task, model_format, info = None, None, None
    make: Callable[[str], Bundle]
    wanted = given.get("task")
    if entry:
        name, task, make = entry.name, entry.task, partial(checkpoints.from_entry, entry, wanted)
    elif not is_local:
        if not is_name or not _HUB_ID.fullmatch(text) or text.endswith(_FILE_SUFFIXES):
            raise _unknown(text)
        name, make = text, partial(checkpoints.from_hub, text, options.revision, wanted)
    elif path.suffix.lower() == ".zip" or path.name == INFO_FILE or (path / INFO_FILE).exists():
        bundle = _local_bundle(path, options.trust_pickle)
        info = bundle.info
        name, task, model_format = info.name, info.task, info.format
        make = lambda _: bundle  # noqa: E731
    elif file := _onnx_file(path):
        return Origin(file.stem, given.get("task"), lambda _: _imported(file, description), "onnx")
    else:
        name = path.resolve().name
        make = partial(checkpoints.from_folder, path.absolute(), Source(name=name), wanted)
    task = given.get("task", task)
    return Origin(name, task, lambda f: _described(make(f), description), model_format, info)


def _unknown(text: str) -> InputError:
    if "/" in text or text.endswith(_FILE_SUFFIXES):
        return InputError(f"There is no file or folder {text}.", "Check the path.")
    return InputError(
        f"There is no model named {text!r}.",
        f"{suggest(text, entries())} `toolkit list` shows the zoo; a path or a Hugging Face id "
        "(owner/name) works too.",
    )


def _local_bundle(path: Path, trust_pickle: bool) -> Bundle:
    if path.is_file() and path.name != INFO_FILE:
        bundle = from_zip(path)
    else:
        bundle = open_bundle(path.parent if path.is_file() else path)
    if bundle.info.format != "onnx" and not trust_pickle:
        raise InputError(
            f"{path} holds a {bundle.info.format} program, and loading one can run any code.",
            "Add --trust-pickle if you trust where it came from.",
        )
    return bundle


def _onnx_file(path: Path) -> Path | None:
    """The ONNX model at `path`; None if that is a Hugging Face folder."""
    if path.is_file() and path.suffix.lower() == ".onnx":
        return path.absolute()
    if path.is_dir():
        found = sorted(path.glob("*.onnx"))
        if (path / "config.json").is_file() and (not found or any(path.glob("*.safetensors"))):
            return None
        if len(found) == 1:
            return found[0].absolute()
    raise InputError(
        f"{path} is not a model that toolkit can read.",
        "Give one .onnx file, a Bundle (a folder or a .zip), or a Hugging Face model folder.",
    )


def _imported(file: Path, description: Description) -> Bundle:
    with making_models():
        from toolkit.optimize.import_onnx import import_onnx
        from toolkit.optimize.onnx_files import external_files

    def make(folder: Path) -> Bundle:
        title = f"Reading {file.name}"
        bundle = run_job(title, BACKENDS["onnxruntime"], import_onnx, file, folder, description)
        check_description(bundle)
        return bundle

    checksums = [file_digest(part) for part in (file, *external_files(file))]
    return stored(
        file.stem,
        ["onnx", checkpoints.EXPORT_VERSION, file.name, checksums, description.identity()],
        make,
    )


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
