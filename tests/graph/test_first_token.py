import numpy as np
import onnx
from onnx import numpy_helper

from tests import tiny
from tests.graph.models import to_ir, to_proto
from toolkit.graph.optimizations.first_token import keep_first_token

BATCH = tiny.tokens([2, 5, 6, 7, 9, 3], [2, 13, 3])


def test_it_is_exact_and_stops_at_attention():
    changed = to_ir(tiny.text_net())
    assert keep_first_token(changed, BATCH) == 3
    model = to_proto(changed)
    onnx.checker.check_model(model, full_check=True)
    want = tiny.bare_run(tiny.text_net(), BATCH)
    np.testing.assert_allclose(tiny.bare_run(model, BATCH), want, atol=1e-5)
    model.graph.output.insert(0, onnx.ValueInfoProto(name="wide"))
    assert tiny.bare_run(model, BATCH).shape == (2, 1, 64)


def test_tokens_that_are_an_output_are_all_computed():
    model = tiny.text_net()
    model.graph.output.append(onnx.helper.make_tensor_value_info("tokens", 1, ["b", "n", 32]))
    assert keep_first_token(to_ir(model), BATCH) == 0


def test_a_head_on_another_token_is_left_alone():
    model = tiny.text_net()
    index = next(tensor for tensor in model.graph.initializer if tensor.name == "first")
    index.CopyFrom(numpy_helper.from_array(np.array(-1), "first"))
    assert keep_first_token(to_ir(model), BATCH) == 0
