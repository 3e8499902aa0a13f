import numpy as np
import onnx
import pytest

from tests import published
from tests.graph.models import to_ir, to_proto
from tests.published import bare_outputs, normal
from toolkit.graph.downgrade.opsets import downgraded
from toolkit.graph.downgrade.signatures import TooNew

X = normal(2, 5, 8)
HEADS = "q_num_heads=2, kv_num_heads=2"
# The first query has no key to attend to, and the second has all but one.
MASK = np.zeros((2, 1, 5, 5), np.float32)
MASK[:, :, 0], MASK[:, :, 1, 3] = -np.inf, -np.inf
WEIGHTS = {
    "gain": normal(8),
    "bias": normal(8, seed=1),
    "five": normal(5),
    "mask": MASK,
    "one": np.array([1]),
    "flat": np.array([2, 40]),
    "pads": np.array([0, 0, 1, 0, 0, 1]),
    "grid": normal(2, 3, 3, 2),
    "at": np.zeros((2, 5, 8), np.int64),
    "step": np.float32(0.1),
    "zero": np.uint8(128),
}


def model_of(body, opset=23):
    used = {name: value for name, value in WEIGHTS.items() if name in body}
    # Older releases of onnx infer no type for this operator.
    output = "float[2,5,8] y" if "GroupNormalization" in body else "y"
    model = published.parsed(f"g (float[2,5,8] x) => ({output}) {{ {body} }}", opset, **used)
    model.ir_version = 11
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("opset", [13, 17, 21])
@pytest.mark.parametrize(
    "body",
    [
        f"y = Attention <scale=0.3, {HEADS}> (x, x, x)",
        f"y = Attention <scale=0.3, {HEADS}> (x, x, x, mask)",
        f"y = Attention <is_causal=1, {HEADS}> (x, x, x)",
        "y = Gelu (x)",
        'y = Gelu <approximate="tanh"> (x)',
        "y = LayerNormalization <epsilon=0.1> (x, gain, bias)",
        "y = LayerNormalization (x, gain)",
        "a, y = LayerNormalization <axis=2> (x, gain)",
        "y = RMSNormalization (x, gain)",
        "y = GroupNormalization <num_groups=5> (x, five, five)",
        "a = HardSwish (x) y = Mish (a)",
        "y = ReduceMean <keepdims=0, noop_with_empty_axes=1> (x, one)",
        "y = ReduceMax (x)",
        "a, b, y = Split <axis=2, num_outputs=3> (x)",
        "a = Shape <start=1, end=-1> (x) y = Cast <to=1> (a)",
        "y = Reshape <allowzero=1> (x, flat)",
        "y = AveragePool <kernel_shape=[2], dilations=[1]> (x)",
        'a = Unsqueeze (x, one) y = GridSample <mode="cubic"> (a, grid)',
        "a = QuantizeLinear <output_dtype=2> (x, step, zero) y = DequantizeLinear (a, step, zero)",
        "c = Constant <value=bool {1}> () y = If (c) <then_branch = t () => (float[2,5,8] a) "
        "{ a = Gelu (x) }, else_branch = e () => (float[2,5,8] b) { b = Mish (x) }>",
    ],
)
def test_a_model_keeps_its_outputs_in_an_older_opset(body, opset):
    opset = max(opset, 16) if "GridSample" in body else opset
    source = model_of(body)
    older = to_proto(downgraded(to_ir(source), opset))
    onnx.checker.check_model(older, full_check=True)
    assert [(own.domain, own.version) for own in older.opset_import] == [("", opset)]
    assert older.ir_version == {13: 7, 16: 8, 17: 8, 21: 10}[opset]
    got, want = (bare_outputs(own, x=X)["y"] for own in (older, source))
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "lowest", "cause"),
    [
        ("y = Trilu (x)", 14, "^Trilu$"),
        ('y = Pad <mode="wrap"> (x, pads)', 19, "Pad with mode=wrap"),
        ('y = ScatterElements <reduction="max"> (x, at, x)', 18, "with reduction=max"),
        ('y = ScatterElements <reduction="add"> (x, at, x)', 16, "with reduction"),
        ("y = AveragePool <kernel_shape=[2], dilations=[2]> (x)", 19, "with dilations"),
        ("a = Abs (one) y = ReduceMean (x, a)", 18, "ReduceMean with computed axes"),
        ("a = Cast <to=3> (x) y = Add (a, a)", 14, "Add on int8"),
        ("a = Unsqueeze (x, one) y = RoiAlign (a, grid, one)", 16, "RoiAlign with"),
    ],
)
def test_what_an_opset_cannot_say_is_refused_by_name(body, lowest, cause):
    model = to_ir(model_of(body))
    with pytest.raises(TooNew, match=cause):
        downgraded(model, lowest - 1)
    assert downgraded(model, lowest).opset_imports[""] == lowest
