import numpy as np
import pytest

from tests import tiny
from tests.graph.models import to_ir
from toolkit.compression.quantization.ranges import RangeRule, measure_ranges
from toolkit.errors import InputError


def range_of(rows, clipping="free", floor=-np.inf):
    model = tiny.dense(np.eye(rows.shape[1], 1))
    inputs = ({"x": row[None].astype(np.float32)} for row in rows)
    return measure_ranges(to_ir(model), {"x": RangeRule(clipping, floor)}, inputs, len(rows))["x"]


def squared_error(values, low, high):
    step = (high - low) / 255
    return np.mean((np.clip(np.rint(values / step) * step, low, high) - values) ** 2)


def test_an_even_spread_is_not_clipped():
    rows = np.random.default_rng(0).uniform(-2, 6, (20, 500))
    assert range_of(rows) == pytest.approx((-2, 6), rel=0.01)


def test_a_long_tail_is_clipped_about_where_brute_force_would():
    rows = np.random.default_rng(0).exponential(1, (200, 20_000))
    low, high = range_of(rows)
    best = min(squared_error(rows, 0, limit) for limit in np.linspace(8, rows.max(), 12))
    assert low == 0
    assert squared_error(rows, low, high) < 1.05 * best < squared_error(rows, 0, rows.max())


def test_a_result_keeps_its_rare_high_values_but_not_a_far_outlier():
    rows = np.random.default_rng(0).normal(-9, 1, (200, 20_000))
    rows[0, 0] = 3
    assert range_of(rows, "outliers")[1] > 3
    rows[0, 0] = 60
    assert range_of(rows, "outliers")[1] < 40 < 60 < range_of(rows, "none")[1]


def test_sparing_clips_less_of_a_long_tail():
    rows = np.random.default_rng(0).exponential(1, (200, 20_000)) ** 1.5
    assert 1.2 * range_of(rows)[1] < range_of(rows, "sparing")[1] <= range_of(rows, "none")[1]


def test_no_level_is_spent_under_the_floor():
    rows = np.random.default_rng(0).uniform(-60, 6, (20, 500))
    assert range_of(rows, floor=-6) == pytest.approx((-6, 6), rel=0.01)


def test_pixels_of_eight_bits_are_not_rounded():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 5000))
    assert range_of(pixels / 255) == (0, 1)
    assert range_of((pixels - 127) / 128) == (-127 / 128, 1)


def test_the_order_of_samples_does_not_matter():
    rows = np.random.default_rng(0).normal(size=(30, 100)) * np.arange(1, 31)[:, None]
    assert range_of(rows) == range_of(rows[::-1])


def test_nan_is_reported():
    with pytest.raises(InputError, match="NaN"):
        range_of(np.array([[1.0, np.nan]]))
