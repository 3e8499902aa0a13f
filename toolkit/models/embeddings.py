"""Cutting an image model down to its embedding."""

from pathlib import Path

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle
from toolkit.errors import Unsupported
from toolkit.execution.ready import run_job
from toolkit.models.store import making_models, stored
from toolkit.tasks import task_of

_TASK = "image-feature-extraction"
# A model with so many outputs and no labels is taken for one of ImageNet's classifiers.
_IMAGENET_WIDTHS = (1000, 1001)


def without_head(bundle: Bundle) -> Bundle:
    """Remove the last layer of a classifier that is asked for embeddings. Other models stay."""
    info, output = bundle.info, bundle.info.main_output
    if info.task != _TASK or info.processor or info.output_name:
        return bundle
    has_classes = bundle.labels() or output.name == "logits" or output.name in info.activations
    if not (has_classes or output.fixed(-1) in _IMAGENET_WIDTHS):
        return bundle
    if info.format != "onnx":
        raise Unsupported(
            f"{info.name} gives its features only as ONNX.", "Use --backend onnxruntime."
        )
    progress.note(f"{info.name} is a classifier, so its embedding is what its last layer reads.")
    return _cut(bundle, None)


def for_tuning(bundle: Bundle) -> Bundle:
    """Drop the outputs that its task can do without, as they would stand in the way of pruning."""
    names = task_of(bundle).outputs_to_tune()
    return _cut(bundle, names) if names and bundle.info.format == "onnx" else bundle


def _cut(bundle: Bundle, names: list[str] | None) -> Bundle:
    def make(folder: Path) -> Bundle:
        with making_models():
            from toolkit.convert.onnx.jobs import keep_embedding

        title = f"Cutting {bundle.info.name} down to its embedding"
        return run_job(title, BACKENDS["onnxruntime"], keep_embedding, bundle, folder, names)

    return stored(f"{bundle.info.name} embedding", ["embedding", bundle.checksum, names], make)
