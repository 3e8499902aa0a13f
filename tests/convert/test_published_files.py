"""ONNX files as people publish them, against what ONNX Runtime makes of the original file."""

import numpy as np
import onnx
import pytest

import toolkit
from tests import tiny
from tests.inline_jobs import inline_jobs  # noqa: F401
from tests.published import bare_outputs, denoiser, normal, predictions, saved, voice_detector
from toolkit.benchmark.timing import timing_inputs
from toolkit.errors import InputError


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def test_an_old_file_becomes_a_standard_graph(tmp_path):
    text = """g (float[1, 3, 8, 8] x) => (float[1, 4, 6, 6] y) {
        scaled = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)
        y = Conv(scaled, w)
    }"""
    path, x = saved(tmp_path, text, 7, w=normal(4, 3, 3, 3)), normal(1, 3, 8, 8)
    made = onnx.load(toolkit.get(path, variant="float").bundle.model_path)
    onnx.checker.check_model(made)
    assert (made.opset_import[0].version, [own.name for own in made.graph.input]) == (13, ["x"])
    want = bare_outputs(path, x=x)["y"]
    np.testing.assert_allclose(bare_outputs(made, x=x)["y"], want, atol=1e-5)


def test_a_file_that_is_too_old_for_the_runtime_is_upgraded(tmp_path):
    text = "g (float[2, 3] x) => (float[2, 3] y) { y = Add<broadcast = 1>(x, w) }"
    path, x = saved(tmp_path, text, 6, w=normal(3)), normal(2, 3)
    np.testing.assert_allclose(toolkit.load(path).infer({"x": x})["y"], x + normal(3))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("float16", "a = MatMul(x, w) y = Tanh(a)"),
        ("float", "h = Cast<to = 10>(x) a = MatMul(h, w) b = Tanh(a) y = Cast<to = 1>(b)"),
        ("float", "wide = Cast<to = 1>(w) a = MatMul(x, wide) y = Tanh(a)"),
    ],
)
def test_half_precision_is_computed_in_float32_behind_the_same_interface(tmp_path, kind, body):
    text = f"g ({kind}[n, 8] x) => ({kind}[n, 4] y) {{ {body} }}"
    path = saved(tmp_path, text, w=normal(8, 4).astype(np.float16))
    x = normal(5, 8).astype(np.float16 if kind == "float16" else np.float32)
    made = onnx.load(toolkit.get(path, variant="float").bundle.model_path)
    (product,) = (node for node in made.graph.node if node.op_type == "MatMul")
    weights = {tensor.name: tensor.data_type for tensor in made.graph.initializer}
    assert weights[product.input[1]] == onnx.TensorProto.FLOAT
    found, want = bare_outputs(made, x=x)["y"], bare_outputs(path, x=x)["y"]
    assert found.dtype == want.dtype
    np.testing.assert_allclose(found, want, atol=5e-3)


