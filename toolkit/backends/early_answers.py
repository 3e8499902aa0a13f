"""When an early stage of a cascade answers, and the scores that it gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.bundle import BundleInfo
from toolkit.bundle.cascade import Stage

Floats = NDArray[np.float64]

_TINY = 1e-30
# Calibration may take this share of the best class's lead away, so that it stays the best.
_MOST_OF_LEAD = 0.9


def gives_probabilities(info: BundleInfo) -> bool:
    """Whether a classifier's graph ends in its own softmax or sigmoid."""
    return info.activations.get(info.main_output.name) == "none"


def to_logits(output: NDArray[Any], is_probability: bool) -> Floats:
    """Return a classifier's output as a logit for each class. One score stands for two classes."""
    values = output.reshape(len(output), -1).astype(np.float64)
    if values.shape[1] == 1:
        values = np.hstack([1 - values if is_probability else np.zeros_like(values), values])
    return np.log(np.maximum(values, _TINY)) if is_probability else values


def from_logits(logits: Floats, like: NDArray[Any], is_probability: bool) -> NDArray[Any]:
    """Undo `to_logits`, to give rows of the type and the shape that the rows of `like` have."""
    is_single = like[0].size == 1
    if is_probability:
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        logits = (powers / powers.sum(axis=1, keepdims=True))[:, int(is_single) :]
    elif is_single:
        logits = logits[:, 1] - logits[:, 0]
    return logits.astype(like.dtype).reshape(-1, *like.shape[1:])


def lead(logits: Floats) -> Floats:
    """Return how far each row's best logit is above its second best."""
    two = np.partition(logits, -2, axis=1)
    found: Floats = two[:, -1] - two[:, -2]
    return found


def confidence(leads: Floats) -> Floats:
    """Turn a lead into p1 / (p1 + p2), which goes from a half to 1."""
    found: Floats = 1 / (1 + np.exp(-leads))
    return found


def is_answered(stage: Stage, logits: Floats, novelty: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the rows that are sure, familiar and of a known class. A NaN fails the comparisons."""
    is_sure = confidence(lead(logits)) >= stage.threshold
    return is_sure & is_familiar(novelty, logits.argmax(axis=1), stage.max_novelty, stage.classes)


def is_familiar(
    novelty: NDArray[Any], classes: NDArray[Any], max_novelty: float, known: Sequence[int] | None
) -> NDArray[np.bool_]:
    """Return the rows that are like the tuning data. Without `known`, that had every class."""
    found = novelty <= max_novelty
    return found if known is None else found & np.isin(classes, known)


def log_odds(logits: Floats) -> Floats:
    """Return log(p / (1 - p)) for the probability p of each row's best class."""
    ranked = np.partition(logits, -1, axis=1)
    others = np.exp(ranked[:, :-1] - ranked[:, -1:]).sum(axis=1)
    found: Floats = -np.log(np.maximum(others, _TINY))
    return found


def calibrated(stage: Stage, logits: Floats) -> Floats:
    """Move each row's best logit, so that its scores are distributed as the source's are."""
    if not stage.calibration:
        return logits
    own, (ours, theirs) = log_odds(logits), zip(*stage.calibration, strict=True)
    shift = np.interp(own, ours, theirs) - own
    shift = np.maximum(shift, -_MOST_OF_LEAD * lead(logits))
    # The mean logit stays where it was.
    moved: Floats = logits - shift[:, None] / logits.shape[1]
    moved[np.arange(len(logits)), logits.argmax(axis=1)] += shift
    return moved
