"""One file for each runtime, imported on demand.

Each has `open_session` and `operator_seconds`. One with a plugin has `activity` too.
"""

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
from toolkit.errors import InputError, Unsupported, plural, suggest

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
    # Between calls, a server and its clients need the cores.
    is_served: bool = False
    # Compute a float model in bfloat16.
    bf16: bool = False


@dataclass(frozen=True)
class Activity:
    """What a traced call showed of a plugin's own operators."""

    active: bool
    evidence: str

    @classmethod
    def of(cls, library: str, operators: int) -> "Activity":
        return cls(operators > 0, f"{plural(operators, f'{library} operator')} ran")

    def __str__(self) -> str:
        return f"{'active' if self.active else 'inactive'}: {self.evidence}"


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
    # Whether it reads its build's variables once, as it is imported.
    is_set_at_import: bool = False
    # Whether tune races it on any model that it can run, unasked.
    is_usual: bool = False
    carries_texts: bool = True

    def import_runtime(self) -> ModuleType:
        return import_module(f"{__name__}.{self.name.replace('-', '_')}")

    def open(self, model: Path, settings: Settings) -> Session:
        session: Session = self.import_runtime().open_session(model, settings)
        return session

    def activity(self, session: Session, inputs: Tensors) -> Activity | None:
        """None for a backend that has no plugin."""
        look = getattr(self.import_runtime(), "activity", None)
        return look(session, inputs) if look else None

    def refusal(self, variant: str, given_in: str | None = None) -> Unsupported | None:
        """`given_in` is the format of a model that is this variant already."""
        is_own = given_in == self.format != "onnx" and variant != "bf16"
        if variant_named(variant) in self.variants or (is_own and self.runs_as_given(variant)):
            return None
        able = next(other for other in BACKENDS.values() if variant in other.variants)
        if self.format == "onnx" or variant == "bf16":
            why = f"toolkit has no {variant} kernels to call there"
        elif self.build.linux_only and "int8" in variant:
            why = "ZenDNN has no int8 convolutions, and int8 is made as ONNX"
        else:
            why = f"{variant} is made as ONNX"
        return Unsupported(
            f"{self.name} does not run {variant}: {why}.", f"Use {able.name} for it."
        )

    def runs_as_given(self, variant: str) -> bool:
        return not (self.compiles and "int8" in variant)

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
            is_usual=True,
        ),
        Backend("openvino", BUILDS["openvino"], "onnx", VARIANTS, is_usual=True),
        Backend(
            "onnxruntime-bind",
            BUILDS["onnxruntime"],
            "onnx",
            _NOT_BF16,
            has_exact_int8=True,
            carries_texts=False,
        ),
        Backend("numpy", BUILDS["numpy"], "onnx", ("float", "pruned"), is_reentrant=True),
        Backend("torch", BUILDS["torch"], "torch", ("float", "bf16")),
        Backend("torch-compile", BUILDS["torch"], "torch", ("float", "bf16"), compiles="torch"),
        Backend(
            "zentorch",
            BUILDS["zentorch"],
            "torch",
            ("float", "bf16"),
            compiles="torch",
            is_set_at_import=True,
        ),
        Backend(
            "tensorflow", BUILDS["tensorflow"], "tensorflow", ("float",), is_set_at_import=True
        ),
        Backend("zentf", BUILDS["zentf"], "tensorflow", ("float",), is_set_at_import=True),
        Backend("sklearn", BUILDS["sklearn"], "sklearn", ("float",)),
    )
}


# What an estimator is raced on. The first is the one that the others must match.
TABLE_BACKENDS = ("sklearn", "onnxruntime", "onnxruntime-bind", "numpy")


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
