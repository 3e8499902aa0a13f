import numpy as np
import pytest
from scipy import optimize, stats

from toolkit.results.statistics import clear_winner, paired_drop, paired_ratio, proportion


@pytest.mark.parametrize(("hits", "total"), [(0, 10), (10, 10), (1, 1), (857, 1000)])
def test_proportion_is_wilsons(hits, total):
    want = stats.binomtest(hits, total).proportion_ci(method="wilson")
    got = proportion(hits, total)
    assert (got.low, got.high) == pytest.approx((100 * want.low, 100 * want.high), abs=1e-9)


@pytest.mark.parametrize("rounds", [5, 8, 40])
def test_ratio_is_a_paired_t_interval_on_logs(rounds):
    a, b = np.random.default_rng(0).lognormal(0, 0.2, (2, rounds))
    want = np.exp(stats.ttest_rel(np.log(a), np.log(b)).confidence_interval())
    got = paired_ratio(a, b)
    assert (got.low, got.high) == pytest.approx(tuple(want), rel=1e-3)


@pytest.mark.parametrize(("lost", "gained", "total"), [(28, 16, 1000), (3, 1, 872), (2, 9, 40)])
def test_drop_ends_where_a_numerical_score_test_does(lost, gained, total):
    got = paired_drop(lost, gained, total)
    for end, z in ((got.low / 100, 1.96), (got.high / 100, -1.96)):

        def cost(p, end=end):
            return -np.dot(
                [lost, gained, total - lost - gained], np.log([p + end, p, 1 - 2 * p - end])
            )

        bounds = (max(0, -end) + 1e-9, (1 - end) / 2 - 1e-9)
        p = optimize.minimize_scalar(cost, bounds=bounds, options={"xatol": 1e-12}).x
        score = (lost - gained - total * end) / np.sqrt(total * (2 * p + end - end**2))
        assert score == pytest.approx(z, abs=1e-3)


def test_drop_covers_the_truth_95_times_in_100():
    counts = np.random.default_rng(0).multinomial(500, [0.02, 0.01, 0.97], 1000)
    drops = [paired_drop(lost, gained, 500) for lost, gained, _ in counts.tolist()]
    assert 0.93 < np.mean([drop.low <= 1 <= drop.high for drop in drops]) < 0.98


def test_no_disagreement_on_few_samples_proves_little():
    got = paired_drop(0, 0, 20)
    assert got.value == 0
    assert got.high == pytest.approx(-got.low) == pytest.approx(16.11, abs=0.01)


def test_equals_rarely_win_and_a_faster_one_nearly_always_does():
    random = np.random.default_rng(0)

    def winners(factor):
        for _ in range(300):
            rates = random.lognormal(0, 0.3, 20) * random.lognormal(0, 0.08, (2, 20))
            yield clear_winner({0: rates[0], 1: factor * rates[1]})

    assert np.mean([winner is not None for winner in winners(1)]) < 0.03
    assert np.mean([winner == 1 for winner in winners(1.2)]) > 0.97
