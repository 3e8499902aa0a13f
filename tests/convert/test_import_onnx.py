import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import toolkit
from tests import tiny
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.benchmark.timing import timing_inputs
from toolkit.commands.run import run as run_in_chunks
from toolkit.data import Columns
from toolkit.errors import InputError

DEFAULTS = {"variant": None, "backend": None, "calibration": None, "columns": Columns()}


@pytest.mark.parametrize("keep", [0, 40, 900])
def test_a_cut_off_file_is_reported(colours, tmp_path, keep):
    (tmp_path / "cut.onnx").write_bytes(colours.model.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"cut\.onnx is damaged"):
        toolkit.get(tmp_path / "cut.onnx")


def test_an_unknown_operator_is_named(tmp_path):
    model = tiny.build([tiny.node("Frobnicate", ["x"], ["y"])], {"x": [1]}, {"y": [1]}, {})
    with pytest.raises(InputError, match="Frobnicate"):
        toolkit.get(tiny.save(model, tmp_path / "odd.onnx"))


def test_weights_in_a_second_file_are_part_of_the_key(tmp_path):
    def answer(factor):
        (tmp_path / "weights").unlink(missing_ok=True)
        model = tiny.dense(np.eye(32) * factor)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
        return toolkit.load(tmp_path / "m.onnx").infer({"x": np.ones((1, 32))})["y"][0, 0]

    assert [answer(2), answer(3)] == [2, 3]
    (tmp_path / "weights").unlink()
    with pytest.raises(InputError, match="weights, which is missing"):
        toolkit.get(tmp_path / "m.onnx")


