"""Pooling tokens' states into a sentence embedding, as sentence-transformers does."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PositiveInt, TypeAdapter, ValidationError

from toolkit import progress
from toolkit.bundle import Pooling
from toolkit.bundle.processing import POOLING_MODES, PoolingStep
from toolkit.errors import InputError
from toolkit.tasks.common.task import Options

Array = NDArray[Any]

# Each takes the states to pool, and the position of the first in its text.
_MODES: dict[str, Callable[[Array, int], Any]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states, at: np.average(states, 0, np.arange(len(states)) + at + 1),
    "lasttoken": lambda states, _: states[-1],
}
# By the names of their classes in torch.
ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}
# Text Embeddings Inference spells one of the modes in other ways.
MODE_NAMES = {mode: mode for mode in POOLING_MODES} | dict.fromkeys(
    ("last", "last-token", "last_token"), "lasttoken"
)


def _as_mode(given: Any) -> Any:
    if given is None or isinstance(given, bool):
        return given
    try:
        return MODE_NAMES.get(str(given).lower()) or TypeAdapter(bool).validate_python(given)
    except ValidationError:
        raise ValueError(f"Use one of {', '.join(POOLING_MODES)}") from None


class EmbeddingOptions(Options):
    """The options that overrule a model's files, for one call or in its Bundle."""

    # A mode, or True for the model's own. False asks for the tokens' states.
    pooling: Annotated[bool | str | None, BeforeValidator(_as_mode)] = None
    normalize: bool | None = None
    prompt: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    dimensions: PositiveInt | None = None

    @property
    def names_given(self) -> list[str]:
        return [name for name in EmbeddingOptions.model_fields if getattr(self, name) is not None]

    def applied_to(self, pooling: Pooling) -> Pooling:
        changes: dict[str, Any] = {"dimensions": self.dimensions} if self.dimensions else {}
        if isinstance(self.pooling, str):
            changes |= {"modes": (self.pooling,), "is_mode_chosen": True}
        if self.normalize is not None:
            changes |= {"normalize": self.normalize, "renormalize": self.normalize}
        for name in ("query_prompt", "document_prompt", "prompt"):
            if (given := getattr(self, name)) is not None:
                changes[name] = _prompt_text(pooling.model_copy(update=changes), given)
        return pooling.model_copy(update=changes) if changes else pooling


def _prompt_text(pooling: Pooling, given: str) -> str:
    """Return the prompt that has this name, or else the text itself."""
    named = pooling.named_prompts
    if given not in named and given.isidentifier():
        progress.warn(
            f"The model has no prompt named {given[:60]!r}, so that word itself is put before each "
            f"text. Its prompts are {', '.join(named)}."
        )
    if named.get(given) == "" and pooling.query_prompt is pooling.document_prompt is None:
        progress.warn(
            f"The model's files have no {given} prompt, so nothing is put before the texts. If it "
            "needs one, give its text."
        )
    return named.get(given, given)


def pool(
    states: Array, pooling: Pooling, prompt_tokens: int, weights: Mapping[str, Array]
) -> Array:
    """Pool one text's states, and apply the model's further steps."""
    start = 0 if pooling.include_prompt else min(prompt_tokens, len(states) - 1)
    vector = np.concatenate([_MODES[mode](states[start:], start) for mode in pooling.modes])
    for index, step in enumerate(pooling.steps):
        is_dense = step.kind == "dense"
        vector = _dense(vector, step, f"{index}.", weights) if is_dense else normalize(vector)
    return vector


def _dense(vector: Array, step: PoolingStep, prefix: str, weights: Mapping[str, Array]) -> Any:
    matrix = weights[f"{prefix}linear.weight"]
    if matrix.shape[1] != len(vector):
        raise InputError(
            f"The model's Dense step takes {matrix.shape[1]} values, and this pooling gives "
            f"{len(vector)}.",
            "Leave out --pooling.",
        )
    found = ACTIVATIONS[step.activation](matrix @ vector + weights.get(f"{prefix}linear.bias", 0))
    if not step.has_residual:
        return found
    projection = weights.get(f"{prefix}residual.weight")
    return found + (vector if projection is None else projection @ vector)


def finish(vector: Array, pooling: Pooling) -> NDArray[np.float32]:
    """Normalize an embedding and cut it to its dimensions, in sentence-transformers' order."""
    if (pooling.dimensions or 0) > len(vector):
        raise InputError(
            f"The embeddings have {len(vector):,} dimensions, not {pooling.dimensions:,}.",
            "Ask for that many or fewer.",
        )
    vector = (normalize(vector) if pooling.normalize else vector)[: pooling.dimensions]
    return (normalize(vector) if pooling.renormalize else vector).astype(np.float32)


def normalize(vector: Array) -> Array:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))
