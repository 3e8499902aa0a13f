"""Exporting Hugging Face checkpoints from the zoo, the Hub or a folder as float Bundles."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from toolkit.backends import BACKENDS, default_backend
from toolkit.backends.checks.loading import reference_deviation
from toolkit.backends.torch import TIMM_PACKAGES
from toolkit.builds.environments import add_on
from toolkit.bundle import Bundle, Source
from toolkit.convert.torch.request import ExportRequest
from toolkit.data import read_class_names
from toolkit.errors import InputError, SystemFault
from toolkit.execution.ready import run_job
from toolkit.files import file_digest
from toolkit.models.sources import hub
from toolkit.models.sources.manifests import Entry, entry_for
from toolkit.models.store import making_models, stored
from toolkit.tasks import TASKS, Task, task_name
from toolkit.tasks.common.classifier import Classifier

# Raise this when the same checkpoint would give another Bundle, so that stores rebuild theirs.
EXPORT_VERSION = 4
EXPORT_TOLERANCE = 1e-3


def from_entry(entry: Entry, wanted: str | None, weights: Path | None, model_format: str) -> Bundle:
    """Export a zoo entry for the task `wanted`. `weights` take the place of the entry's own."""
    origin = Source(name=str(entry.source), revision=entry.revision, license=entry.license)
    source = Source(name=weights.name) if weights else origin

    def fetch() -> Path:
        return hub.download_pinned(origin.name, str(entry.revision), entry.files)

    if weights and not entry.architecture:
        return from_folder(weights, source, wanted or entry.task, model_format, entry.name)
    if not (entry.files or entry.architecture):
        snapshot = hub.find_snapshot(origin.name, entry.revision)
        return from_hub(snapshot, wanted or entry.task, model_format, entry)
    task = _task_to_export(entry.name, TASKS[task_name(str(entry.task))], wanted)
    request = ExportRequest(entry.name, task.name, source, model_format)
    if entry.architecture:
        return _export_network(entry, request, weights or fetch)
    return _export_checkpoint(request, entry.files, fetch)


def _export_network(
    entry: Entry, request: ExportRequest, weights: Path | Callable[[], Path]
) -> Bundle:
    architecture, image = entry.architecture, entry.image
    assert architecture and image

    def run_export(folder: Path, title: str) -> Bundle:
        from toolkit.convert.torch.export import export_network

        file = weights if isinstance(weights, Path) else weights() / next(iter(entry.files))
        labels = imagenet_names() if issubclass(TASKS[request.task], Classifier) else ()
        job = file, folder, request, architecture, image, labels
        return run_job(title, BACKENDS["torch"], export_network, *job)

    checksums = file_digest(weights) if isinstance(weights, Path) else entry.files
    return _stored_export(request, [checksums, architecture, image.model_dump()], run_export)


def imagenet_names() -> tuple[str, ...]:
    """Return the names of ImageNet's classes, from the config of the zoo's ResNet-50."""
    entry = entry_for("microsoft/resnet-50", None)
    assert entry and entry.source and entry.revision
    pinned = {"config.json": entry.files["config.json"]}
    return read_class_names(
        hub.download_pinned(entry.source, entry.revision, pinned) / "config.json"
    )


def from_hub(
    snapshot: hub.Snapshot, wanted: str | None, model_format: str, entry: Entry | None = None
) -> Bundle:
    """Download a checkpoint from the Hub, and export it for the task `wanted`."""
    # Refuse a model of another kind before fetching its weights.
    folder, name = snapshot.fetch(snapshot.matching(["config.json"])), snapshot.repository
    head = task_of_checkpoint(folder, name, wanted).head
    assert head
    snapshot.fetch(snapshot.matching(hub.SETTINGS_PATTERNS))
    snapshot.fetch(snapshot.matching([*head.files_to_fetch(folder), *hub.WEIGHTS_PATTERNS]))
    source = Source(name=name, revision=snapshot.commit, license=entry.license if entry else None)
    return from_folder(folder, source, wanted, model_format, entry.name if entry else None)


def from_folder(
    folder: Path, source: Source, wanted: str | None, model_format: str, name: str | None = None
) -> Bundle:
    """Export the checkpoint in a folder for the task `wanted`."""
    task = task_of_checkpoint(folder, source.name, wanted)
    assert task.head
    patterns = (*hub.CHECKPOINT_PATTERNS, *task.head.extra_files)
    files = {path for pattern in patterns for path in folder.glob(pattern)}
    if not any(path.suffix == ".safetensors" for path in files):
        raise InputError(
            f"{source.name} has no model.safetensors.",
            "Save it with transformers' save_pretrained; pickled weights are not loaded.",
        )
    checksums = {str(path.relative_to(folder)): file_digest(path) for path in files}
    name = name or source.name.rsplit("/", 1)[-1]
    request = ExportRequest(name, task.name, source, model_format)
    return _export_checkpoint(request, checksums, lambda: folder)