def test_a_free_image_size_is_asked_for(tmp_path):
    path = tiny.save(tiny.colour_net(side="side"), tmp_path / "free.onnx")
    with pytest.raises(InputError, match="--shape photo=1x3x224x224"):
        toolkit.get(path)
    got = toolkit.get(path, shapes={"photo": (1, 3, 20, 24)})
    assert got.bundle.info.inputs[0].shape == ("batch", 3, "side", "side")
    assert timing_inputs(got.bundle, 2, None)["photo"].shape == (2, 3, 20, 24)
    other = {"photo": np.random.default_rng(0).random((1, 3, 12, 12), np.float32)}
    found = toolkit.load(got.path).infer(other)["scores"]
    np.testing.assert_allclose(found, tiny.bare_run(path, other), atol=1e-5)
    again = toolkit.get(got.path, shapes={"photo": (1, 3, 32, 32)})
    assert timing_inputs(again.bundle, 1, None)["photo"].shape == (1, 3, 32, 32)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"input_name": "image"}, "no input named 'image'.*photo"),
        ({"output_name": "logits"}, "no output named 'logits'.*scores"),
        ({"preprocess": "imagenet"}, "224x224.*batchx3x16x16"),
        ({"preprocess": "imagnet"}, "Did you mean 'imagenet'"),
        ({"task": "image-clasification"}, "Did you mean 'image-classification'"),
        ({"shapes": {"photo": (1, 3, 8, 8)}}, "does not fit"),
        ({"max_length": 9}, "no tokenizer"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(colours, description, message):
    with pytest.raises(InputError, match=message):
        toolkit.get(colours.model, **description)


def run(model, inputs, top_k, **options):
    with run_in_chunks(model, inputs, {"top_k": top_k}, **options) as (_, chunks):
        return [own for chunk in chunks for own in chunk]


def test_labels_must_be_as_many_as_the_classes(colours, words):
    with pytest.raises(InputError, match=r"2 labels.*3 classes"):
        toolkit.get(colours.model, labels=words.description["labels"])


def test_preprocessing_is_never_guessed(colours):
    with pytest.raises(InputError, match="--preprocess"):
        run(colours.model, [str(colours.data)], 1, task="image-classification", **DEFAULTS)


def test_a_model_that_ends_in_softmax_is_not_given_another(colours, tmp_path):
    model = tiny.colour_net(batch=2)
    model.graph.node.append(tiny.node("Softmax", ["scores"], ["shares"]))
    model.graph.output[0].name = "shares"
    ours, plain = (
        run(path, [str(colours.data / "green")] * 2, 3, **colours.description, **DEFAULTS)[-1]
        for path in (tiny.save(model, tmp_path / "soft.onnx"), colours.model)
    )
    assert [c["score"] for c in ours["top"]] == pytest.approx(
        [c["score"] for c in plain["top"]], abs=1e-6
    )


def test_a_file_with_whole_batch_scales_is_int8_and_runs_rows_singly(words, tmp_path):
    path = tmp_path / "dynamic.onnx"
    quantize_dynamic(words.model, path, reduce_range=True)
    assert toolkit.get(path).variant == "int8"
    texts = ["good film", "the film was not warm and not funny", "dull"]
    together = run(path, texts, 1, **words.description, **DEFAULTS)
    assert together == [run(path, [t], 1, **words.description, **DEFAULTS)[0] for t in texts]


def with_outputs(tmp_path, nodes, outputs, weights=None, batch="batch"):
    """The colour model, with more nodes on its scores and other outputs."""
    model = tiny.colour_net(batch)
    extra = tiny.build(nodes, {}, outputs, weights or {}).graph
    del model.graph.output[:]
    for part in ("node", "output", "initializer"):
        getattr(model.graph, part).extend(getattr(extra, part))
    return tiny.save(model, tmp_path / "changed.onnx")


def top_of(path, colours, colour, **options):
    preprocess = colours.description["preprocess"]
    photos = [str(colours.data / colour)]
    return run(path, photos, 3, preprocess=preprocess, **options, **DEFAULTS)[0]["top"]


def test_each_output_has_its_own_activation(colours, tmp_path):
    nodes = [
        tiny.node("ArgMax", ["scores"], ["best_ids"], axis=1),
        tiny.node("Softmax", ["scores"], ["soft"]),
        tiny.node("Cast", ["soft"], ["shares"], to=1),
    ]
    outputs = {"best_ids": ["batch", 1], "shares": ["batch", 3], "scores": ["batch", 3]}
    bundle = toolkit.get(with_outputs(tmp_path, nodes, outputs)).path
    want = top_of(colours.model, colours, "blue")[0]
    for name in (None, "scores"):
        got = top_of(bundle, colours, "blue", output_name=name)[0]
        assert (got["index"], got["score"]) == (2, pytest.approx(want["score"]))
    with pytest.raises(InputError, match="not one score for each class"):
        top_of(bundle, colours, "blue", output_name="best_ids")


def test_one_logit_is_two_classes(colours, tmp_path):
    nodes = [tiny.node("MatMul", ["scores", "greenness"], ["logit"])]
    weights = {"greenness": np.array([[-1.0], [1], [-1]])}
    path = with_outputs(tmp_path, nodes, {"logit": ["batch", 1]}, weights)
    red, green = (top_of(path, colours, colour) for colour in ("red", "green"))
    assert (red[0]["index"], green[0]["index"]) == (0, 1)
    assert green[0]["score"] + green[1]["score"] == pytest.approx(1)


def test_scores_without_a_batch_axis(colours, tmp_path):
    path = with_outputs(tmp_path, [tiny.node("Squeeze", ["scores"], ["y"])], {"y": [3]}, batch=1)
    assert top_of(path, colours, "green")[0]["index"] == 1


@pytest.mark.parametrize(("shape", "batch"), [([4, 8], 4), (["n", 8], 1), ([8], 1)])
def test_bench_needs_only_the_file(tmp_path, shape, batch):
    nodes = [
        tiny.node("RandomNormalLike", ["x"], ["noise"]),
        tiny.node("Add", ["noise", "shift"], ["y"]),
    ]
    model = tiny.build(nodes, {"x": shape, "shift": [8]}, {"y": shape}, {})
    (row,) = toolkit.bench(tiny.save(model, tmp_path / "odd.onnx"), duration=0.08).rows
    assert (row.batch, row.error) == (batch, None)
