"""On which rows a conversion's outputs differ from scikit-learn's."""

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.tasks.tabular import alike

USE_SKLEARN = "Use --backend sklearn, or --format sklearn with `get`."

# Some operators compute in float32. An error of this share of a value's size and spread is allowed.
TOLERANCE = 1e-3
# Two classes whose probabilities are this close are tied, and rounding picks between them.
_TIE = 1e-6


def differing_rows(
    found: Tensors, wanted: Tensors, near: float = TOLERANCE, *, allows_ties: bool = False
) -> NDArray[np.bool_]:
    same = {name: alike(found[name], own, near) for name, own in wanted.items()}
    for name, own in wanted.items():
        if own.dtype.kind == "f" and found[name].shape == own.shape:
            # A column that is all but zero has no size or spread of its own to judge by.
            floor = near * (0.01 if name == "probabilities" else 1e-6)
            close = np.isclose(found[name], own, near, floor, equal_nan=True)
            same[name] |= close.reshape(len(own), -1).all(1)
    if allows_ties and "probabilities" in wanted:
        ours, theirs = (_lead(own["probabilities"]) for own in (found, wanted))
        # Several classes that are clipped to one probability are told apart by their scores.
        is_clipped = (ours == 0) & (theirs == 0) & (wanted["probabilities"].shape[1] > 2)
        same["label"] |= (theirs < _TIE) & ~is_clipped
    return np.asarray(~np.logical_and.reduce(list(same.values())))


def _lead(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    best = np.sort(probabilities)[:, -2:]
    return best[:, -1] - best[:, 0]
