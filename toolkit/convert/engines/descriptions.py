"""The inputs, outputs and reference inputs of each kind of model that an engine runs."""

from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends import Tensors
from toolkit.bundle import TOKENIZER_FILE, TensorSpec
from toolkit.bundle.generation import ModelKind
from toolkit.processors.text import REFERENCE_TEXTS
from toolkit.processors.tokenization import read_tokenizer

# The name of the engine's own folder in a Bundle.
ENGINE_FOLDER = "model"
USUAL_CONTEXT = 2048
TASKS_BY_KIND = {
    "decoder": "text-generation",
    "encoder-decoder": "text2text-generation",
    "whisper": "automatic-speech-recognition",
}

_REFERENCE_TOKENS = 12


def stated_context(model_max_length: float | None) -> int | None:
    """Return a tokenizer's limit. transformers writes a huge number where there is none."""
    return int(model_max_length) if model_max_length and model_max_length < 1 << 24 else None


def tensor_specs(kind: ModelKind, mel_bins: int = 80) -> dict[str, Any]:
    """Return the `inputs` and the `outputs` of a session's `infer`."""

    def spec(name: str, dtype: str, *shape: Any) -> TensorSpec:
        return TensorSpec(name=name, dtype=dtype, shape=("batch", *shape))

    ids = spec("input_ids", "int64", "length")
    if kind == "decoder":
        return {"inputs": (ids,), "outputs": (spec("logits", "float32", "length", "vocabulary"),)}
    if kind == "encoder-decoder":
        labels = spec("labels", "int64", "labels")
        return {"inputs": (ids, labels), "outputs": (spec("log_probs", "float32", "labels"),)}
    return {
        "inputs": (spec("input_features", "float32", mel_bins, 3000),),
        "outputs": (spec("last_hidden_state", "float32", 1500, "width"),),
    }


def reference_inputs(kind: ModelKind, folder: Path, mel_bins: int = 80) -> list[Tensors]:
    """Return made-up inputs. They are short, as a language model's logits take much room."""
    if kind == "whisper":
        waves = np.sin(np.outer(np.arange(1, mel_bins + 1), np.arange(3000)) / 200)
        return [{"input_features": waves.round(2).astype(np.float32)[None]}]
    tokenizer = read_tokenizer(folder / TOKENIZER_FILE)
    first, second = (
        np.array([tokenizer.encode(texts[-1]).ids[:_REFERENCE_TOKENS]], np.int64)
        for texts in REFERENCE_TEXTS[:2]
    )
    if kind == "decoder":
        return [{"input_ids": first}, {"input_ids": second}]
    return [{"input_ids": first, "labels": second}, {"input_ids": second, "labels": first}]
