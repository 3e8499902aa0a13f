"""Rewriting a Bundle for older runtimes, which is what `get --opset` does."""

from pathlib import Path

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.models.store import making_models, stored

# Raise this when the same Bundle would give another, so that stores rebuild theirs.
DOWNGRADE_VERSION = 1
# int8 needs this one, for a scale in each channel.
LOWEST_OPSET = 13


def check_opset(opset: int, model_format: str | None) -> None:
    """Refuse an --opset that no model can have, before any work is done."""
    if type(opset) is not int or opset < LOWEST_OPSET:
        raise InputError(
            f"--opset cannot be {opset!r}.",
            f"Give a whole number. The lowest that toolkit writes is --opset {LOWEST_OPSET}.",
        )
    if model_format not in (None, "onnx"):
        raise InputError(
            f"--opset is for the onnx format, not for {model_format}.", "Leave one of them out."
        )


def in_opset(bundle: Bundle, opset: int) -> Bundle:
    """Return the Bundle with each of its ONNX graphs in `opset`, unless it is in a lower one."""
    with making_models():
        from toolkit.convert.onnx.jobs import write_in_opset
        from toolkit.graph.requirements import first_release_with, is_within, requirement_of

    def make(folder: Path) -> Bundle:
        title = f"Writing {info.name} in opset {opset}"
        return run_job(title, BACKENDS["onnxruntime"], write_in_opset, bundle, folder, opset)

    info, result = bundle.info, bundle
    if not all(is_within(bundle.path / name, opset) for name in info.onnx_files):
        key = ["opset", DOWNGRADE_VERSION, bundle.checksum, opset]
        result = stored(f"{info.name} {info.variant} opset {opset}", key, make)
        if info.tuning:
            progress.warn(
                f"The settings that `tune` chose for {info.name} were measured on another graph, "
                "so they are left out."
            )
    found = requirement_of(result.path / name for name in info.onnx_files)
    if found.is_newer_than(usual := first_release_with("ai.onnx", opset)):
        progress.warn(
            f"ONNX Runtime has opset {opset} from {usual} on, but {info.name} needs "
            f"{found.release}, the first to have {found.cause}."
        )
    return result
