"""Converting a Bundle to another format. Each conversion is a job, and its result is stored."""

import tempfile
from pathlib import Path

from toolkit.backends import BACKENDS
from toolkit.bundle import LIBRARY_NAMES, TORCHSCRIPT, TORCHSCRIPT_FILE, Bundle
from toolkit.errors import Unsupported
from toolkit.execution.ready import ready_environment, run_job
from toolkit.files import finding, record_pass
from toolkit.models.store import making_models, stored, stored_by_content
from toolkit.tasks import task_type_of

# Raise this when the same file would give another Bundle, so that stores rebuild theirs.
CONVERSION_VERSION = 5


def converted(bundle: Bundle, wanted: str) -> Bundle:
    """Return the same model in the `wanted` format, or raise Unsupported."""
    info = bundle.info
    if wanted == info.format or (wanted, info.model_file) == (TORCHSCRIPT, TORCHSCRIPT_FILE):
        return bundle
    if wanted == "onnx":
        return _from_estimator(bundle) if info.format in LIBRARY_NAMES else _from_framework(bundle)
    if wanted == "sklearn" and info.format in LIBRARY_NAMES and info.is_pickled:
        # The user's own scikit-learn environment may have the boosting library too.
        return Bundle(bundle.path, info.model_copy(update={"format": wanted}))
    if wanted == "tensorflow" and task_type_of(info).has_variants and info.is_exact:
        return _to_tensorflow(converted(bundle, "onnx"))
    raise Unsupported(
        f"{info.name} is {info.variant} in the {info.format} format, and cannot be turned into "
        f"{wanted}.",
        "Use a backend for that format, or the checkpoint that it was exported from.",
    )


def _label_and_key(bundle: Bundle, wanted: str) -> tuple[str, list[object]]:
    label = f"{bundle.info.name} {bundle.info.variant} {wanted}"
    return label, ["convert", CONVERSION_VERSION, bundle.checksum, wanted]


def _to_tensorflow(bundle: Bundle) -> Bundle:
    with making_models():
        from toolkit.convert.tensorflow.from_onnx import to_tensorflow

    def make(folder: Path) -> Bundle:
        title = f"Rebuilding {bundle.info.name} in TensorFlow"
        return run_job(title, BACKENDS["tensorflow"], to_tensorflow, bundle, folder)

    return stored(*_label_and_key(bundle, "tensorflow"), make)


def _from_framework(bundle: Bundle) -> Bundle:
    with making_models():
        from toolkit.convert.onnx.jobs import adopt_onnx
        from toolkit.convert.tensorflow.importer import tensorflow_to_onnx
        from toolkit.convert.tflite.to_onnx import tflite_to_onnx
        from toolkit.convert.torch.importer import torch_to_onnx

    def make(folder: Path) -> Bundle:
        info = bundle.info
        jobs = {"torch": torch_to_onnx, "tflite": tflite_to_onnx}
        job = jobs.get(info.format, tensorflow_to_onnx)
        backend = BACKENDS["tensorflow" if info.format == "tflite" else info.format]
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=folder.name) as scratch:
            file = Path(scratch, "model.onnx")
            run_job(f"Converting {info.name} to ONNX", backend, job, bundle, file)
            title = "Checking the conversion against the source model"
            return run_job(title, BACKENDS["onnxruntime"], adopt_onnx, bundle, file, folder)

    return stored(*_label_and_key(bundle, "onnx"), make)


def _from_estimator(bundle: Bundle) -> Bundle:
    with making_models():
        import onnx  # noqa: F401

        from toolkit.convert.sklearn.jobs import convert_estimator

    def make(folder: Path) -> Bundle:
        title = f"Converting {bundle.info.name} to ONNX"
        return run_job(title, BACKENDS[bundle.info.format], convert_estimator, bundle, folder)

    label, key = _label_and_key(bundle, "onnx")
    # The user's own code, or its converter, may have changed since the last time.
    is_changeable = bundle.info.table and bundle.info.table.has_own_code
    if is_changeable:
        return stored_by_content(label, make)

    def make_or_refuse(folder: Path) -> Bundle:
        """Convert the estimator. A refusal is recorded, so that later commands need not retry."""
        versions = dict(ready_environment(BACKENDS[bundle.info.format]).versions)
        if known := finding(check := ["refusal", key, versions]):
            raise Unsupported(*known)
        try:
            return make(folder)
        except Unsupported as error:
            record_pass(check, [error.message, error.hint])
            raise

    return stored(label, key, make_or_refuse)
