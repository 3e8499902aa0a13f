import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from toolkit.compression.quantization.weights import round_weights

weights = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=4, max_side=5),
    elements=st.floats(-100, 100, width=32),
)


@given(weights)
def test_two_7_bit_products_fit_16_bits(values):
    integers, _ = round_weights(values, 7)
    assert 2 * 255 * np.abs(integers.astype(int)).max() <= np.iinfo(np.int16).max


@given(weights, st.sampled_from([7, 8]))
def test_no_weight_moves_by_more_than_a_step(values, bits):
    integers, scales = round_weights(values, bits)
    steps = values.reshape(len(values), -1) / scales[:, None]
    assert np.abs(steps - integers.reshape(steps.shape)).max() <= 1


def test_errors_cancel_within_each_window():
    values = np.random.default_rng(0).normal(size=(8, 16, 3, 3)).astype(np.float32)
    integers, scales = round_weights(values, 8)
    exact = values / scales[:, None, None, None]
    balanced = np.abs((integers - exact).sum(axis=(2, 3))).mean()
    nearest = np.abs((np.rint(exact) - exact).sum(axis=(2, 3))).mean()
    assert balanced < 0.3 < 0.6 < nearest


def test_of_equally_close_calls_only_as_many_flip_as_the_sum_needs():
    values = np.float32([[127, 0.25, 0.25, 0.375, 0.25, 0.25, 0.25, 0.25]])
    assert round_weights(values, 8)[0].tolist() == [[127, 1, 0, 1, 0, 0, 0, 0]]
