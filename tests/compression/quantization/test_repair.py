import json

import numpy as np
import onnx
import pytest

import toolkit
from tests import ruined, tiny
from tests.inline_jobs import inline_jobs  # noqa: F401
from tests.published import bare_outputs, normal, saved
from tests.ruined import arrays, snr_db
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.quantization import ranges
from toolkit.compression.quantization.check import split
from toolkit.errors import GateError, InputError

RECIPES = pytest.mark.parametrize("recipe", ["plain", "fitted"])


def int8(model, samples, **options):
    data = arrays(model.with_name("calibration.npz"), x=samples)
    return toolkit.get(model, **{"variant": "int8", "calibration": data, **options})


def both(model, made, x, name="y"):
    return (bare_outputs(path, x=x)[name] for path in (model, made.model_file))


def repairs_of(made):
    return {own.layers: own.remedy for own in made.bundle.info.quantization.check.repairs}


@RECIPES
def test_boxes_and_scores_get_scales_of_their_own_without_any_repair(tmp_path, recipe):
    model = ruined.boxes_and_scores(tmp_path)
    made = int8(model, normal(80, 3, 12, 12), recipe=recipe)
    right, found = both(model, made, normal(16, 3, 12, 12, seed=1))
    assert min(snr_db(right[:, part], found[:, part]) for part in (slice(4), slice(4, 6))) > 25
    check = made.bundle.info.quantization.check
    assert (check.samples, check.held_back, check.repairs, check.failure) == (16, 16, (), None)
    assert [own.channels for own in check.outputs] == [(0, 4), (4, 6)]


@RECIPES
def test_small_matmuls_on_tokens_stay_in_float_beside_convolutions(tmp_path, recipe):
    nodes = [
        tiny.node("Conv", ["x", "filters"], ["map"]),
        tiny.node("Reshape", ["map", "shape"], ["tokens"]),
        tiny.node("MatMul", ["tokens", "small"], ["decoded"]),
        tiny.node("Flatten", ["decoded"], ["flat"]),
        tiny.node("MatMul", ["flat", "head"], ["y"]),
    ]
    shapes = {"filters": (32, 16, 9, 9), "small": (16, 16), "head": (512, 16)}
    weights = {name: normal(*shape) / 10 for name, shape in shapes.items()}
    weights["shape"] = np.array([0, 32, 16])
    graph = tiny.build(nodes, {"x": ["n", 16, 12, 12]}, {"y": ["n", 16]}, weights)
    made = int8(tiny.save(graph, tmp_path / "m.onnx"), normal(80, 16, 12, 12), recipe=recipe)
    stored = onnx.load(made.model_file).graph.initializer
    types = {tuple(own.dims): own.data_type for own in stored}
    assert types[shapes["small"]] == onnx.TensorProto.FLOAT
    assert types[shapes["filters"]] == types[shapes["head"]] == onnx.TensorProto.INT8


@RECIPES
def test_only_the_filter_bank_before_a_logarithm_stays_in_float(tmp_path, recipe):
    model, sounds = ruined.spectrogram(tmp_path), ruined.sounds(64, 1)
    unrepaired = int8(model, ruined.sounds(100, 0), recipe=recipe, max_drop=100)
    assert snr_db(*both(model, unrepaired, sounds)) < 15
    made = int8(model, ruined.sounds(100, 0), recipe=recipe)
    assert snr_db(*both(model, made, sounds)) > 25
    assert repairs_of(made) == {("bank",): "float"}
    assert made.bundle.info.quantization.recipe.startswith("static scales for 2 layers")


@pytest.mark.real
def test_the_repair_holds_on_openvino(tmp_path):
    model = ruined.spectrogram(tmp_path)
    made, data = (
        int8(model, ruined.sounds(100, 0)),
        arrays(tmp_path / "d.npz", x=ruined.sounds(20, 1)),
    )
    assert toolkit.evaluate(made.path, data, baseline=model, backend="openvino", max_drop=1).passed


@pytest.mark.parametrize("recipe", ["plain", "fitted", "static"])
def test_raw_columns_keep_their_answers(tmp_path, recipe):
    model = ruined.perceptron(tmp_path)
    made = int8(model, ruined.columns(500, 0), recipe=recipe)
    right, found = both(model, made, ruined.columns(2000, 1), "logits")
    assert (right.argmax(1) == found.argmax(1)).mean() > 0.97
    assert ("middle",) not in repairs_of(made)


def test_a_pruned_model_is_repaired_too(tmp_path):
    model = ruined.spectrogram(tmp_path)
    made = int8(model, ruined.sounds(100, 0), variant="pruned-int8", prune=0.1)
    assert repairs_of(made) == {("bank",): "float"}
    assert snr_db(*both(model, made, ruined.sounds(64, 1))) > 15


@RECIPES
@pytest.mark.parametrize("top_k", [False, True])
def test_rare_high_scores_survive_in_int8(tmp_path, recipe, top_k):
    model = ruined.rare_objects(tmp_path, top_k)
    made = int8(model, ruined.scenes(80, 0), recipe=recipe)
    right, found = both(model, made, ruined.scenes(32, 1))
    assert (right > 0.8).sum() >= 32
    assert (found[right > 0.8] > 0.7).all()
    assert "float" not in repairs_of(made).values()


