"""One file for each runtime, imported on demand. Each has `open_session` and `operator_seconds`."""

import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from numpy.typing import NDArray

from toolkit.builds.catalog import BUILDS, Build
from toolkit.bundle import VARIANTS, variant_named
from toolkit.errors import InputError, suggest

Tensors = Mapping[str, NDArray[Any]]


class Session(Protocol):
    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]: ...


@dataclass(frozen=True)
class Settings:
    threads: int
    # Every call will have the same shapes, which a compiler can use.
    fixed_shapes: bool = False
    # Slower int8 kernels that cannot overflow on a CPU without VNNI.
    exact_int8: bool = False
    # For a few calls with other work between them: run the graph just as it is written.
    briefly: bool = False
    # Compute a float model in bfloat16.
    bf16: bool = False


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    build: Build
    format: str
    variants: tuple[str, ...]
    has_exact_int8: bool = False
    # Whether several threads can be in one session at once.
    is_reentrant: bool = False
    # Set on a backend that compiles at run time: the one that runs the same file without.
    compiles: str | None = None

    def import_runtime(self) -> ModuleType:
        return import_module(f"{__name__}.{self.name.replace('-', '_')}")

    def open(self, model: Path, settings: Settings) -> Session:
        session: Session = self.import_runtime().open_session(model, settings)
        return session

    def refusal(self, variant: str) -> InputError | None:
        if variant_named(variant) in self.variants:
            return None
        able = next(other for other in BACKENDS.values() if variant in other.variants)
        return InputError(f"{self.name} does not run {variant}.", f"Use {able.name} for it.")

    def missing_tool(self) -> str | None:
        compiler = os.environ.get("CXX", "c++")
        if self.compiles and not shutil.which(compiler):
            return f"{self.name} needs a C++ compiler, and {compiler} was not found."
        return None


_NOT_BF16 = tuple(variant for variant in VARIANTS if variant != "bf16")

BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "onnxruntime",
            BUILDS["onnxruntime"],
            "onnx",
            _NOT_BF16,
            has_exact_int8=True,
            is_reentrant=True,
        ),
        Backend("openvino", BUILDS["openvino"], "onnx", VARIANTS),
        Backend("torch", BUILDS["torch"], "torch", ("float", "bf16")),
        Backend("torch-compile", BUILDS["torch"], "torch", ("float", "bf16"), compiles="torch"),
    )
}


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"There is no backend named {name!r}.", suggest(name, BACKENDS))
    return BACKENDS[name]


def backend_or_default(name: str | None) -> Backend:
    """For when there is no model to go by."""
    return backend_named(name) if name else default_backend("onnx")


def default_backend(
    model_format: str, variants: Collection[str] = (), tuned: str | None = None
) -> Backend:
    """The one that an image or `toolkit exec` has named, else the tuned one, else the first.

    Of those for the format, one that runs all of `variants` comes before one that does not.
    """
    named = os.environ.get("TOOLKIT_BACKEND")
    return min(
        (backend for backend in BACKENDS.values() if backend.format == model_format),
        key=lambda b: (b.name != named, not set(variants) <= set(b.variants), b.name != tuned),
    )
