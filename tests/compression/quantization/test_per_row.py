import numpy as np
import onnx
import pytest

from tests import tiny
from tests.graph.models import to_ir, to_proto
from toolkit.compression.quantization.per_row import quantize_matmuls

random = np.random.default_rng(0)


def quantize_in_place(proto, bits):
    model = to_ir(proto)
    count = quantize_matmuls(model, bits, {})
    proto.CopyFrom(to_proto(model))
    return count


@pytest.mark.parametrize("opset", [13, 18])
def test_rows_of_any_size_keep_their_precision(opset):
    weights = random.normal(size=(64, 32))
    model = tiny.dense(weights, opset)
    assert quantize_in_place(model, 7) == 1
    onnx.checker.check_model(model, full_check=True)
    x = (random.normal(size=(4, 64)) * [[1e-4], [1], [1e4], [0]]).astype(np.float32)
    got = tiny.bare_run(model, {"x": x})
    assert max(map(tiny.relative_error, got[:3], x[:3] @ weights)) < 0.03
    assert not got[3].any()


def test_the_worst_case_does_not_overflow():
    model = tiny.dense(np.ones((256, 16)))
    quantize_in_place(model, 7)
    got = tiny.bare_run(model, {"x": np.ones((3, 256), np.float32)})
    np.testing.assert_allclose(got, 256, rtol=1e-5)


def test_gemm_keeps_its_transpose_factor_and_bias():
    weights, bias = random.normal(size=(20, 40)), random.normal(size=20)
    gemm = tiny.node("Gemm", ["x", "w", "b"], ["y"], transB=1, alpha=0.5)
    model = tiny.build([gemm], {"x": ["n", 40]}, {"y": ["n", 20]}, {"w": weights, "b": bias})
    assert quantize_in_place(model, 7) == 1
    x = random.normal(size=(5, 40)).astype(np.float32)
    assert tiny.relative_error(tiny.bare_run(model, {"x": x}), x @ weights.T / 2 + bias) < 0.03


def test_an_answer_depends_on_neither_neighbours_nor_padding():
    model = tiny.text_net()
    quantize_in_place(model, 7)
    row = [2, 6, 9, 3]
    alone = tiny.bare_run(model, tiny.tokens(row))[0]
    crowded = tiny.bare_run(model, tiny.tokens([2, *range(4, 16), 3], row, [2, 3]))[1]
    np.testing.assert_allclose(crowded, alone, atol=1e-5)
    assert tiny.relative_error(alone, tiny.bare_run(tiny.text_net(), tiny.tokens(row))) < 0.1


def test_float_weights_are_dropped():
    model = tiny.dense(random.normal(size=(128, 128)))
    before = model.ByteSize()
    quantize_in_place(model, 8)
    assert model.ByteSize() < before / 3
