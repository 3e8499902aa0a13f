import numpy as np
import pytest

from toolkit.compression.calibration.moments import Moments
from toolkit.compression.pruning.groups import Group
from toolkit.compression.pruning.plan import Cost, Curve, PruningAnalysis
from toolkit.compression.pruning.ranking import eliminate
from toolkit.compression.quantization.weights import round_weights, round_with_gptq
from toolkit.compression.refit import subsample_outliers
from toolkit.graph.layers import Layer

RANDOM = np.random.default_rng(0)
INPUTS = np.float32(
    RANDOM.normal(0, 1, (6000, 24)) @ RANDOM.normal(0, 1, (24, 32))
    + RANDOM.normal(3, 1, (6000, 32))
)
MATRIX = np.float32(RANDOM.normal(0, 1, (5, 32)))


@pytest.fixture
def moments():
    gathered = Moments()
    for rows in np.split(INPUTS, 12):
        gathered.add(rows, rows @ MATRIX.T + 2)
    return gathered.finish()


def test_streamed_moments_give_least_squares(moments):
    np.testing.assert_allclose(moments.covariance, np.cov(INPUTS.T, bias=True), atol=1e-3)
    found = moments.refitted(np.zeros_like(MATRIX))
    np.testing.assert_allclose(found, MATRIX, atol=0.02)
    np.testing.assert_allclose(moments.offsets_for(MATRIX), 2, atol=1e-3)


def test_each_level_is_the_least_squares_fit_of_what_stays(moments):
    group = Group(32, consumers=[Layer(None, MATRIX.shape, None, "y")])
    centred = INPUTS - INPUTS.mean(0)
    wanted = centred @ MATRIX.T
    for level in list(eliminate(group, [MATRIX], [moments]))[2:6]:
        best, residual, *_ = np.linalg.lstsq(centred[:, level.kept], wanted)
        np.testing.assert_allclose(level.matrices[0], best.T, atol=0.15)
        assert level.error == pytest.approx(residual.sum() / (wanted**2).sum(), rel=0.1)


def test_compensated_rounding_errs_less_on_such_inputs(moments):
    def error(rounded):
        integers, scales = rounded
        assert np.abs(integers).max() <= 64
        return (INPUTS @ (integers * scales[:, None] - MATRIX).T).var(0).sum()

    compensated = error(round_with_gptq(MATRIX, moments.damped(), 7))
    assert compensated < 0.7 * error(round_weights(MATRIX, 7))


def test_rows_with_outsize_errors_are_subsampled_and_the_usual_ones_stay():
    errors = np.random.default_rng(1).normal(0, 1, (1000, 64))
    errors[:50] *= 40
    kept = subsample_outliers(errors, np.random.default_rng(2))
    assert set(range(50, 1000)) <= set(kept)
    assert (kept < 50).sum() <= 2
    assert len(subsample_outliers(np.zeros((9, 4)), RANDOM)) == 9


def test_the_cut_falls_where_error_is_least_for_the_time_saved():
    def analysis(**costs):
        sizes = (4, 3, 2, 1)
        curves = [
            Curve(
                group=name,
                order=(3, 2, 1, 0),
                sizes=sizes,
                errors=[error * n**2 for n in range(4)],
                mean=(),
            )
            for name, (error, _) in costs.items()
        ]
        return PruningAnalysis(
            curves=curves, terms=[Cost(100, time, (n,)) for n, (_, time) in costs.items()]
        )

    def kept(**costs):
        return {name: cut.units for name, cut in analysis(**costs).cuts(0.25).items()}

    assert kept(tough=(1, 100), frail=(10, 100)) == {"tough": (0, 1)}
    assert kept(tough=(1, 100), frail=(10, 10_000)) == {"frail": (0, 1)}
    assert kept(one=(1, 100), other=(1, 100)) == {"one": (0, 1, 2), "other": (0, 1, 2)}
