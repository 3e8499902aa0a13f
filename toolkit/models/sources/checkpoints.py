"""Hugging Face checkpoints, from the zoo, the Hub or a folder -> float Bundles."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from toolkit.backends import BACKENDS, default_backend
from toolkit.backends.checks.loading import reference_deviation
from toolkit.bundle import Bundle, Source
from toolkit.convert.torch.pooling import POOLING_PATTERN
from toolkit.data import read_class_names
from toolkit.errors import InputError, SystemFault
from toolkit.execution.ready import run_job
from toolkit.files import file_digest
from toolkit.models.sources import hub
from toolkit.models.sources.manifests import Entry, entry_for
from toolkit.models.store import making_models, stored

# Raise this when the same checkpoint would give another Bundle, so that stores rebuild theirs.
EXPORT_VERSION = 3
EXPORT_TOLERANCE = 1e-3

_FEATURES = "feature-extraction"
# The tasks that each head can do, its own first. Any text model has features.
_HEADS = {
    "ForImageClassification": ("image-classification",),
    "ForSequenceClassification": ("text-classification", "zero-shot-classification", _FEATURES),
    "ForQuestionAnswering": ("question-answering", _FEATURES),
    "ForTokenClassification": ("token-classification", _FEATURES),
    "ForMaskedLM": (_FEATURES,),
    "ForPreTraining": (_FEATURES,),
    "Model": (_FEATURES,),
}


def from_entry(entry: Entry, wanted: str | None, weights: Path | None, model_format: str) -> Bundle:
    """`weights` take the place of the entry's own."""
    origin = Source(name=str(entry.source), revision=entry.revision, license=entry.license)
    source = Source(name=weights.name) if weights else origin

    def fetch() -> Path:
        return hub.download_pinned(origin.name, str(entry.revision), entry.files)

    if entry.architecture:
        _exported_task(entry.name, (str(entry.task),), wanted)
        return _from_network(entry, source, weights or fetch, model_format)
    if weights:
        return from_folder(weights, source, wanted or entry.task, model_format, entry.name)
    if not entry.files:
        return from_hub(origin.name, entry.revision, wanted or entry.task, model_format, entry)
    tasks = min((own for own in _HEADS.values() if entry.task in own), key=len, default=())
    task = _exported_task(entry.name, (str(entry.task), *tasks), wanted)
    return _exported(entry.name, task, source, entry.files, fetch, model_format)


def _from_network(
    entry: Entry, source: Source, weights: Path | Callable[[], Path], model_format: str
) -> Bundle:
    assert entry.image and entry.task and entry.architecture
    job = entry.name, entry.task, source, model_format, entry.architecture, entry.image

    def export(folder: Path, title: str) -> Bundle:
        from toolkit.convert.torch.export import export_network

        file = weights if isinstance(weights, Path) else weights() / next(iter(entry.files))
        names = imagenet_names() if entry.task == "image-classification" else ()
        return run_job(title, BACKENDS["torch"], export_network, file, folder, *job, names)

    checksums = file_digest(weights) if isinstance(weights, Path) else entry.files
    recipe = [source.model_dump(), checksums, entry.architecture, entry.image.model_dump()]
    return _checked_export(entry.name, recipe, export, model_format)


def imagenet_names() -> tuple[str, ...]:
    """As the zoo's ResNet-50 has them."""
    entry = entry_for("microsoft/resnet-50", None)
    assert entry and entry.source and entry.revision
    pinned = {"config.json": entry.files["config.json"]}
    return read_class_names(
        hub.download_pinned(entry.source, entry.revision, pinned) / "config.json"
    )


def from_hub(
    repository: str,
    revision: str | None,
    wanted: str | None,
    model_format: str,
    entry: Entry | None = None,
) -> Bundle:
    # Refuse a model of another kind before fetching its weights.
    config = hub.download_checkpoint(repository, revision, ("config.json",))
    task = _task_of(config, repository, wanted)
    folder = hub.download_checkpoint(repository, revision, hub.CHECKPOINT_PATTERNS)
    if task == _FEATURES and (folder / "modules.json").exists():
        hub.download_checkpoint(repository, revision, (POOLING_PATTERN,))
    source = Source(name=repository, revision=folder.name, license=entry.license if entry else None)
    return from_folder(folder, source, wanted, model_format, entry.name if entry else None)


def from_folder(
    folder: Path, source: Source, wanted: str | None, model_format: str, name: str | None = None
) -> Bundle:
    task = _task_of(folder, source.name, wanted)
    patterns = (*hub.CHECKPOINT_PATTERNS, POOLING_PATTERN)
    files = {path for pattern in patterns for path in folder.glob(pattern)}
    if not any(path.suffix == ".safetensors" for path in files):
        raise InputError(
            f"{source.name} has no model.safetensors.",
            "Save it with transformers' save_pretrained; pickled weights are not loaded.",
        )
    checksums = {str(path.relative_to(folder)): file_digest(path) for path in files}
    name = name or source.name.rsplit("/", 1)[-1]
    return _exported(name, task, source, checksums, lambda: folder, model_format)


def _task_of(folder: Path, shown_name: str, wanted: str | None) -> str:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        architecture = str(config["architectures"][0])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{shown_name} has no config.json that names its architecture.",
            "Save it with transformers' save_pretrained, or export it to ONNX.",
        ) from None
    tasks = next((own for head, own in _HEADS.items() if architecture.endswith(head)), ())
    is_encoder = "vocab_size" in config and "LMHead" not in architecture
    if not tasks or (tasks == (_FEATURES,) and not is_encoder):
        raise InputError(
            f"{shown_name} is a {architecture}, which does none of toolkit's tasks.",
            "Export it to ONNX yourself, and give toolkit the .onnx file.",
        )
    return _exported_task(shown_name, tasks, wanted)


def _exported_task(name: str, tasks: tuple[str, ...], wanted: str | None) -> str:
    """Tasks that share a head share an export."""
    if wanted not in (None, *tasks):
        raise InputError(
            f"{name} is trained for {tasks[0]}, not for {wanted}.",
            f"Choose a model for {wanted}; `toolkit list` shows the zoo's.",
        )
    return _FEATURES if wanted == _FEATURES else tasks[0]


def _exported(
    name: str,
    task: str,
    source: Source,
    checksums: dict[str, str],
    fetch: Callable[[], Path],
    model_format: str,
) -> Bundle:
    def export(folder: Path, title: str) -> Bundle:
        from toolkit.convert.torch.export import export

        job = fetch(), folder, name, task, source, model_format
        return run_job(title, BACKENDS["torch"], export, *job)

    recipe = [source.model_dump(), checksums, *[task] * (task == _FEATURES)]
    return _checked_export(name, recipe, export, model_format)


def _checked_export(
    name: str, recipe: Sequence[object], export: Callable[[Path, str], Bundle], model_format: str
) -> Bundle:
    def make(folder: Path) -> Bundle:
        with making_models():
            from toolkit.compression.techniques import optimize_graph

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

    key = ["export", EXPORT_VERSION, model_format, name, *recipe]
    return stored(f"{name} float {model_format}", key, make)