def task_of_checkpoint(folder: Path, shown_name: str, wanted: str | None) -> type[Task]:
    """Return the task to export a checkpoint as, going by the architecture in its config."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        architecture = _architecture(config)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{shown_name} has no config.json that names its architecture.",
            "Save it with transformers' save_pretrained, or export it to ONNX.",
        ) from None
    # The task that was asked for comes first, if a plug-in adds it.
    names = [wanted, *TASKS] if wanted and wanted not in TASKS.built_in else TASKS
    for task in (TASKS[name] for name in names):
        if task.head and task.head.fits(folder, architecture, config):
            return _task_to_export(shown_name, task, wanted)
    raise InputError(
        f"{shown_name} is a {architecture}, which does none of toolkit's tasks.",
        "Export it to ONNX yourself, and give toolkit the .onnx file.",
    )


def _architecture(config: dict[str, Any]) -> str:
    if "architectures" in config or "pretrained_cfg" not in config:
        return str(config["architectures"][0])
    return "TimmWrapperForImageClassification" if config.get("num_classes") else "TimmWrapperModel"


def add_ons_for(checkpoint: Path) -> list[Path]:
    """Install timm if the model or its backbone is one of timm's, and return the folders."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    backbone = config.get("backbone_config") or {}
    is_timm = "pretrained_cfg" in config or "timm" in str(backbone.get("model_type"))
    # Detectors that were saved before they could have other backbones do not say whose theirs is.
    if not (is_timm or (config.get("backbone") and config.get("use_timm_backbone", not backbone))):
        return []
    return [add_on(BACKENDS["torch"].build, requirement) for requirement in TIMM_PACKAGES]


def _task_to_export(name: str, trained_for: type[Task], wanted: str | None) -> type[Task]:
    """Choose the task to export a model as. Tasks that share a head share an export."""
    task, head = TASKS[wanted or trained_for.name], trained_for.head
    if task is trained_for or (head and task.head is head):
        return trained_for
    if head and task.head and set(head.architectures) & set(task.head.other_architectures):
        return task
    raise trained_for_another(name, trained_for.name, str(wanted))


def trained_for_another(name: str, task: str, wanted: str) -> InputError:
    return InputError(
        f"{name} is trained for {task}, not for {wanted}.",
        f"Choose a model for {wanted}; `toolkit list` shows the zoo's.",
    )


def _export_checkpoint(
    request: ExportRequest, checksums: dict[str, str], fetch: Callable[[], Path]
) -> Bundle:
    def run_export(folder: Path, title: str) -> Bundle:
        from toolkit.convert.torch.export import export

        checkpoint = fetch()
        job = checkpoint, folder, request, add_ons_for(checkpoint)
        return run_job(title, BACKENDS["torch"], export, *job)

    head = TASKS[request.task].head
    version = [head.version] if head and head.version else []
    return _stored_export(request, [checksums, *version], run_export)


def _stored_export(
    request: ExportRequest, inputs: Sequence[object], export: Callable[[Path, str], Bundle]
) -> Bundle:
    """Return the export from the store, or make it and check it against the source model."""
    name, model_format = request.name, request.model_format

    def make(folder: Path) -> Bundle:
        with making_models():
            from toolkit.compression.jobs import optimize_graph

        bundle = export(folder, f"Exporting {name} to {model_format}")
        if model_format == "onnx":
            bundle = run_job(f"Optimizing {name}", BACKENDS["onnxruntime"], optimize_graph, bundle)
        backend = default_backend(bundle.info.format)
        title = "Checking the export against the source model"
        found = run_job(title, backend, reference_deviation, bundle, backend.name)
        if not found <= EXPORT_TOLERANCE:
            raise SystemFault(
                f"The export of {name} is wrong: at new shapes it differs from the source model by "
                f"{found:.2g} of the outputs' spread, and the tolerance is {EXPORT_TOLERANCE}.",
                "Export it to ONNX yourself, and give toolkit the .onnx file.",
            )
        return bundle

    key = ["export", EXPORT_VERSION, model_format, name, request.task, request.source.model_dump()]
    return stored(f"{name} float {model_format}", [*key, *inputs], make)
