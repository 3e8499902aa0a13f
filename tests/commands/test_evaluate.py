import shutil

import numpy as np
import pytest
from onnx import numpy_helper

import toolkit
from tests import tiny
from toolkit.errors import InputError


@pytest.fixture(scope="module")
def blind(colours, tmp_path_factory):
    """The colour model, but never answering green: it loses those six photos of the twenty."""
    model = tiny.colour_net()
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "bias")
    bias.CopyFrom(numpy_helper.from_array(np.array([0, -99, 0], np.float32), "bias"))
    return tiny.save(model, tmp_path_factory.mktemp("blind") / "blind.onnx")


def test_accuracy_is_counted_by_name_not_by_folder_order(colour_bundle, colours):
    result = toolkit.evaluate(colour_bundle.path, colours.data)
    (row,) = result.rows
    assert (row.metric, row.value, row.samples, row.drop) == ("top1", 90, 20, None)
    assert row.metrics["top5"].value == 100
    assert row.low < 90 < row.high
    assert result.passed is None


@pytest.mark.parametrize(("limit", "code"), [(29.9, 1), (30, 0)])
def test_the_gate(cli, colours, blind, limit, code):
    ran = cli(
        *("eval", blind, "--data", colours.data, "--baseline", colours.model, *colours.flags),
        *("--max-drop", limit, "--json"),
    )
    assert ran.code == code
    assert ("loses 30.00 points" in ran.err) == bool(code)
    ran.code = 0
    (row,) = ran.json["rows"]
    assert (row["value"], row["drop"]["value"], row["agreement"]) == (60, 30, 70)
    assert 0 < row["drop"]["low"] < 30 < row["drop"]["high"]
    assert ran.json["baseline"]["value"] == 90


def test_int8_is_compared_with_float_and_carries_the_result(colour_bundle, colours, tmp_path):
    for index, colour in enumerate(tiny.COLOURS):
        tiny.write_photo(tmp_path / "calibration" / f"{index}.png", colour, 100 + index)
    options = {"variant": "int8", "calibration": tmp_path / "calibration"}
    assert toolkit.get(colour_bundle.path, **options).accuracy is None
    result = toolkit.evaluate(colour_bundle.path, colours.data, max_drop=0, **options)
    assert [(row.variant, row.agreement) for row in result.rows] == [("int8", 100)]
    assert (result.baseline.variant, result.passed) == ("float", True)

    toolkit.get(colour_bundle.path, output=tmp_path / "shipped", **options)
    accuracy = toolkit.get(tmp_path / "shipped").bundle.info.accuracy
    assert (accuracy.value, accuracy.drop, accuracy.samples) == (90, 0, 20)
    with pytest.raises(InputError, match=r"no baseline.*--baseline"):
        toolkit.evaluate(tmp_path / "shipped", colours.data, max_drop=1)


def test_a_gate_on_float_alone_is_no_gate(cli, colour_bundle, colours):
    cli("eval", colour_bundle.path, "--data", colours.data, "--max-drop", 1).refused(2, "baseline")
    with pytest.raises(InputError, match="no baseline"):
        toolkit.evaluate(colour_bundle.path, colours.data, baseline=colour_bundle.path, max_drop=0)


def test_text_matches_a_bare_session_row_by_row(cli, words, tmp_path):
    random = np.random.default_rng(0)
    texts = [
        " ".join(random.choice(tiny.VOCABULARY[4:], random.integers(1, 12))) for _ in range(40)
    ]
    answers = [
        tiny.bare_run(words.model, tiny.tokens(tiny.tokenizer().encode(text).ids)).argmax()
        for text in texts
    ]
    rows = [
        f"{text};{'NY'[answer ^ (n < 10)]}"
        for n, (text, answer) in enumerate(zip(texts, answers, strict=True))
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["said;verdict", *rows]))
    columns = ["--text-column", "said", "--label-column", "verdict", "--label-map", "N=no,Y=yes"]
    ran = cli(
        "eval", words.model, "--data", tmp_path / "rows.csv", *words.flags, *columns, "--json"
    )
    (row,) = ran.json["rows"]
    assert (row["metric"], row["value"], row["predicted"]) == ("accuracy", 75, answers)


def test_bad_data(cli, colour_bundle, colours, tmp_path):
    def evaluate(folder):
        return cli("eval", colour_bundle.path, "--data", folder)

    evaluate(tmp_path / "absent").refused(2, "absent")
    evaluate(tmp_path).refused(2, str(tmp_path))
    data = shutil.copytree(colours.data, tmp_path / "data")
    (data / "red" / "cut.png").write_bytes((data / "red" / "00.png").read_bytes()[:300])
    evaluate(data).refused(2, "cut.png")
    (data / "green").rename(data / "gren")
    evaluate(data).refused(2, "gren", "green")


def test_a_baseline_of_another_task_is_refused(colour_bundle, text_bundle, colours):
    with pytest.raises(InputError, match="same task"):
        toolkit.evaluate(colour_bundle.path, colours.data, baseline=text_bundle.path)
