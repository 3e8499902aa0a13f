"""What `run` writes: every output, and the input's columns that were asked for."""

import csv
import json
from datetime import date

import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest

import toolkit
from tests import models
from tests.published import bare_outputs, normal, predictions, saved
from toolkit.errors import InputError
from toolkit.inference.outputs import SUFFIXES, write_predictions

REVIEWS = "id,Text,label,url,change\n007,good film,1,=A1,-1.50\n008,dull,0,http://b,2\n"


def written(path, rows):
    write_predictions(path, [rows[:1], rows[1:]])
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    text = path.read_text()
    if path.suffix == ".json":
        return json.loads(text)["predictions"]
    if path.suffix == ".jsonl":
        return list(map(json.loads, text.splitlines()))
    return list(csv.DictReader(text.splitlines(), delimiter="," if path.suffix == ".csv" else "\t"))


@pytest.fixture
def reviews(tmp_path):
    (tmp_path / "reviews.csv").write_text(REVIEWS)
    return tmp_path / "reviews.csv"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_output_is_written(tmp_path, suffix):
    text = """g (float[n, 2, 2] x) => (float[n, 2, 2] y, int64[n, 2] score, float[n] values) {
        y = Neg(x)
        score = ArgMax<axis = 1, keepdims = 0>(x)
        values = ReduceMax<axes = [1, 2], keepdims = 0>(x)
    }"""
    model, x = saved(tmp_path, text), normal(3, 2, 2)
    np.savez(tmp_path / "data.npz", x=x, id=np.array(["a", "b", "c"]))
    rows = predictions(model, tmp_path / "data.npz", keep_columns="all")
    rows = written(tmp_path / f"out{suffix}", rows)
    assert [row["id"] for row in rows] == ["a", "b", "c"]
    for name, want in bare_outputs(model, x=x).items():
        column = "output_values" if name == "values" else name
        cells = [row["outputs"][name] if "json" in suffix else row[column] for row in rows]
        cells = [json.loads(cell) if isinstance(cell, str) else cell for cell in cells]
        np.testing.assert_allclose(cells, want, 1e-5)


def test_a_classifiers_other_outputs_are_written_without_padding(words, tmp_path):
    model = models.text_net()
    extra = models.build([], {}, {"tokens": ["batch", "length", 32]}, {})
    model.graph.output.extend(extra.graph.output)
    path, texts = models.save(model, tmp_path / "two.onnx"), ["the film was warm", "good"]
    for text, own in zip(texts, predictions(path, *texts, **words.description), strict=True):
        want = bare_outputs(path, **models.tokens(models.tokenizer().encode(text).ids))
        np.testing.assert_allclose(own["outputs"]["tokens"], want["tokens"][0], atol=1e-5)


def test_a_photo_lists_columns_and_the_other_outputs_are_kept(colours, tmp_path):
    model = models.colour_net()
    model.graph.node.append(models.node("ArgMax", ["scores"], ["best_ids"], axis=1, keepdims=0))
    model.graph.output.extend(models.build([], {}, {"best_ids": ["batch"]}, {}).graph.output)
    lines = [f"{min((colours.data / own).iterdir())},{own},x" for own in models.COLOURS]
    (tmp_path / "list.csv").write_text("\n".join(["path,sku,note", *lines]))
    path = models.save(model, tmp_path / "two.onnx")
    found = predictions(path, tmp_path / "list.csv", keep_columns=["sku"], **colours.description)
    assert [(own["sku"], own["outputs"]["best_ids"]) for own in found] == list(
        zip(models.COLOURS, range(3), strict=True)
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_kept_cells_stay_as_they_were_written(text_bundle, reviews, tmp_path, suffix):
    found = predictions(text_bundle.path, reviews, keep_columns="all")
    first, second = written(tmp_path / f"out{suffix}", found)
    url = "'=A1" if suffix in (".csv", ".tsv") else "=A1"
    assert list(first.values())[:5] == ["007", "good film", "1", url, "-1.50"]
    assert (second["input_label"], second["label"]) == ("0", found[1]["label"])


def test_parquet_columns_keep_their_types(text_bundle, tmp_path):
    given = {"n": [2**60, None], "day": [date(2024, 1, 2)] * 2, "top": [0.123456789, 1.0]}
    parquet.write_table(arrow.table({"text": ["good", "bad"], **given}), tmp_path / "in.parquet")
    found = predictions(text_bundle.path, tmp_path / "in.parquet", keep_columns="n, day,top")
    rows = written(tmp_path / "out.parquet", found)
    assert [[row[name] for row in rows] for name in ("n", "day", "input_top")] == [*given.values()]
    first = written(tmp_path / "out.csv", found)[0]
    assert (first["day"], first["input_top"]) == ("2024-01-02", "0.123456789")


def test_the_command_keeps_columns(cli, text_bundle, reviews):
    found = cli("run", text_bundle.path, reviews, "--keep-columns", "ID,url", "--json").json
    assert [(own["id"], own["url"]) for own in found["predictions"]] == [
        ("007", "=A1"),
        ("008", "http://b"),
    ]
    assert "id: 008" in cli("run", text_bundle.path, reviews, "--keep-columns", "id").out


def test_columns_that_cannot_be_kept_are_refused(text_bundle, reviews, tmp_path):
    (other := tmp_path / "other.csv").write_text("text,id\ngood,1\n")
    for inputs, keep, message in (
        ([reviews], "id,link", "no column 'link'.*--keep-columns"),
        ([reviews], "id,", "cannot be 'id,'"),
        (["good film"], "id", "no columns to keep"),
        ([reviews, other], "all", "Only some of the rows have the column 'Text'"),
    ):
        with pytest.raises(InputError, match=message):
            predictions(text_bundle.path, *inputs, keep_columns=keep)


def test_an_unread_query_is_named_unless_it_is_kept(text_bundle, tmp_path, caplog):
    (table := tmp_path / "pairs.csv").write_text("query_id,query,text\n1,good,a film\n")
    predictions(text_bundle.path, table, keep_columns="query")
    assert "does not see" not in caplog.text
    predictions(text_bundle.path, table)
    assert "has 'query', which the model does not see" in caplog.text


@pytest.mark.parametrize("key", ["query", "text_pairs", "top_k"])
def test_a_pipeline_names_an_unread_key(text_bundle, key):
    with pytest.warns(UserWarning, match=f"has '{key}', which"):
        toolkit.pipeline(model=text_bundle.path)({"text": "good", key: "film", "id": "7"})


def test_an_unread_array_is_named(tmp_path, caplog):
    model = saved(tmp_path, "g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    np.savez(tmp_path / "data.npz", x=np.ones((2, 2)), mask=np.ones((2, 2)))
    found = predictions(model, tmp_path / "data.npz")
    assert [own["values"].tolist() for own in found] == [[-1, -1]] * 2
    assert caplog.text.count("has 'mask', which the model does not read") == 1
