"""The guarantee of --max-changed: its bound, and how often a whole search breaks it."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import beta

from toolkit.results.cascades import Guarantee
from toolkit.results.records import Score
from toolkit.results.statistics import NO_DROP, binomial_upper_bound, samples_to_bound
from toolkit.tuning.choice import fastest_guaranteed
from toolkit.tuning.gate import Gate
from toolkit.tuning.trials import Trial

LIMIT, SAMPLES, RUNS = 2.0, 1000, 4000

guarantee = cache(Guarantee.tested)


@pytest.mark.parametrize(("hits", "total"), [(0, 1), (0, 299), (3, 436), (40, 6000), (9, 10)])
def test_the_bound_is_clopper_and_pearsons(hits, total):
    expected = 100 * beta.ppf(0.95, hits + 1, total - hits)
    assert binomial_upper_bound(hits, total) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("points", "samples"), [(1, 299), (2, 149)])
def test_the_fewest_samples_for_a_bound(points, samples):
    assert samples_to_bound(points) == samples
    assert binomial_upper_bound(0, samples) <= points < binomial_upper_bound(0, samples - 1)


def test_the_search_knows_how_many_changes_the_bound_allows():
    assert Gate(2, False, 436, max_changed=2).most_changed == pytest.approx(100 * 3 / 436)


def first_that_passes(ranked, confirm):
    return next(filter(confirm, ranked), None)


def simulate(choose, true_rates):
    """Return the true percentage of changed answers of the choice, in each of many runs."""
    random, chosen = np.random.default_rng(0), []
    for _ in range(RUNS):
        rates = {}
        for rate in true_rates:
            agreement = 100 - random.binomial(500, rate / 100) / 5
            rates[Trial("pruned", search=Score(500, 90, 90, NO_DROP, agreement))] = rate

        def confirm(trial, rates=rates):
            changed = int(random.binomial(SAMPLES, rates[trial] / 100))
            trial.guarantee = guarantee(LIMIT, changed, SAMPLES)
            return trial.guarantee.holds

        chosen.append(rates.get(choose(list(rates), confirm), 0))
    return np.array(chosen)


@pytest.mark.parametrize("true_rates", [[2.01] * 8, [3, 2.5, 2.1, 2.01, 2.01, 2.01, 1, 0.3]])
def test_the_bound_is_broken_in_at_most_one_run_of_twenty(true_rates):
    assert np.mean(simulate(fastest_guaranteed, true_rates) > LIMIT) <= 0.05
    # The simulation can tell: testing the fastest first, until one passes, breaks the bound.
    assert np.mean(simulate(first_that_passes, true_rates) > LIMIT) > 0.08


def test_a_candidate_that_is_well_within_the_bound_is_usually_chosen():
    assert np.mean(simulate(fastest_guaranteed, [4, 0.8, 0.3]) > 0) > 0.9
