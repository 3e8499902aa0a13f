"""`eval` and `tune` on models with outputs of several kinds."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import toolkit
from tests import ruined, tiny
from tests.published import normal, parsed
from tests.ruined import arrays
from toolkit.benchmark import head_to_head, rounds
from toolkit.bundle import Accuracy, write_info
from toolkit.errors import InputError

DETECTOR = """g (float[n, 100, 8] x) => (float[n, 100, 5] found, float[n, 100, 2] depth) {
    boxes = MatMul(x, box_weights)
    a = MatMul(x, score_weights)
    logits = Add(a, bias)
    scores = Sigmoid(logits)
    found = Concat<axis = 2>(boxes, scores)
    depth = MatMul(x, depth_weights)
}"""


def write(path, text, **weights):
    return tiny.save(parsed(text, **weights), path)


def detector(path, bias=-8, depth=1):
    weights = {"box_weights": 40 * normal(8, 4), "score_weights": 1.5 * normal(8, 1)}
    return write(
        path, DETECTOR, **weights, bias=np.float32(bias), depth_weights=depth * normal(8, 2)
    )


@pytest.fixture
def gate(cli, tmp_path):
    source = detector(tmp_path / "source.onnx")
    data = arrays(tmp_path / "cells.npz", x=normal(60, 100, 8))
    return lambda model, *more: cli(
        "eval", model, "--baseline", source, "--data", data, "--max-drop", 1, *more
    )


def test_every_part_of_every_output_is_reported(gate, tmp_path):
    (row,) = gate(detector(tmp_path / "close.onnx", bias=-8.001), "--json").json["rows"]
    assert [(own["name"], own["kind"]) for own in row["outputs"]] == [
        ("found", "values"),
        ("found", "scores"),
        ("depth", "values"),
    ]
    assert all(own["agreement"] > 99.9 and own["snr_db"] > 40 for own in row["outputs"])


def test_a_model_is_as_good_as_its_worst_output(gate, tmp_path):
    gate(detector(tmp_path / "blind.onnx", bias=-80)).refused(
        1, "100.00 points in found[:, :, 4:5]"
    )
    flat = detector(tmp_path / "flat.onnx", depth=0)
    gate(flat).refused(1, "points in depth")
    assert gate(flat, "--output-kind", "depth=ignore").code == 0


@pytest.mark.parametrize(
    ("given", "words"),
    [("nothing=values", "depth"), ("depth=value", "values"), ("depth=classes:7", "no axis 7")],
)
def test_a_wrong_output_kind_is_refused(gate, tmp_path, given, words):
    gate(detector(tmp_path / "own.onnx", bias=-7), "--output-kind", given).refused(2, words)


def test_kinds_are_saved_in_the_bundle(tmp_path):
    model = detector(tmp_path / "own.onnx")
    toolkit.get(model, output_kinds={"depth": "embedding"}, output=tmp_path / "bundle")
    outputs = toolkit.get(tmp_path / "bundle").to_json()["outputs"]
    assert [own["kind"] for own in outputs] == ["values", "scores", "embedding"]


@pytest.mark.slow
def test_an_output_that_could_be_two_kinds_gets_no_verdict_that_depends_on_which(
    cli, tmp_path, monkeypatch
):
    text = "g (float[n, 8] x) => (float[n, 5] y) { y = MatMul(x, weights) }"
    source, doubled = (
        write(tmp_path / f"{n}.onnx", text, weights=n * normal(8, 5)) for n in (1, 2)
    )
    data = arrays(tmp_path / "rows.npz", x=normal(100, 8))
    command = "eval", doubled, "--baseline", source, "--data", data, "--max-drop", 1
    cli(*command).refused(2, "--output-kind y=classes or --output-kind y=values")
    assert cli(*command, "--output-kind", "y=classes").code == 0
    assert cli(*command, "--output-kind", "y=values").code == 1
    # Only compare's verdict on accuracy matters here, so it times as little as it can.
    monkeypatch.setattr(head_to_head, "_REPEATS", 2)
    with pytest.raises(InputError, match="y=values"):
        toolkit.compare(source, doubled, data=data, duration=0.02)


def test_a_saved_agreement_of_one_entry_is_reported_with_a_warning(gate, tmp_path):
    result = gate(detector(tmp_path / "close.onnx", bias=-8.001), "--json").json
    (file := tmp_path / "eval.json").write_text(json.dumps(result))
    assert "no proof" not in toolkit.write_report([file])
    for row in (result["baseline"], *result["rows"]):
        del row["outputs"]
    file.write_text(json.dumps(result))
    assert "no proof" in toolkit.write_report([file])
    assert any("no proof" in own for own in toolkit.compare(file, file).warnings)


def text_model(path, columns=2, change=lambda head: head):
    """The tiny text model with a head of so many columns, as `change` leaves it."""
    model = tiny.text_net()
    head = next(own for own in model.graph.initializer if own.name == "head")
    head.CopyFrom(numpy_helper.from_array(change(normal(32, columns)), "head"))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = columns
    return tiny.save(model, path)


@pytest.fixture
def texts(tmp_path):
    random = np.random.default_rng(0)
    lines = (" ".join(random.choice(tiny.VOCABULARY[4:], 5)) for _ in range(80))
    (tmp_path / "texts.txt").write_text("\n".join(lines))
    return tmp_path / "texts.txt"


def test_a_lone_score_is_not_two_classes(words, texts, tmp_path):
    source = text_model(tmp_path / "source.onnx", 1)
    # Every score keeps its sign, so as two classes they would all agree.
    shrunk = text_model(tmp_path / "shrunk.onnx", 1, lambda head: head / 50)
    options = {"preprocess": words.description["preprocess"], "baseline": source, "max_drop": 1}
    result = toolkit.evaluate(shrunk, texts, **options)
    assert (result.passed, result.rows[0].outputs[0].kind) == (False, "values")
    assert toolkit.evaluate(shrunk, texts, labels=words.description["labels"], **options).passed


@pytest.mark.parametrize(("columns", "is_shown"), [(1, False), (2, True)])
def test_a_figure_that_could_not_fail_is_not_shown_as_proof(
    cli, words, tmp_path, columns, is_shown
):
    model = text_model(tmp_path / "own.onnx", columns, lambda head: 3 * head)
    preprocess, folder = words.description["preprocess"], tmp_path / "bundle"
    made = toolkit.get(model, preprocess=preprocess, variant="int8", output=folder)
    figures = {"value": 100, "drop": 0, "drop_low": 0, "drop_high": 0.4}
    old = Accuracy(data="pairs.tsv", metric="agreement", samples=900, **figures)
    write_info(folder, made.bundle.info.model_copy(update={"accuracy": old}))
    assert (toolkit.get(folder).accuracy == old) is is_shown
    assert ("not proven" in cli("get", folder).out) is not is_shown


def test_eval_takes_unlabelled_texts_and_photos(words, colours, texts, tmp_path):
    for index, colour in enumerate(tiny.COLOURS * 4):
        tiny.write_photo(tmp_path / "photos" / f"{index}.png", colour, index)
    for project, data in ((words, texts), (colours, tmp_path / "photos")):
        for factor in (1.001, -1):
            model = onnx.load(project.model)
            head = next(own for own in model.graph.initializer if own.name == "head")
            scaled = numpy_helper.to_array(head) * np.float32(factor)
            head.CopyFrom(numpy_helper.from_array(scaled, "head"))
            changed = tiny.save(model, tmp_path / f"{data.stem}{factor}.onnx")
            options = {"baseline": project.model, "max_drop": 1, **project.description}
            result = toolkit.evaluate(changed, data, **options)
            assert (result.rows[0].metric, result.passed) == ("agreement", factor > 0)


@pytest.mark.slow
def test_tune_reports_outputs_and_gates_on_each(tmp_path, monkeypatch):
    # The timings do not matter here, so every turn is cut short.
    take_turn = rounds._take_turn
    monkeypatch.setattr(rounds, "_take_turn", lambda own, _, timeout: take_turn(own, 1e-3, timeout))
    model = ruined.spectrogram(tmp_path)
    data = arrays(tmp_path / "sounds.npz", x=ruined.sounds(300, 0))
    result = toolkit.tune(model, data, backend="onnxruntime", max_drop=1e-6).to_json()
    assert result["chosen"]["variant"] == "float"
    row = next(own for own in result["candidates"] if own["variant"] == "int8")
    (output,) = row["outputs"]
    assert (row["status"], output["name"], output["kind"]) == ("refused", "y", "values")
    assert 99 < output["agreement"] < 100
    assert output["snr_db"] > 20
