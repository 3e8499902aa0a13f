"""The registry of backends. Each backend is one module that describes and calls one runtime.

A backend's module imports its framework only when a model is opened, so any process can read the
registry. docs/add-a-backend.md shows how to write one.
"""

import os
from collections.abc import Collection
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any

from toolkit import progress
from toolkit.plugins import Registry

__all__ = ["BACKENDS", "Activity", "Backend", "Session", "Settings", "Tensors"]

if TYPE_CHECKING:
    from toolkit.backends.interface import Activity, Backend, Session, Settings, Tensors
else:
    # These need NumPy and pydantic, which `toolkit --help` must not import to list the names.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("toolkit.backends.interface"), name)


def _is_backend(entry: object) -> bool:
    from toolkit.backends.interface import Backend

    return isinstance(entry, Backend)


# The first backend for a format is its default.
_BUILT_IN = {
    "onnxruntime": "toolkit.backends.onnxruntime:BACKEND",
    "onnxruntime-bind": "toolkit.backends.onnxruntime_bind:BACKEND",
    "torch": "toolkit.backends.torch:BACKEND",
    "torch-compile": "toolkit.backends.torch_compile:BACKEND",
    "openvino": "toolkit.backends.openvino:BACKEND",
    "tensorflow": "toolkit.backends.tensorflow:BACKEND",
    "zentf": "toolkit.backends.zentf:BACKEND",
    "litert": "toolkit.backends.litert:BACKEND",
    "zentorch": "toolkit.backends.zentorch:BACKEND",
    "sklearn": "toolkit.backends.sklearn:BACKEND",
    "numpy": "toolkit.backends.numpy:BACKEND",
    "llvm-trees": "toolkit.backends.trees.llvm:BACKEND",
    "tl2cgen": "toolkit.backends.trees.tl2cgen:BACKEND",
    "xgboost": "toolkit.backends.boosters:XGBOOST",
    "lightgbm": "toolkit.backends.boosters:LIGHTGBM",
    "catboost": "toolkit.backends.boosters:CATBOOST",
    "boosters": "toolkit.backends.boosters:ALL_THREE",
    "ctranslate2": "toolkit.backends.engines.ctranslate2:BACKEND",
    "onnxruntime-genai": "toolkit.backends.engines.onnxruntime_genai:BACKEND",
    "openvino-genai": "toolkit.backends.engines.openvino_genai:BACKEND",
    "llama.cpp": "toolkit.backends.engines.llama_cpp:BACKEND",
}
BACKENDS: "Registry[Backend]" = Registry("backend", "toolkit.backends", _BUILT_IN, _is_backend)


def backend_named(name: str) -> "Backend":
    """Return a backend, or raise an InputError that suggests a similar name."""
    return BACKENDS[name]


def backend_or_default(name: str | None) -> "Backend":
    """Return the named backend, or the default one when there is no model to choose by."""
    return BACKENDS[name] if name else default_backend("onnx")


def default_backend(
    model_format: str, variants: Collection[str] = (), tuned: str | None = None
) -> "Backend":
    """Choose the backend for a model when the user has named none.

    The one that an image or `toolkit exec` has set comes first, then the one that the model was
    tuned for, then the built-in ones in order. One that runs all of `variants` is preferred.
    """
    named = os.environ.get("TOOLKIT_BACKEND")
    if named and named in BACKENDS and BACKENDS[named].format == model_format:
        return BACKENDS[named]
    if tuned and tuned not in BACKENDS:
        progress.warn(
            f"The model was tuned for the backend {tuned}, which is not installed here, "
            "so the default backend is used."
        )
        tuned = None
    fallbacks = []
    for name in [tuned, *_BUILT_IN] if tuned else _BUILT_IN:
        if (backend := BACKENDS[name]).format == model_format:
            if set(variants) <= set(backend.variants):
                return backend
            fallbacks.append(backend)
    # An engine's own format may be one that only a plug-in takes.
    return next(chain(fallbacks, (b for b in BACKENDS.values() if b.format == model_format)))


def engines_for(kind: str, model_type: str | None = None) -> "list[Backend]":
    """Return the engines that run a kind of model, with the default one first."""
    engines = (BACKENDS[name] for name in _BUILT_IN if kind in BACKENDS[name].generates)
    return sorted(engines, key=lambda own: model_type not in own.is_default_for)


def table_backends(native: str | None = None, has_boosters: bool = False) -> "list[Backend]":
    """Return the backends that an estimator is compared on, starting with its own framework."""
    known = BACKENDS.values()
    if has_boosters:
        usual = [
            own for own in known if own.is_usual_for_boosters or own.format == native != "onnx"
        ]
        # `tune` settles a tie on one row for the earlier backend, and this one is best on batches.
        usual.sort(key=lambda own: own.name != "llvm-trees")
    else:
        usual = [own for own in known if own.is_usual_for_tables]
        usual = [own for own in usual if native != "onnx" or own.format == "onnx"]
    return sorted(usual, key=lambda backend: backend.format == "onnx")
