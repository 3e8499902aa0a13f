"""Reading the files in which sentence-transformers describes a model's embedding."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.bundle import Pooling
from toolkit.bundle.processing import STEPS_FILE, PoolingStep
from toolkit.tasks.common.pooling import ACTIVATIONS, Array

_POOLING_PATTERN = "*Pooling/config.json"
# The files that such a checkpoint has in its sub-folders.
MODULE_PATTERNS = (_POOLING_PATTERN, "*Dense/config.json", "*Dense/model.safetensors")
SETTINGS_FILE = "config_sentence_transformers.json"

# Where several modes are set, their results are concatenated in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _UnsupportedStep(Exception):
    """Its text completes the sentence "The embedding needs ..."."""


def read_pooling(checkpoint: Path, folder: Path) -> Pooling:
    """Read a checkpoint's settings, and write the weights of any Dense steps into `folder`.

    With no such settings, the embedding is the mean of the tokens' states.
    """
    file = min(checkpoint.glob(_POOLING_PATTERN), default=None)
    config, settings = read_json(file) if file else {}, read_json(checkpoint / SETTINGS_FILE)
    modes = config.get("pooling_mode") or [mode for k, mode in _FLAGS.items() if config.get(k)]
    encoder = read_json(checkpoint / "sentence_bert_config.json")
    try:
        steps, unsupported = _read_steps(checkpoint, folder, has_pooling=bool(file)), None
    except _UnsupportedStep as error:
        steps, unsupported = [], str(error)
    is_normalized = bool(steps) and steps[-1].kind == "normalize"
    return Pooling(
        modes=[modes] if isinstance(modes, str) else modes or ["mean"],  # type: ignore[arg-type]
        steps=tuple(steps[:-1] if is_normalized else steps),
        normalize=is_normalized,
        max_length=encoder.get("max_seq_length"),
        lower_case=bool(encoder.get("do_lower_case")),
        include_prompt=config.get("include_prompt", True),
        dimensions=settings.get("truncate_dim"),
        similarity=settings.get("similarity_fn_name") or "cosine",
        unsupported=unsupported,
        **_prompts(settings),
    )


def _prompts(settings: dict[str, Any]) -> dict[str, Any]:
    # sentence-transformers saves an empty query and document prompt with every model.
    named = {name: text for name, text in (settings.get("prompts") or {}).items() if text}
    found = {"prompts": named, "prompt": named.get(settings.get("default_prompt_name"), "")}
    query = named.get("query", "")
    document = named.get("document") or named.get("passage") or named.get("corpus", "")
    return found | (
        {"query_prompt": query, "document_prompt": document} if query + document else {}
    )


def _read_steps(checkpoint: Path, folder: Path, *, has_pooling: bool) -> list[PoolingStep]:
    """Return the steps that follow the pooling."""
    steps: list[PoolingStep] = []
    weights: dict[str, Array] = {}
    for module in read_json(checkpoint / "modules.json"):
        kind = module["type"].rsplit(".", 1)[-1]
        if kind == "Dense":
            step, own = _read_dense(checkpoint, module["path"])
            weights |= {f"{len(steps)}.{name}": values for name, values in own.items()}
            steps.append(step)
        elif kind == "Normalize":
            steps.append(PoolingStep(kind="normalize"))
        elif kind == "Pooling" and not has_pooling:
            raise _UnsupportedStep("its Pooling folder")
        elif kind not in ("Transformer", "Pooling", "Dropout"):
            raise _UnsupportedStep(f"a {kind} step")
    if weights:
        np.savez(folder / STEPS_FILE, **weights)  # type: ignore[arg-type]
    return steps


def _read_dense(checkpoint: Path, name: str) -> tuple[PoolingStep, dict[str, Array]]:
    # This teaches NumPy the type bfloat16.
    import ml_dtypes  # noqa: F401
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if (file := checkpoint / name / "model.safetensors") not in checkpoint.glob(MODULE_PATTERNS[2]):
        raise _UnsupportedStep(f"the file {name}/model.safetensors")
    config = json.loads(file.with_name("config.json").read_bytes())
    activation = config.get("activation_function", "Tanh").rsplit(".", 1)[-1]
    if activation not in ACTIVATIONS:
        raise _UnsupportedStep(f"a Dense step with {activation}")
    sides = (config.get(f"module_{side}_name") for side in ("input", "output"))
    if any(own not in (None, "sentence_embedding") for own in sides):
        raise _UnsupportedStep("a Dense step on each token")
    try:
        weights = {key: values.astype(np.float32) for key, values in load_file(file).items()}
    except SafetensorError as error:
        raise ValueError(f"{name}/model.safetensors is damaged: {error}.") from None
    if "linear.weight" not in weights:
        raise ValueError(f"{name}/model.safetensors lacks linear.weight.")
    has_residual = bool(config.get("use_residual"))
    return PoolingStep(kind="dense", activation=activation, has_residual=has_residual), weights


def read_json(path: Path) -> Any:
    """Return a file's content, or an empty dict if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}
