import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import toolkit
from tests import tiny
from tests.graph.models import to_ir, to_proto
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.compression.jobs import target_for
from toolkit.compression.quantization.placement import range_rules
from toolkit.compression.quantization.plain import round_to_nearest
from toolkit.errors import InputError

PHOTOS = np.random.default_rng(0).uniform(-0.4, 1.6, (12, 3, 16, 16)).astype(np.float32)


@pytest.fixture
def arrays(tmp_path):
    np.savez(tmp_path / "inputs.npz", photo=PHOTOS)
    return tmp_path / "inputs.npz"


def largest_weight(path):
    arrays = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    return max(np.abs(array.astype(int)).max() for array in arrays if array.dtype == np.int8)


@pytest.mark.parametrize(("opset", "batch"), [(11, "batch"), (17, "batch"), (17, 1)])
def test_a_residual_network_runs_on_integer_kernels(tmp_path, arrays, opset, batch):
    path = tiny.save(tiny.colour_net(batch, opset), tmp_path / "net.onnx")
    got = toolkit.get(path, variant="int8", calibration=arrays)
    assert got.bundle.info.quantization.calibration == "12 samples of inputs.npz"
    onnx.checker.check_model(got.model_file, full_check=True)
    inputs = {"photo": PHOTOS[:1]}
    want = tiny.bare_run(path, inputs)
    assert tiny.relative_error(tiny.bare_run(got.model_file, inputs), want) < 0.02

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(got.model_file, options)
    operators = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert operators.count("QLinearConv") == 2
    assert "QLinearAdd" in operators
    assert not {"Conv", "BatchNormalization", "Relu"} & set(operators)


def test_a_photo_does_not_depend_on_its_neighbours(colours, arrays):
    model = toolkit.load(colours.model, variant="int8", calibration=arrays)
    crowd = np.concatenate([PHOTOS[:1], 100 * PHOTOS[1:]])
    alone = model.infer({"photo": PHOTOS[:1]})["scores"]
    np.testing.assert_allclose(model.infer({"photo": crowd})["scores"][:1], alone, atol=1e-6)


@pytest.mark.parametrize(("last_width", "is_rounded"), [(4, False), (64, True)])
def test_a_small_last_layer_of_an_upscaler_is_not_rounded(last_width, is_rounded):
    nodes = [
        tiny.node("Conv", ["x", "w1"], ["a"]),
        tiny.node("Conv", ["a", "w2"], ["b"]),
        tiny.node("DepthToSpace", ["b"], ["y"], blocksize=2),
    ]
    weights = {"w1": np.ones((8, 8, 3, 3)), "w2": np.ones((last_width, 8, 1, 1))}
    model = tiny.build(nodes, {"x": [1, 8, 4, 4]}, {"y": [1, last_width // 4, 4, 4]}, weights)
    assert ("b" in range_rules(to_ir(model))) == is_rounded


def test_a_channel_that_seldom_fires_does_not_take_the_levels_of_the_others(tmp_path):
    nodes = [
        tiny.node("Conv", ["x", "w1", "b1"], ["a"]),
        tiny.node("Relu", ["a"], ["r"]),
        tiny.node("Conv", ["r", "w2"], ["y"]),
    ]
    weights = {
        "w1": np.eye(2).reshape(2, 2, 1, 1),
        "b1": np.array([0, -0.5]),
        "w2": np.ones((1, 2, 1, 1)),
    }
    model = tiny.build(nodes, {"x": ["n", 2, 16, 16]}, {"y": ["n", 1, 16, 16]}, weights)
    path = tiny.save(model, tmp_path / "net.onnx")
    x = np.random.default_rng(0).integers(0, 256, (200, 2, 16, 16)).astype(np.float32) / 255
    x[:, 1] = 0
    x[150::10, 1] = 1
    np.savez(tmp_path / "x.npz", x=x)
    got = toolkit.get(path, variant="int8", calibration=tmp_path / "x.npz")
    found, want = (tiny.bare_run(own, {"x": x}) for own in (got.model_file, path))
    assert tiny.relative_error(found, want) < 0.005


def test_a_dead_channel_keeps_its_bias():
    conv = tiny.node("Conv", ["x", "w", "b"], ["y"])
    weights = {"w": np.array([1e-12, 1]).reshape(2, 1, 1, 1), "b": np.array([0.5, 0.0])}
    model = tiny.build([conv], {"x": [1, 1, 2, 2]}, {"y": [1, 2, 2, 2]}, weights)
    round_to_nearest(model := to_ir(model), {"x": (0, 1), "y": (0, 1)}, 7)
    got = tiny.bare_run(to_proto(model), {"x": np.ones((1, 1, 2, 2), np.float32)})
    np.testing.assert_allclose(got[0, :, 0, 0], [0.5, 1], atol=0.01)


@pytest.mark.parametrize(
    ("target", "largest"),
    [("zen3", 64), ("skylake_avx512", 64), ("zen4", 127), ("neoverse_v1", 127)],
)
def test_weights_are_as_wide_as_the_target_can_sum(words, target, largest):
    assert (
        largest_weight(toolkit.get(words.model, variant="int8", target=target).model_file)
        == largest
    )


def test_every_capture_gets_a_recipe_that_cannot_overflow(shared):
    import json

    for name, expected in json.loads((shared / "cpus/expected.json").read_text()).items():
        wide = expected["arch"] == "aarch64" or any("vnni" in flag for flag in expected["has"])
        assert bool(target_for(toolkit.detect(shared / "cpus" / name)).any_features) == wide, name


def test_a_convolutional_model_without_data_says_what_to_bring(colours):
    with pytest.raises(InputError, match="--calibration"):
        toolkit.get(colours.model, variant="int8")


def test_arrays_of_the_wrong_name_are_refused(colours, tmp_path):
    np.savez(tmp_path / "inputs.npz", image=PHOTOS)
    with pytest.raises(InputError, match=r"named image.*takes photo"):
        toolkit.get(colours.model, variant="int8", calibration=tmp_path / "inputs.npz")
