"""Calling each engine's converter. This runs in the torch build, with the engine importable."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolkit.backends.engines.onnxruntime_genai import CONFIG_FILE
from toolkit.errors import Unsupported

Wider = Literal["nothing", "output", "sensitive"]


@dataclass(frozen=True)
class Weights:
    """How an engine is to store a model's weights."""

    variant: str = "float"
    # For int4: how many weights share a scale, and which layers are kept in int8.
    group_size: int = 32
    wider: Wider = "output"


def _to_ctranslate2(checkpoint: Path, model: Any, folder: Path, weights: Weights) -> None:
    from ctranslate2.converters import transformers

    if type(model.config).__name__ not in transformers._MODEL_LOADERS:
        raise _lacks("ctranslate2", model)
    converter = transformers.TransformersConverter(str(checkpoint))
    converter.load_model = lambda *_, **__: model
    converter.convert(str(folder), quantization={"float": "float32"}.get(weights.variant, "int8"))


def _to_onnxruntime_genai(checkpoint: Path, model: Any, folder: Path, weights: Weights) -> None:
    import onnxruntime_genai

    onnxruntime_genai.disable_telemetry_events()
    # The builder imports its neighbours as if it were run as a script.
    sys.path.append(str(Path(onnxruntime_genai.__file__).with_name("models")))
    from onnxruntime_genai.models import builder

    options = ["hf_token=false", "hf_remote=false"]
    if weights.variant == "int4":
        method = {"nothing": "k_quant", "output": "k_quant_last", "sensitive": "k_quant_mixed"}
        options += [f"block_size={weights.group_size}", f"algo_config={method[weights.wider]}"]
    precision = {"float": "fp32"}.get(weights.variant, weights.variant)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        built = Path(scratch, "built")
        arguments = None, str(checkpoint), str(built), precision, "cpu", str(Path(scratch, "cache"))
        try:
            builder.create_model(*arguments, **builder.parse_extra_options(*arguments, options))
        except NotImplementedError as error:
            raise _lacks("onnxruntime-genai", model) from error
        folder.mkdir()
        for file in (built / CONFIG_FILE, *built.glob("*.onnx*")):
            shutil.move(file, folder)


def _lacks(engine: str, model: Any) -> Unsupported:
    return Unsupported(
        f"{engine} does not have the architecture {type(model).__name__}.",
        "Try another --backend.",
    )


# By format. Each gets the checkpoint, the model that was loaded from it, and the folder to make.
CONVERTERS: dict[str, Callable[[Path, Any, Path, Weights], None]] = {
    "ctranslate2": _to_ctranslate2,
    "onnxruntime-genai": _to_onnxruntime_genai,
}
