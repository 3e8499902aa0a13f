"""Importing a user's model file as a Bundle in the same format."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from toolkit.backends import BACKENDS
from toolkit.bundle import TORCHSCRIPT, Bundle, Source
from toolkit.convert.describe import Description, check_description
from toolkit.execution.ready import run_job
from toolkit.files import file_digest
from toolkit.models.conversions import CONVERSION_VERSION
from toolkit.models.sources.checkpoints import EXPORT_VERSION
from toolkit.models.sources.model_files import ModelFile
from toolkit.models.sources.zips import opened_zip
from toolkit.models.store import making_models, stored, stored_by_content


class Amendment(NamedTuple):
    """A change to a Bundle that has just been imported, and what identifies it in the store."""

    key: object
    apply: Callable[[Bundle], Bundle]


def imported(
    file: ModelFile, description: Description, trusted: bool, amendment: Amendment | None = None
) -> Bundle:
    """Return the stored Bundle of an ONNX, TensorFlow or torch file, importing it if need be."""
    with making_models():
        from toolkit.convert.onnx.jobs import import_onnx
        from toolkit.convert.tensorflow.importer import import_tensorflow
        from toolkit.convert.torch.importer import import_torch
        from toolkit.graph.onnx_files import external_files

    path, title = file.path, f"Reading {file.path.name}"

    def make(folder: Path) -> Bundle:
        arguments = path, folder, description, file.variant
        if file.kind == "onnx":
            bundle = run_job(title, BACKENDS["onnxruntime"], import_onnx, *arguments)
        elif file.kind == "tensorflow":
            bundle = run_job(title, BACKENDS["tensorflow"], import_tensorflow, *arguments, trusted)
        else:
            is_script = file.kind == TORCHSCRIPT
            bundle = run_job(title, BACKENDS["torch"], import_torch, *arguments, is_script)
        bundle = amendment.apply(bundle) if amendment else bundle
        check_description(bundle)
        return bundle

    parts = file.files() + (external_files(path) if file.kind == "onnx" else [])
    key = [file.kind, EXPORT_VERSION, CONVERSION_VERSION, path.name, file.name, trusted]
    if amendment:
        key.append(amendment.key)
    return stored(path.stem, [*key, list(map(file_digest, parts)), description.identity()], make)


def imported_estimator(path: Path, trusted: bool) -> Bundle:
    """Return the stored Bundle of a scikit-learn file, importing it if need be."""
    from toolkit.convert.sklearn.jobs import import_estimator

    made = []

    def make(folder: Path) -> Bundle:
        if path.suffix.lower() == ".skops":
            # Opening it checks that it is intact, and within the limits on size.
            with opened_zip(path):
                pass
        job = path, folder, Source(name=path.name), trusted
        made.append(run_job(f"Reading {path.name}", BACKENDS["sklearn"], import_estimator, *job))
        return made[0]

    key = ["sklearn", CONVERSION_VERSION, path.name, file_digest(path), trusted]
    bundle = stored(path.stem, key, make)
    # A stored Bundle is not reused if it depends on the user's code, which may have changed.
    is_stale = bundle.info.table and bundle.info.table.has_own_code and not made
    return stored_by_content(path.stem, make) if is_stale else bundle
