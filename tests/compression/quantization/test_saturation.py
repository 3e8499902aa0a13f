import numpy as np
import onnx
import onnxruntime
import pytest

from tests.graph.models import to_ir
from toolkit.compression.quantization.placement import range_rules
from toolkit.compression.quantization.saturation import saturation_floor

HEADER = '<ir_version: 9, opset_import: ["": 20]>'


def activation(body):
    return onnx.parser.parse_model(f"""{HEADER} g (float[n] x) => (float[n] y)
        <float zero = {{0}}, float three = {{3}}, float six = {{6}}> {{ {body} }}""")


@pytest.mark.parametrize(
    ("body", "floor"),
    [
        ("s = Sigmoid(x) y = Mul(x, s)", -6),
        ("p = Softplus(x) t = Tanh(p) y = Mul(t, x)", -6),
        ("y = Mish(x)", -6),
        ("y = Gelu(x)", -4),
        ("y = HardSwish(x)", -3),
        ("h = HardSigmoid(x) y = Mul(x, h)", -2.5),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", -3),
        ("a = Add(x, three) c = Clip(a, zero, six) d = Div(c, six) y = Mul(x, d)", -3),
    ],
)
def test_values_under_the_floor_give_the_same_result(body, floor):
    model = activation(body)
    assert saturation_floor(to_ir(model).graph.inputs[0]) == pytest.approx(floor)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (results,) = session.run(None, {"x": np.linspace(-80, floor, 100, dtype=np.float32)})
    assert np.ptp(results) < 0.016


@pytest.mark.parametrize(
    "body",
    [
        "y = Sigmoid(x)",
        "y = LeakyRelu(x)",
        "s = Sigmoid(x) y = Add(x, s)",
        "t = Tanh(x) y = Mul(x, t)",
        "h = HardSwish(x) y = Add(x, h)",
        "s = Sigmoid(x) m = Mul(x, s) y = Add(m, x)",
        "a = Add(x, three) c = Clip(a, three, six) y = Mul(x, c)",
    ],
)
def test_other_readers_need_the_whole_range(body):
    assert saturation_floor(to_ir(activation(body)).graph.inputs[0]) == -np.inf


@pytest.mark.parametrize(
    ("middle", "clipping"), [("GlobalAveragePool", "free"), ("Abs", "sparing")]
)
def test_peaks_are_spared_unless_positions_are_averaged(middle, clipping):
    model = onnx.parser.parse_model(f"""{HEADER} g (float[1, 1, 4, 4] x) => (float[1, 1, h, w] y)
        <float[1, 1, 1, 1] w = {{2}}> {{ a = Conv(x, w) b = {middle}(a) y = Conv(b, w) }}""")
    rules = range_rules(to_ir(model))
    assert (rules["a"].clipping, rules["y"].clipping) == (clipping, "outliers")