def test_a_bfloat16_interface_becomes_float32(tmp_path):
    w = np.array([2, 0.5], onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    path = saved(tmp_path, "g (bfloat16[n, 2] x) => (bfloat16[n, 2] y) { y = Mul(x, w) }", w=w)
    assert toolkit.load(path).infer({"x": np.float32([[3, 3]])})["y"].tolist() == [[6, 1.5]]


def test_half_precision_inside_a_branch(tmp_path):
    text = """g (float16[n, 2] x, bool flag) => (float16[n, 2] y, float16[n, 2] z) {
        y = If(flag) <
            then_branch = t () => (float16[n, 2] a) { a = Mul(x, w) },
            else_branch = e () => (float16[n, 2] b) { b = Neg(x) }>
        z = Add(y, y)
    }"""
    path = saved(tmp_path, text, w=np.float16([2, 3]))
    found = toolkit.load(path).infer({"x": np.float16([[1, 2]]), "flag": np.array(True)})
    assert (found["y"].tolist(), found["z"].tolist()) == ([[2, 6]], [[4, 12]])


def test_a_list_of_maps_keeps_its_keys(tmp_path):
    text = """g (float[?, 2] x) => (string[?] label, seq(map(string, float)) chances) {
        label, raw = ai.onnx.ml.LinearClassifier<classlabels_strings = ["keep", "drop"],
            coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0],
            post_transform = "SOFTMAX">(x)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = ["keep", "drop"]>(raw)
    }"""
    path, x = saved(tmp_path, text, 9), normal(6, 2)
    want, found = bare_outputs(path, x=x), predictions(path, npz(tmp_path, x=x))
    assert [own["outputs"]["label"] for own in found] == want["label"].tolist()
    assert [own["outputs"]["chances"] for own in found] == list(map(pytest.approx, want["chances"]))


def test_texts_go_in_and_come_out(tmp_path):
    text = """g (string[?, 1] city) => (float[?, 1, 2] hot, string[?, 1] same) {
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "Łódź"], zeros = 0>(city)
        same = Identity(city)
    }"""
    path = saved(tmp_path, text)
    (found,) = predictions(path, npz(tmp_path, city=np.array([["Łódź"]])))
    assert (found["values"].tolist(), found["outputs"]["same"].tolist()) == ([[0, 1]], ["Łódź"])
    assert timing_inputs(toolkit.get(path).bundle, 4, None)["city"].shape == (4, 1)


@pytest.mark.parametrize(
    ("kind", "body", "want"),
    [
        (
            "seq(float[?, ?])",
            "n = Neg(x) y = SequenceConstruct(x, n)",
            {"y_0": [1, 2, 3], "y_1": [-1, -2, -3]},
        ),
        ("seq(float[?])", "y = SplitToSequence<keepdims = 0>(x)", {"y": [1, 2, 3]}),
        ("seq(float[?])", "y = SplitToSequence<axis = 1, keepdims = 0>(x)", {"y": [1, 2, 3]}),
        (
            "seq(float[?, ?])",
            "y = SplitToSequence<axis = 1>(x, parts)",
            {"y": [1, 2, 3], "y_shapes": [[1, 1], [1, 2]]},
        ),
        ("optional(float[?, 3])", "y = Optional(x)", {"y": [1, 2, 3]}),
        ("optional(float[?, 3])", "y = Optional<type = float[?, 3]>()", {"y": []}),
    ],
)
def test_sequences_and_optional_values_become_tensors(tmp_path, kind, body, want):
    path = saved(tmp_path, f"g (float[?, 3] x) => ({kind} y) {{ {body} }}", parts=np.array([1, 2]))
    (found,) = predictions(path, npz(tmp_path, x=np.float32([[1, 2, 3]])))
    outputs = found.get("outputs", {"y": found["values"]})
    assert {name: value.tolist() for name, value in outputs.items()} == want


def test_an_input_that_is_no_tensor_is_named(tmp_path):
    text = "g (seq(float[2]) parts) => (float[?] y) { y = ConcatFromSequence<axis = 0>(parts) }"
    with pytest.raises(InputError, match="'parts' is not a tensor"):
        toolkit.get(saved(tmp_path, text))


@pytest.mark.parametrize("batch", ["?", "batch"])
def test_a_state_is_timed_with_its_batch_on_the_second_axis(tmp_path, batch):
    bundle = toolkit.get(voice_detector(tmp_path, batch), shapes={"input": (1, 48)}).bundle
    names = "input", "state", "sr", "speech", "next_state"
    assert list(map(bundle.info.batch_axis, names)) == [0, 1, None, 0, 1]
    inputs = timing_inputs(bundle, 4, None)
    assert [own.shape for own in inputs.values()] == [(4, 48), (2, 4, 8), ()]
    assert inputs["sr"] == 16000


@pytest.mark.parametrize(
    ("arrange", "rate"),
    [
        (lambda state: state, np.array(8000)),
        (lambda state: state.swapaxes(0, 1), np.full(5, 8000)),
        (lambda state: state.swapaxes(0, 1)[:, :, None], np.array(8000)),
    ],
)
def test_a_state_is_read_in_each_of_its_layouts(tmp_path, arrange, rate):
    path, frames, state = voice_detector(tmp_path), normal(5, 32), normal(2, 5, 8)
    want = bare_outputs(path, input=frames, state=state, sr=np.array(8000))
    found = predictions(path, npz(tmp_path, state=arrange(state), input=frames, sr=rate))
    np.testing.assert_allclose([own["values"] for own in found], want["speech"], atol=1e-6)
    states = np.stack([own["outputs"]["next_state"] for own in found], 1)
    np.testing.assert_allclose(states, want["next_state"], atol=1e-6)


def test_a_state_whose_samples_could_be_on_either_axis_is_refused(tmp_path):
    data = npz(tmp_path, input=normal(2, 32), state=normal(2, 2, 8), sr=np.array(8000))
    with pytest.raises(InputError, match="Save it as 2x2x1x8"):
        predictions(voice_detector(tmp_path), data)


@pytest.mark.parametrize("caches", [normal(3, 6), normal(4, 3, 6)])
def test_a_cache_with_no_batch_axis_goes_in_and_comes_out_whole(tmp_path, caches):
    frames = normal(4, 6)
    found = predictions(denoiser(tmp_path), npz(tmp_path, frame=frames, cache=caches))
    np.testing.assert_allclose([own["outputs"]["kept"] for own in found], caches + frames[:, None])


def test_the_batch_may_follow_the_steps(tmp_path):
    text = """g (float[?, ?, 4] x, float[1, ?, 3] h) => (float[?, 1, ?, 3] y, float[1, ?, 3] last) {
        y, last = RNN<hidden_size = 3>(x, w, r, "", "", h)
    }"""
    path = saved(tmp_path, text, w=normal(1, 3, 4), r=normal(1, 3, 3))
    bundle = toolkit.get(path, shapes={"x": (7, 1, 4)}).bundle
    assert list(map(bundle.info.batch_axis, ("x", "h", "y", "last"))) == [1, 1, 2, 1]
    assert timing_inputs(bundle, 2, None)["x"].shape == (7, 2, 4)


def test_a_state_whose_layers_are_free_too(tmp_path):
    text = """g (float[?, 4] x, float[?, ?, 3] h) => (float[?, ?, 3] last) {
        step = Unsqueeze(x, zero)
        y, last = RNN<hidden_size = 3>(step, w, r, "", "", h)
    }"""
    path = saved(tmp_path, text, w=normal(1, 3, 4), r=normal(1, 3, 3), zero=np.array([0]))
    with pytest.raises(InputError, match="--shape h=1x1x3"):
        toolkit.get(path)
    inputs = {"x": normal(5, 4), "h": normal(1, 5, 3)}
    found = predictions(path, npz(tmp_path, **inputs), shapes={"h": (1, 1, 3)})
    want = bare_outputs(path, **inputs)["last"]
    np.testing.assert_allclose(np.stack([own["values"] for own in found], 1), want, atol=1e-6)


def test_a_detectors_rows_are_not_taken_for_a_batch(tmp_path):
    text = """g (float[1, 4] x) => (float[?, 4] found) {
        rows = Expand(x, three)
        first = Gather<axis = 1>(rows, zero)
        keep = Less(limits, first)
        found = Compress<axis = 0>(rows, keep)
    }"""
    weights = {"three": np.array([3, 4]), "zero": np.int64(0), "limits": np.float32([-9, 9, 19])}
    data = npz(tmp_path, x=np.float32([[-10] * 4, [0] * 4, [20] * 4]))
    found = predictions(saved(tmp_path, text, **weights), data)
    assert [own["values"].shape for own in found] == [(0, 4), (1, 4), (3, 4)]


def test_an_exports_own_embedding_is_used_unless_another_output_is_named(tmp_path, words):
    text = """g (int64[n, t] input_ids) => (float[n, t, 6] tokens, float[n, 3] sentence_embedding) {
        tokens = Gather(table, input_ids)
        best = ReduceMax<axes = [1], keepdims = 0>(tokens)
        sentence_embedding = MatMul(best, dense)
    }"""
    path = saved(tmp_path, text, table=normal(len(tiny.VOCABULARY), 6), dense=normal(6, 3))
    want = bare_outputs(path, input_ids=np.array([tiny.tokenizer().encode("good film").ids]))
    given = {"model": path, "preprocess": words.description["preprocess"]}
    own = toolkit.pipeline("feature-extraction", **given)
    np.testing.assert_allclose(own("good film", pooling=True), want["sentence_embedding"][0], 1e-5)
    np.testing.assert_allclose(own("good film"), want["tokens"])
    named = toolkit.pipeline("feature-extraction", output_name="tokens", **given)
    np.testing.assert_allclose(named("good film", pooling=True), want["tokens"][0].mean(0), 1e-5)