def test_clipping_that_loses_the_objects_is_undone_at_no_cost(tmp_path, monkeypatch):
    from toolkit.compression.calibration.samples import read_calibration
    from toolkit.compression.jobs import QuantizeSettings, quantize, target_for

    least_error = ranges._with_least_error
    monkeypatch.setattr(ranges, "_with_least_error", lambda *a: np.multiply(least_error(*a), 0.7))
    bundle = toolkit.get(ruined.rare_objects(tmp_path), variant="float").bundle
    data = arrays(tmp_path / "scenes.npz", x=ruined.scenes(80, 0))
    calibration = read_calibration(data, bundle, toolkit.data.Columns())
    (folder := tmp_path / "made").mkdir()
    made = quantize(bundle, folder, QuantizeSettings(target_for(toolkit.detect())), calibration)
    check = made.info.quantization.check
    assert ({own.remedy for own in check.repairs}, check.failure) == ({"unclipped"}, None)


def test_get_says_what_stayed_in_float_and_why(cli, tmp_path):
    model = ruined.spectrogram(tmp_path)
    data = arrays(tmp_path / "sounds.npz", x=ruined.sounds(100, 0))
    said = " ".join(cli("get", model, "--calibration", data).out.split())
    assert "published, int8" in said
    assert "passed against float on 20 calibration samples (held back)" in said
    assert "bank: kept in float, as int8 here alone left y at" in said


def test_what_cannot_be_repaired_is_not_handed_over(cli, tmp_path):
    model = ruined.perceptron(tmp_path, hidden=False)
    data = arrays(tmp_path / "rows.npz", x=ruined.columns(500, 0))
    chosen = toolkit.get(model, calibration=data)
    assert chosen.variant == "float"
    assert "too far from float" in chosen.reason
    output = tmp_path / "out"
    ran = cli("get", model, "--variant", "int8", "--calibration", data, "--output", output)
    ran.refused(1, "logits loses", "--variant float", "--max-drop")
    assert not output.exists()
    with pytest.raises(GateError):
        toolkit.load(model, variant="int8", calibration=data)
    assert toolkit.get(model, variant="int8", calibration=data, max_drop=100).variant == "int8"
    other = arrays(tmp_path / "other.npz", x=ruined.columns(200, 1))
    measured = toolkit.evaluate(model, other, variant="int8", calibration=data, max_drop=1)
    assert measured.passed is False


def test_max_drop_tightens_the_limit(tmp_path):
    model, samples = ruined.boxes_and_scores(tmp_path), normal(80, 3, 12, 12)
    with pytest.raises(GateError, match="the limit is 0"):
        int8(model, samples, max_drop=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"variant": "int8"}, "needs sample inputs"),
        ({"variant": "float"}, "is for int8"),
        ({"max_drop": -1}, "cannot be -1"),
        ({"max_drop": float("nan")}, "cannot be nan"),
    ],
)
def test_a_max_drop_that_cannot_be_used_is_refused(tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        toolkit.get(ruined.perceptron(tmp_path), **{"max_drop": 1, **options})


def test_with_no_data_an_unmeasured_kind_stays_float(cli, tmp_path):
    model = ruined.perceptron(tmp_path)
    chosen = toolkit.get(model)
    assert chosen.variant == "float"
    assert "--calibration" in chosen.reason
    asked = cli("get", model, "--variant", "int8")
    assert "not measured" in asked.out
    assert "far from float" not in asked.err


def test_the_samples_that_check_take_no_part_in_calibrating(tmp_path):
    bundle = toolkit.get(ruined.perceptron(tmp_path), variant="float").bundle
    rows = np.arange(100, dtype=np.float32).repeat(24).reshape(100, 24)
    parts = split(Calibration(arrays(tmp_path / "rows.npz", x=rows), 100), flops=1000)
    used, held = (
        {int(own["x"][0, 0]) for own in part.inputs(bundle)}
        for part in (parts.calibration, parts.checking)
    )
    assert held == set(range(2, 100, 5))
    assert used == set(range(100)) - held


def test_one_sample_is_enough_and_is_not_called_held_back(tmp_path):
    made = int8(ruined.boxes_and_scores(tmp_path), normal(1, 3, 12, 12), recipe="plain")
    assert str(made.bundle.info.quantization.check).endswith("1 calibration sample (0 held back)")


def embedder(folder, table):
    text = """g (int64[n, 6] x) => (float[n, 6, 32] y) {
        rows = Gather(table, x)
        y = MatMul(rows, weights)
    }"""
    return saved(folder, text, table=table, weights=normal(32, 32))


def test_an_embedding_table_is_int8_and_the_size_is_the_models(tmp_path):
    model, ids = embedder(tmp_path, normal(4000, 32)), np.arange(600).reshape(100, 6) * 6
    made = toolkit.get(model, variant="int8")
    assert made.size_bytes < 0.33 * model.stat().st_size
    assert snr_db(*both(model, made, ids)) > 35
    assert "1 embedding table" in json.dumps(made.to_json())


def test_a_table_whose_columns_differ_in_size_stays_in_float(tmp_path):
    table = normal(4000, 32) * np.logspace(-3, 0, 32, dtype=np.float32)
    made = toolkit.get(embedder(tmp_path, table), variant="int8")
    stored = {own.name: own for own in onnx.load(made.model_file).graph.initializer}
    assert np.array_equal(onnx.numpy_helper.to_array(stored["table"]), table)
