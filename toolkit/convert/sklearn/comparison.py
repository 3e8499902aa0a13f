"""Finding the rows on which a conversion's outputs differ from scikit-learn's."""

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.tasks.tabular import rows_match

USE_SKLEARN = "Use --backend sklearn, or --format sklearn with `get`."

# Some operators compute in float32. An error of this share of a value's size and spread is allowed.
TOLERANCE = 1e-3
# Two classes whose probabilities are this close are tied, and rounding picks between them.
_TIE = 1e-6


def differing_rows(
    found: Tensors, wanted: Tensors, tolerance: float = TOLERANCE, *, allows_ties: bool = False
) -> NDArray[np.bool_]:
    """Say for each row whether any output differs. `allows_ties` excuses a tied class's label."""
    same = {name: rows_match(found[name], values, tolerance) for name, values in wanted.items()}
    for name, values in wanted.items():
        if values.dtype.kind == "f" and found[name].shape == values.shape:
            # A column that is nearly zero has no size or spread of its own to judge by.
            floor = tolerance * (0.01 if name == "probabilities" else 1e-6)
            close = np.isclose(found[name], values, tolerance, floor, equal_nan=True)
            same[name] |= close.reshape(len(values), -1).all(1)
    if allows_ties and "probabilities" in wanted:
        ours, theirs = _margin(found["probabilities"]), _margin(wanted["probabilities"])
        # Several classes that are clipped to one probability are told apart by their scores.
        is_clipped = (ours == 0) & (theirs == 0) & (wanted["probabilities"].shape[1] > 2)
        same["label"] |= (theirs < _TIE) & ~is_clipped
    return np.asarray(~np.logical_and.reduce(list(same.values())))


def _margin(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return how far each row's highest probability is above its second highest."""
    best = np.sort(probabilities)[:, -2:]
    return best[:, -1] - best[:, 0]
