"""Converting Hugging Face checkpoints for the engines. Each result is checked, and then stored."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from toolkit.backends import BACKENDS, default_backend
from toolkit.bundle import Bundle, Quantization, Source
from toolkit.bundle.generation import ModelKind
from toolkit.convert.engines.conversion import Weights
from toolkit.convert.engines.converters import CONVERTERS
from toolkit.convert.torch.request import ExportRequest
from toolkit.errors import InputError, SystemFault
from toolkit.execution.process import ProcessWorker
from toolkit.execution.ready import ready_environment, run_job
from toolkit.files import file_digest, value_digest
from toolkit.models.sources import hub
from toolkit.models.sources.checkpoints import EXPORT_TOLERANCE, task_of_checkpoint
from toolkit.models.sources.manifests import Entry
from toolkit.models.store import making_models, stored

# Raise this when the same checkpoint would give another Bundle, so that stores rebuild theirs.
ENGINE_VERSION = 2
# A quantized model whose outputs are this share of their spread from float's is nonsense.
_QUANTIZED_TOLERANCE = 1.0
_PATTERNS = (*hub.CHECKPOINT_PATTERNS, "*.jinja")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that an engine can run. Its weights are fetched only when they are needed."""

    name: str
    task: str
    kind: ModelKind
    source: Source
    fetch: Callable[[], Path]
    checksums: Callable[[], Mapping[str, str]]
    # As config.json names its architecture.
    model_type: str | None


def in_folder(folder: Path, source: Source) -> Checkpoint | None:
    """Return the checkpoint in a folder, if its config.json names a model for an engine."""
    return _identified(folder, source, lambda: folder)


def on_hub(snapshot: hub.Snapshot) -> Checkpoint | None:
    folder = snapshot.fetch(snapshot.matching(["config.json"]))
    # An embedding model may have a language model's architecture.
    if "modules.json" in snapshot.files:
        snapshot.fetch(["modules.json"])
    settings = (*hub.SETTINGS_PATTERNS, "*.jinja", *hub.WEIGHTS_PATTERNS)
    source = Source(name=snapshot.repository, revision=snapshot.commit)
    return _identified(folder, source, lambda: snapshot.fetch(snapshot.matching(settings)))


def of_entry(entry: Entry, weights: Path | None) -> Checkpoint | None:
    source = Source(name=str(entry.source), revision=entry.revision, license=entry.license)
    if entry.architecture:
        return None
    if weights:
        found = in_folder(weights, Source(name=weights.name))
    elif not entry.files:
        found = on_hub(hub.find_snapshot(source.name, entry.revision))
    elif entry.generates:

        def fetch() -> Path:
            return hub.download_pinned(source.name, str(entry.revision), entry.files)

        return Checkpoint(
            entry.name,
            str(entry.task),
            entry.generates,
            source,
            fetch,
            lambda: entry.files,
            entry.model_type,
        )
    else:
        return None
    return found and replace(found, name=entry.name, task=entry.task or found.task)


def _identified(folder: Path, source: Source, fetch: Callable[[], Path]) -> Checkpoint | None:
    try:
        task = task_of_checkpoint(folder, source.name, None)
    except InputError:
        # The export reports what is wrong with it.
        return None
    assert task.head
    config = json.loads((folder / "config.json").read_bytes())
    if not (kind := task.head.engine_kind(config)):
        return None

    @cache
    def checksums() -> dict[str, str]:
        files = {path for pattern in _PATTERNS for path in fetch().glob(pattern)}
        return {path.name: file_digest(path) for path in sorted(files)}

    name = source.name.rsplit("/", 1)[-1]
    return Checkpoint(name, task.name, kind, source, fetch, checksums, config.get("model_type"))


def converted(
    checkpoint: Checkpoint, model_format: str, method: str | None = None, calibration: str = ""
) -> Bundle:
    """Return a checkpoint in an engine's format, in float or by one of its converter's recipes."""
    converter = CONVERTERS[model_format]
    weights = replace(converter.recipes[method], calibration=calibration) if method else Weights()
    recipe = {"step": weights.variant, "method": method}
    recipe |= {"calibration": value_digest(calibration)} if calibration else {}
    name, backend = checkpoint.name, default_backend(model_format)
    request = ExportRequest(name, checkpoint.task, checkpoint.source, model_format)
    parent = value_digest(checkpoint.checksums())

    def make(folder: Path) -> Bundle:
        with making_models():
            from toolkit.convert.engines.checkpoints import convert, import_paths
            from toolkit.convert.engines.jobs import run_references

        with ProcessWorker(ready_environment(backend), 1) as worker:
            engine = worker.send(import_paths).result()
        job = (
            checkpoint.fetch(),
            folder,
            request,
            checkpoint.kind,
            weights,
            engine,
            converter.tools(),
        )
        title = f"Converting {name} to {weights.variant} for {backend.name}"
        info = run_job(title, BACKENDS["torch"], convert, *job).info
        words = f"{method}, calibrated" if calibration else str(method)
        quantized = {"quantization": Quantization(recipe=words), "recipe": (recipe,)}
        info = info.model_copy(update={"parent": parent, **(quantized if method else {})})
        title = "Checking the conversion against the source model"
        bundle, found = run_job(title, backend, run_references, Bundle(folder, info))
        if not found <= (tolerance := _QUANTIZED_TOLERANCE if method else EXPORT_TOLERANCE):
            raise SystemFault(
                f"{backend.name} computes {name} wrongly in {weights.variant}: it differs from the "
                f"source model by {found:.2g} of the outputs' spread, and the tolerance is "
                f"{tolerance}.",
                "Try another --backend or --variant.",
            )
        return bundle

    key = ["engine", ENGINE_VERSION, backend.build.packages, name, checkpoint.task, recipe, parent]
    label = f"{name} {weights.variant} {model_format}"
    return stored(label, [*key, checkpoint.source.model_dump()], make)
