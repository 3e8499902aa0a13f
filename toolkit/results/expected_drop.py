"""Estimating a drop in accuracy from the answers that changed, which varies less than the drop."""

from typing import Any

import numpy as np

# The usual drop weighs as much as this many observed changes of answer.
_PRIOR_CHANGES = 20
# The points lost for each percent of answers that a cascade's early stages change. They are sure
# of those answers, so these are not close calls. Measured on SST-2 and ImageNet: 0.2 to 0.4.
_EARLY_CHANGE_COST = 0.27
# A predicted drop in nDCG is taken to be off by these points, plus this share of itself.
_PREDICTION_ERROR, _RELATIVE_ERROR = 0.1, 0.4


def usual_drop(changed: Any, wrong: float, early: Any = 0.0) -> Any:
    """Estimate the points lost when `changed` percent of the answers change.

    Small noise changes only the close calls, and half of those were wrong anyway. Once it
    changes more answers than float gets `wrong`, most of them are losses. `early` is the part of
    `changed` that a cascade's early stages change. Both may be arrays.
    """
    by_early, by_last = (own**2 / (own + wrong + 1e-300) for own in (early, changed - early))
    return by_last + np.maximum(by_early, _EARLY_CHANGE_COST * early)


def blended_drop(observed: float, usual: float, changes: float) -> float:
    """Weigh the observed drop, which rests on so many changed answers, against the usual one."""
    return (changes * observed + _PRIOR_CHANGES * usual) / (changes + _PRIOR_CHANGES)


def blended_by_errors(observed: float, error: float, predicted: float) -> float:
    """Weigh an observed drop with this standard error against a prediction, by their variances."""
    doubt = _PREDICTION_ERROR + _RELATIVE_ERROR * abs(predicted)
    return (doubt**2 * observed + error**2 * predicted) / (doubt**2 + error**2)
