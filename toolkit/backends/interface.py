"""What a backend declares, and what the rest of toolkit may ask of it."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from toolkit.backends import BACKENDS
from toolkit.builds.catalog import Build
from toolkit.bundle.generation import ModelKind
from toolkit.errors import Unsupported, plural
from toolkit.techniques import variant_named

Tensors = Mapping[str, NDArray[Any]]


class Session(Protocol):
    """A loaded model."""

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        """Run one batch, and return every output by name in arrays that the caller may keep."""


@dataclass(frozen=True)
class Settings:
    """How a model is to be run. A backend must respect `threads`, and may ignore the hints."""

    threads: int
    # Every call will have the same shapes, which a compiler can use.
    fixed_shapes: bool = False
    # Use slower int8 kernels that cannot overflow on a CPU without VNNI.
    exact_int8: bool = False
    # There will be few calls, with other work between them, so run the graph as it is written.
    briefly: bool = False
    # A server, or another stage of a cascade, needs the cores between calls: no thread may spin.
    is_served: bool = False
    # Compute a float model in bfloat16.
    bf16: bool = False
    # The cores that an engine may fill with batches side by side, each on one thread.
    cores: int = 1
    # Whether an engine may keep what it computed for a prompt, for another with the same start.
    reuses_prefixes: bool = True


@dataclass(frozen=True)
class Activity:
    """Whether an optional kernel library, such as oneDNN or ZenDNN, ran in a traced call."""

    active: bool
    evidence: str

    @classmethod
    def of(cls, library: str, operators: int) -> "Activity":
        return cls(operators > 0, f"{plural(operators, f'{library} operator')} ran")

    def __str__(self) -> str:
        return f"{'active' if self.active else 'inactive'}: {self.evidence}"


@dataclass(frozen=True, eq=False)
class Backend:
    """One runtime: the packages it needs, the models it takes, and how to load them."""

    name: str
    build: Build
    # The format of the model files that it takes: a key of MODEL_FILES, or an engine's own.
    format: str
    variants: tuple[str, ...]
    # Loads a model by its path. An ONNX graph's weights may be in other files beside it.
    open: Callable[[Path, Settings], Session]

    # Imports the framework, so that `bench` can leave that out of a model's load time.
    import_runtime: Callable[[], object] = lambda: None
    # For `bench --profile`: the seconds that one call spends in each kind of operator. It is given
    # the model, the settings, the inputs and the number of calls to average over.
    operator_seconds: Callable[[Path, Settings, Tensors, int], Mapping[str, float]] = lambda *_: {}
    # Traces one call of a session, to see whether an optional kernel library is used.
    activity: Callable[[Any, Tensors], Activity | None] = lambda *_: None

    # Whether `tune` tries it without being asked, on neural networks and on estimators.
    is_usual: bool = False
    is_usual_for_tables: bool = False
    # Whether `bench` and `tune` try it on XGBoost, LightGBM and CatBoost models.
    is_usual_for_boosters: bool = False
    # Whether several threads can call one session at once.
    is_reentrant: bool = False
    # Whether it supports `Settings.exact_int8`.
    has_exact_int8: bool = False
    # Whether it takes tensors of strings, and whether it can run a text vectorizer on them.
    carries_texts: bool = True
    tokenizes_texts: bool = True
    # Whether the framework reads its build's environment variables only once, as it is imported.
    is_set_at_import: bool = False
    # For a backend that runs a C++ compiler: the backend that runs the same file uncompiled.
    compiles: str | None = None
    # A reason to give for not running int8, in place of the general one.
    why_no_int8: str | None = None
    # For an engine: the kinds of model that it runs, and the values of `model_type` in a
    # checkpoint's config.json for which it is the default.
    generates: tuple[ModelKind, ...] = ()
    is_default_for: tuple[str, ...] = ()
    # Whether it can draft a language model's next tokens from those that came before.
    has_prompt_lookup: bool = False

    def __post_init__(self) -> None:
        for variant in self.variants:
            variant_named(variant)

    def refusal(self, variant: str, given_in: str | None = None) -> Unsupported | None:
        """Explain why this backend cannot run `variant`, or return None if it can.

        `given_in` is the format of a model that already came as this variant. A framework can run
        its own quantized or pruned files, although toolkit makes those variants only as ONNX.
        """
        is_int8 = "int8" in variant_named(variant)
        if self.generates and given_in == self.format:
            return None
        if self.generates:
            return Unsupported(
                f"{self.name} runs only models that transcribe speech or generate text.",
                "Use another --backend.",
            )
        if variant == "int4":
            return Unsupported("int4 is only for language models.", "Use --variant int8.")
        is_own_file = given_in == self.format != "onnx" and variant != "bf16"
        if variant in self.variants or (is_own_file and not (self.compiles and is_int8)):
            return None
        if is_int8 and self.why_no_int8:
            why = self.why_no_int8
        elif self.format == "onnx" or variant == "bf16":
            why = f"toolkit has no {variant} kernels to call there"
        else:
            why = f"{variant} is made as ONNX"
        able = (b for b in BACKENDS.values() if b.format == "onnx" and variant in b.variants)
        return Unsupported(
            f"{self.name} does not run {variant}: {why}.", f"Use {next(able).name} for it."
        )

    def missing_tool(self) -> str | None:
        """Say which program this backend needs and cannot find, if any."""
        compiler = os.environ.get("CXX", "c++")
        if self.compiles and not shutil.which(compiler):
            return f"{self.name} needs a C++ compiler, and {compiler} was not found."
        return None
