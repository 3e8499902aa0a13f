"""A user's own file -> a Bundle in the format that it came in."""

from pathlib import Path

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


def imported(file: ModelFile, description: Description, trusted: bool) -> Bundle:
    with making_models():
        from toolkit.convert.onnx.jobs import import_onnx
        from toolkit.convert.tensorflow.importer import import_tensorflow
        from toolkit.convert.torch.importer import import_torch
        from toolkit.graph.onnx_files import external_files

    path, title = file.path, f"Reading {file.path.name}"

    def make(folder: Path) -> Bundle:
        given = path, folder, description, file.variant
        if file.kind == "onnx":
            bundle = run_job(title, BACKENDS["onnxruntime"], import_onnx, *given)
        elif file.kind == "tensorflow":
            bundle = run_job(title, BACKENDS["tensorflow"], import_tensorflow, *given, trusted)
        else:
            bundle = run_job(
                title, BACKENDS["torch"], import_torch, *given, file.kind == TORCHSCRIPT
            )
        check_description(bundle)
        return bundle

    parts = file.files() + (external_files(path) if file.kind == "onnx" else [])
    recipe = [file.kind, EXPORT_VERSION, CONVERSION_VERSION, path.name, file.name, trusted]
    return stored(path.stem, [*recipe, list(map(file_digest, parts)), description.identity()], make)


def imported_estimator(path: Path, trusted: bool) -> Bundle:
    from toolkit.convert.sklearn.jobs import import_estimator

    made = []

    def make(folder: Path) -> Bundle:
        if path.suffix.lower() == ".skops":
            with opened_zip(path):
                pass
        job = path, folder, Source(name=path.name), trusted
        made.append(run_job(f"Reading {path.name}", BACKENDS["sklearn"], import_estimator, *job))
        return made[0]

    recipe = ["sklearn", CONVERSION_VERSION, path.name, file_digest(path), trusted]
    bundle = stored(path.stem, recipe, make)
    # The user's own code may have changed since the last time.
    is_stale = bundle.info.table and bundle.info.table.has_own_code and not made
    return stored_by_content(path.stem, make) if is_stale else bundle
