import numpy as np
import onnx
import pytest

from tests.graph.models import to_ir, to_proto
from tests.published import bare_outputs, normal, parsed
from toolkit.graph.upgrade import old_opsets
from toolkit.graph.upgrade.old_opsets import MIN_OPSET

WEIGHTS = {
    "starts": np.array([1, 2]),
    "ends": np.array([5, -1]),
    "axes": np.array([2, 3]),
    "scales": np.float32([1, 1, 2, 1.5]),
    "smaller": np.float32([1, 1, 0.6, 0.6]),
}


def upgraded(proto):
    return to_proto(old_opsets.upgraded(to_ir(proto)))


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (7, "ImageScaler<scale = 0.5, bias = [1.0, -2.0, 3.0]>(x)"),
        (8, "Affine<alpha = 2.0, beta = -1.0>(x)"),
        (7, "Scale<scale = 3.0>(x)"),
        (7, "Crop<border = [1, 2, 0, 1]>(x)"),
        (9, "Crop<border = [1, 2, 0, 0], scale = [3, 4]>(x)"),
        (7, "ScaledTanh<alpha = 1.7, beta = 0.6>(x)"),
        (7, "ParametricSoftplus<alpha = 1.5, beta = 0.4>(x)"),
        (7, "ThresholdedRelu<alpha = 0.3>(x)"),
        (9, "DynamicSlice(x, starts, ends, axes)"),
        (7, "MeanVarianceNormalization<across_channels = 0, normalize_variance = 1>(x)"),
        (7, "MeanVarianceNormalization<across_channels = 1, normalize_variance = 1>(x)"),
        (8, "MeanVarianceNormalization<across_channels = 0, normalize_variance = 0>(x)"),
        (9, "MeanVarianceNormalization(x)"),
        (7, 'Upsample<mode = "nearest", scales = [1.0, 1.0, 2.0, 3.0]>(x)'),
        (7, 'Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]>(x)'),
        (9, 'Upsample<mode = "linear">(x, scales)'),
        (9, "Upsample(x, scales)"),
        (10, 'Resize<mode = "linear">(x, scales)'),
        (10, "Resize(x, scales)"),
        (10, "Resize(x, smaller)"),
        (8, "Softmax<axis = 1>(x)"),
        (7, "Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(x)"),
        (9, "Clip<min = 0.0, max = 0.5>(x)"),
    ],
)
def test_an_upgraded_operator_answers_as_the_original(opset, call):
    text = f"g (float[2, 3, 7, 8] x) => (float[?, ?, ?, ?] y) {{ a = {call} y = Neg(a) }}"
    weights = {name: value for name, value in WEIGHTS.items() if f", {name}" in call}
    old = parsed(text, opset, **({} if opset < 9 else weights))
    new, x = upgraded(old), normal(2, 3, 7, 8)
    onnx.checker.check_model(new, full_check=True)
    assert new.opset_import[0].version == MIN_OPSET
    np.testing.assert_allclose(bare_outputs(new, x=x)["y"], bare_outputs(old, x=x)["y"], atol=1e-5)


def test_a_retired_operator_inside_a_branch_is_replaced():
    old = parsed(
        """g (float[2] x, bool flag) => (float[2] y) {
            y = If(flag) <
                then_branch = t () => (float[2] a) { a = Affine<alpha = 2.0, beta = 1.0>(x) },
                else_branch = e () => (float[2] b) { b = Neg(x) }>
        }""",
        9,
    )
    found = bare_outputs(upgraded(old), x=np.float32([1, 2]), flag=np.array(True))
    assert found["y"].tolist() == [3, 5]


@pytest.mark.parametrize("shape", [(3,), (3, 7, 8)])
def test_batch_normalization_that_is_not_spatial(shape):
    text = """g (float[n, 3, 7, 8] x) => (float[n, 3, 7, 8] y) {
        y = BatchNormalization<spatial = 0, epsilon = 0.5>(x, scale, bias, mean, variance)
    }"""
    scale, bias, mean, variance = (abs(normal(*shape, seed=seed)) for seed in range(4))
    new = upgraded(parsed(text, 8, scale=scale, bias=bias, mean=mean, variance=variance))
    x = normal(2, 3, 7, 8)
    # Transposed, the statistics line up with the channels in either shape.
    want = ((x.T - mean.T[..., None]) / np.sqrt(variance.T[..., None] + 0.5)) * scale.T[..., None]
    np.testing.assert_allclose(bare_outputs(new, x=x)["y"], (want + bias.T[..., None]).T, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "want"),
    [
        ("Mul<broadcast = 1, axis = 1>(a, w)", lambda x, w: x * w[:, None, None]),
        ("Sub<broadcast = 1, axis = 2>(a, w)", lambda x, w: x - w[:, None]),
        ("Add<broadcast = 1>(a, w)", lambda x, w: x + w),
        ("PRelu(a, w)", lambda x, w: np.where(x < 0, x * w[:, None, None], x)),
    ],
)
def test_old_broadcasting_keeps_its_axis_where_every_axis_would_fit(call, want):
    text = f"g (float[n, 3, 3, 3] x) => (float[n, 3, 3, 3] y) {{ a = Identity(x) y = {call} }}"
    x, w = normal(2, 3, 3, 3), normal(3)
    found = bare_outputs(upgraded(parsed(text, 6, w=w)), x=x)["y"]
    np.testing.assert_allclose(found, want(x, w), atol=1e-6)
