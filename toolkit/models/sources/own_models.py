"""Importing a user's model file as a Bundle in the same format."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from toolkit.backends import BACKENDS
from toolkit.builds.environments import add_on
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
    """Return the stored Bundle of a neural network's file, importing it if need be."""
    with making_models():
        from toolkit.convert.onnx.jobs import import_onnx
        from toolkit.convert.tensorflow.importer import import_tensorflow
        from toolkit.convert.tensorflow.keras_files import KERAS_SUFFIXES, missing_keras
        from toolkit.convert.tflite.importer import import_tflite
        from toolkit.convert.torch.importer import import_torch
        from toolkit.graph.onnx_files import external_files

    path, title = file.path, f"Reading {file.path.name}"

    def make(folder: Path) -> Bundle:
        arguments = path, folder, description, file.variant
        if file.kind == "onnx":
            bundle = run_job(title, BACKENDS["onnxruntime"], import_onnx, *arguments)
        elif file.kind == "tensorflow":
            backend, keras_2 = BACKENDS["tensorflow"], None
            is_keras = path.suffix.lower() in KERAS_SUFFIXES
            if is_keras and (missing := run_job(title, backend, missing_keras, path)):
                keras_2 = add_on(backend.build, missing)
            bundle = run_job(title, backend, import_tensorflow, *arguments, trusted, keras_2)
        elif file.kind == "tflite":
            bundle = run_job(title, BACKENDS["litert"], import_tflite, *arguments)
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


def imported_estimator(file: ModelFile, trusted: bool) -> Bundle:
    """Return the stored Bundle of an estimator's or a booster's file, importing it if need be."""
    from toolkit.convert.sklearn.jobs import import_booster, import_estimator

    path, made = file.path, []

    def make(folder: Path) -> Bundle:
        if path.suffix.lower() == ".skops":
            # Opening it checks that it is intact, and within the limits on size.
            with opened_zip(path):
                pass
        title, backend = f"Reading {path.name}", BACKENDS[file.format]
        job = path, folder, Source(name=path.name)
        if file.kind == "sklearn":
            made.append(run_job(title, backend, import_estimator, *job, trusted, file.format))
        else:
            made.append(run_job(title, backend, import_booster, *job, file.format))
        return made[0]

    key = [file.format, CONVERSION_VERSION, path.name, file_digest(path), trusted]
    bundle = stored(path.stem, key, make)
    # A stored Bundle is not reused if it depends on the user's code, which may have changed.
    is_stale = bundle.info.table and bundle.info.table.has_own_code and not made
    return stored_by_content(path.stem, make) if is_stale else bundle
