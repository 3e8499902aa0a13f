"""Loading a .keras or .h5 file with the Keras that saved it. This runs in the tensorflow build.

Keras 3 refuses many layers as Keras 2 saved them, and computes others differently, so those files
are loaded by Keras 2, which is the package tf-keras.
"""

import json
import re
import sys
import zipfile
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from toolkit.errors import InputError, first_words

KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")

# Keras 2 has no safe mode for .h5 files. These say what a file may name without being trusted.
_CODE_LAYERS = ("Lambda", "__lambda__", "ClassMethod", "InstanceMethod")
_KERAS_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|initializers|regularizers|constraints|activations|engine"
    r"|models|mixed_precision|applications)(\.\w+)*)?"
)
_TENSOR_FUNCTIONS = re.compile(
    r"tensorflow\.python\.(framework\.tensor_conversion|ops\.(gen_)?"
    r"(array|clip|image|linalg|manip|math|nn|signal|sort|special_math|tensor_getitem)[\w.]*)"
)


def missing_keras(path: Path) -> str | None:
    """Return the pip requirement of the Keras that a file needs, if this environment lacks it."""
    if not _read_header(path)[0] or find_spec("tf_keras"):
        return None
    names = "tensorflow-cpu", "tensorflow"
    version = next(own.version for name in names for own in metadata.distributions(name=name))
    return f"tf-keras=={'.'.join(version.split('.')[:2])}.*"


def load_keras(path: Path, trusted: bool, keras_2: Path | None) -> Any:
    """Return the model in a file. `keras_2` is the folder with what `missing_keras` asked for."""
    is_keras_2, config = _read_header(path)
    if is_keras_2 and not trusted and (code := next(_code_in(config), None)):
        raise _untrusted(path, code)
    if keras_2:
        sys.path.append(str(keras_2))
    keras = import_module("tf_keras" if is_keras_2 else "keras")
    operations = {} if is_keras_2 or zipfile.is_zipfile(path) else _operations(keras)
    try:
        model = keras.models.load_model(path, operations, compile=False, safe_mode=not trusted)
    except (ValueError, TypeError) as error:
        if "safe_mode" in str(error):
            raise _untrusted(path, "a Lambda layer or another function") from None
        unknown = re.search(r"(?:Unknown [\w ]+:|Could not locate \w+) '([^']+)'", str(error))
        cause = f"it does not know {unknown[1]!r}" if unknown else first_words(error)[:160]
        raise InputError(
            f"{path} has a layer that Keras cannot load: {cause.rstrip('.')}.",
            "Load it in the program that made it, and give the SavedModel of model.export(FOLDER).",
        ) from error
    if not getattr(model, "inputs", None):
        raise InputError(
            f"{path} does not say what inputs its model takes.",
            "Start the model with keras.Input, or give the SavedModel of model.export(FOLDER).",
        )
    return model


def _operations(keras: Any) -> dict[str, Any]:
    """Return the classes behind code such as `x / 255`, which Keras 3 omits when it reads .h5."""
    known = vars(import_module("keras.src.ops.numpy")) | vars(import_module("keras.src.ops.nn"))
    return {
        name: own
        for name, own in known.items()
        if isinstance(own, type) and not hasattr(keras.layers, name)
    }


def _read_header(path: Path) -> tuple[bool, Any]:
    """Return whether Keras 2 saved a file, and the description of its layers."""
    import h5py

    config: Any
    try:
        # Before TensorFlow 2.13, a file named .keras was HDF5 too.
        if path.suffix.lower() == ".keras" and not h5py.is_hdf5(path):
            with zipfile.ZipFile(path) as archive:
                header, config = (
                    json.loads(archive.read("metadata.json")),
                    archive.read("config.json"),
                )
        else:
            with h5py.File(path, "r") as file:
                header = dict(file.attrs)
                config = header.get("model_config")
        if config is None:
            raise InputError(
                f"{path} holds no Keras model. It may hold weights alone, without the layers.",
                "Build the model, call model.load_weights on this file, and give the file that "
                'model.save("model.keras") writes.',
            )
        version = header.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else str(version)
        return int(version.partition(".")[0]) < 3, json.loads(config)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged or cut short, or is not a Keras file.", "Save or download it again."
        ) from error


def _code_in(config: Any) -> Iterator[str]:
    """Yield the names of what would run Python code of the file's choosing."""
    if isinstance(config, dict):
        kind, module = config.get("class_name"), config.get("module")
        inner = config.get("config", {})
        if kind in _CODE_LAYERS:
            yield f"a {kind.strip('_')} layer"
        elif module and not _KERAS_MODULES.fullmatch(str(module)):
            yield f"a reference to the module {module}"
        elif kind in ("TFOpLambda", "SlicingOpLambda") and not _is_on_tensors(inner["function"]):
            yield f"a call of tf.{inner['function']}"
        elif kind == "TensorFlowOpLayer" and _is_unsafe(inner["node_def"]["op"]):
            yield f"the operator {inner['node_def']['op']}"
        config = [value for key, value in config.items() if key != "compile_config"]
    for item in config if isinstance(config, list) else ():
        yield from _code_in(item)


def _is_on_tensors(name: str) -> bool:
    import tensorflow  # noqa: F401  (importing it registers the names)
    from tensorflow.python.util.tf_export import get_symbol_from_name

    return bool(_TENSOR_FUNCTIONS.fullmatch(getattr(get_symbol_from_name(name), "__module__", "")))


def _is_unsafe(operator: str) -> bool:
    from toolkit.backends.formats.frozen_graphs import UNSAFE_OPERATORS

    return bool(UNSAFE_OPERATORS.search(operator))


def _untrusted(path: Path, code: str) -> InputError:
    return InputError(
        f"{path} holds Python code: {code}.", "Add --trust-pickle if you trust where it came from."
    )
