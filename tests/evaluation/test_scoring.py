import numpy as np
import pytest
from scipy.stats import bootstrap

from toolkit.evaluation.scoring import drop
from toolkit.tasks import SampleScores


def test_a_resampled_drop_agrees_with_scipy():
    random = np.random.default_rng(1)
    theirs = random.random(400)
    ours = np.clip(theirs - random.normal(0.02, 0.1, 400), 0, 1)
    want = bootstrap([100 * (theirs - ours)], np.mean, method="percentile", rng=0)
    found = drop(SampleScores(ours), SampleScores(theirs))
    assert (found.low, found.high) == pytest.approx(tuple(want.confidence_interval), abs=0.1)
