"""The jobs that make a Bundle of an ONNX file.

A command imports these to hand them to a worker. Only the worker pays for importing onnx-ir.
"""

from pathlib import Path

from toolkit.bundle import Bundle
from toolkit.convert.describe import Description


def import_onnx(path: Path, folder: Path, description: Description, variant: str) -> Bundle:
    """Make a Bundle in `folder` of a user's ONNX file."""
    from toolkit.convert.onnx.importer import bundle_from_file
    from toolkit.graph.requirements import state_requirement

    return state_requirement(bundle_from_file(path, folder, description, variant))


def adopt_onnx(native: Bundle, converted: Path, folder: Path) -> Bundle:
    """Make a Bundle of what a framework's converter wrote, if it matches the original's outputs."""
    from toolkit.convert.onnx.importer import bundle_from_conversion
    from toolkit.graph.requirements import state_requirement

    return state_requirement(bundle_from_conversion(native, converted, folder))


def write_in_opset(source: Bundle, folder: Path, version: int) -> Bundle:
    """Make a Bundle in `folder` that has `source`'s ONNX graphs in an older opset."""
    from toolkit.convert.onnx.older_opset import bundle_in_opset

    return bundle_in_opset(source, folder, version)


def keep_embedding(source: Bundle, folder: Path, names: list[str] | None) -> Bundle:
    """Make a Bundle in `folder` that has only these outputs, or else lacks its last layer."""
    from toolkit.convert.onnx.embeddings import bundle_with_outputs, bundle_without_head
    from toolkit.graph.requirements import state_requirement

    made = (
        bundle_with_outputs(source, folder, names) if names else bundle_without_head(source, folder)
    )
    return state_requirement(made)
