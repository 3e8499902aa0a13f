"""What an engine's converter is given, and what it declares."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolkit.bundle.generation import ModelKind
from toolkit.errors import Unsupported

Wider = Literal["nothing", "output", "sensitive"]
PARAGRAPH = "\n\n"


@dataclass(frozen=True)
class Weights:
    """How an engine is to store a model's weights."""

    variant: str = "float"
    # How many weights share a scale, where the engine lets one choose.
    group_size: int | None = None
    # For int4: the layers that keep more bits.
    wider: Wider | None = None
    # Typical texts, with PARAGRAPH between them.
    calibration: str = ""


@dataclass(frozen=True)
class Conversion:
    """One checkpoint to convert, in the torch build and with the engine importable."""

    engine: str
    kind: ModelKind
    # The checkpoint's folder, without any code, and what transformers loaded from it.
    checkpoint: Path
    model: Any
    tokenizer: Any
    weights: Weights
    # The folder to make, and an empty one for what is not to be kept.
    folder: Path
    scratch: Path
    # The `sys.path` of the engine's build, and the folders that the Converter's `tools` gave.
    engine_paths: Sequence[str]
    tools: Sequence[Path]

    def lacks_architecture(self) -> Unsupported:
        return Unsupported(
            f"{self.engine} does not have the architecture {type(self.model).__name__}.",
            "Try another --backend.",
        )

    def run_python(self, arguments: Sequence[object], paths: Sequence[object]) -> None:
        """Run a converter that is a program, with `paths` to import from first."""
        env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
        ran = subprocess.run(
            [sys.executable, "-s", "-P", *map(str, arguments)],
            env={**os.environ, **env, "TMPDIR": str(self.scratch)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if ran.returncode:
            *_, last = f"It ended with code {ran.returncode}.", *ran.stderr.strip().splitlines()
            raise Unsupported(
                f"The converter of {self.engine} does not take this "
                f"{type(self.model).__name__}. {last[:300]}",
                "Try another --backend.",
            )


@dataclass(frozen=True)
class Converter:
    # Writes the engine's folder. It may return the bytes there of tables of which a step reads only
    # a row, if the architecture alone does not tell that.
    convert: Callable[[Conversion], int | None]
    # The quantized forms by their usual names, in the order in which `tune` tries them: int8 from
    # the fastest on, and int4 from the most accurate on.
    recipes: dict[str, Weights]
    # The names of those that `--variant int8` and `--variant int4` make.
    defaults: tuple[str, ...]
    # Fetches what the converter needs beside the two builds. This runs in the user's process.
    tools: Callable[[], list[Path]] = list
    # Whether it has a use for typical text, given a model's kind, its `model_type` and a variant.
    takes_calibration: Callable[[ModelKind, str | None, str], bool] = lambda *_: False

    def default_for(self, variant: str) -> str:
        return next(name for name in self.defaults if self.recipes[name].variant == variant)
