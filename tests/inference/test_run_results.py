"""What `run` writes: every output, and the input's columns that were asked for."""

import csv
import json
from datetime import date

import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest

import toolkit
from tests import tiny
from tests.published import bare_outputs, normal, predictions, saved
from toolkit.commands.run import run
from toolkit.data.tables import CHUNK_ROWS
from toolkit.errors import InputError
from toolkit.inference.outputs import ROW_SUFFIXES, write_predictions
from toolkit.tasks import TASKS
from toolkit.tasks.arrays import Arrays

REVIEWS = "id,Text,label,url,change\n007,good film,1,=A1,-1.50\n008,dull,0,http://b,2\n"


def written(path, rows, task="text-classification"):
    write_predictions(path, [rows[:1], rows[1:]], TASKS[task] if task else Arrays)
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


@pytest.mark.parametrize("suffix", ROW_SUFFIXES)
def test_every_output_is_written(tmp_path, suffix):
    text = """g (float[n, 2, 2] x) => (float[n, 2, 2] y, int64[n, 2] score, float[n] values) {
        y = Neg(x)
        score = ArgMax<axis = 1, keepdims = 0>(x)
        values = ReduceMax<axes = [1, 2], keepdims = 0>(x)
    }"""
    model, x = saved(tmp_path, text), normal(3, 2, 2)
    np.savez(tmp_path / "data.npz", x=x, id=np.array(["a", "b", "c"]))
    rows = predictions(model, tmp_path / "data.npz", keep_columns="all")
    rows = written(tmp_path / f"out{suffix}", rows, None)
    assert [row["id"] for row in rows] == ["a", "b", "c"]
    for name, want in bare_outputs(model, x=x).items():
        column = "output_values" if name == "values" else name
        cells = [row["outputs"][name] if "json" in suffix else row[column] for row in rows]
        cells = [json.loads(cell) if isinstance(cell, str) else cell for cell in cells]
        np.testing.assert_allclose(cells, want, 1e-5)


def test_a_classifiers_other_outputs_are_written_without_padding(words, tmp_path):
    model = tiny.text_net()
    extra = tiny.build([], {}, {"tokens": ["batch", "length", 32]}, {})
    model.graph.output.extend(extra.graph.output)
    path, texts = tiny.save(model, tmp_path / "two.onnx"), ["the film was warm", "good"]
    for text, own in zip(texts, predictions(path, *texts, **words.description), strict=True):
        want = bare_outputs(path, **tiny.tokens(tiny.tokenizer().encode(text).ids))
        np.testing.assert_allclose(own["outputs"]["tokens"], want["tokens"][0], atol=1e-5)


def counting_model(folder, main):
    """Beside the outputs that a task decodes, it counts the tokens of each row."""
    text = f"""g (int64[n, t] input_ids, int64[n, t] attention_mask) => ({main}, int64[n] count) {{
        tags = Gather(table, input_ids)
        classes = ReduceMax<axes = [1], keepdims = 0>(tags)
        start = ReduceMax<axes = [2], keepdims = 0>(tags)
        end = Neg(start)
        count = ReduceSum<keepdims = 0>(attention_mask, one)
    }}"""
    return saved(folder, text, table=normal(len(tiny.VOCABULARY), 3), one=np.array([1]))


@pytest.mark.parametrize(
    ("task", "main", "options", "rows"),
    [
        ("token-classification", "float[n, t, 3] tags", {}, lambda a, b: [(a,)]),
        ("feature-extraction", "float[n, t, 3] tags", {}, lambda a, b: [(a,), (b,)]),
        ("question-answering", "float[n, t] start, float[n, t] end", {}, lambda a, b: [(a, b)]),
        (
            "zero-shot-classification",
            "float[n, 3] classes",
            {"candidate_labels": ["good", "dull film"], "hypothesis_template": "{}"},
            lambda a, b: [(a, "good"), (a, "dull film")],
        ),
    ],
)
def test_an_input_of_several_rows_has_the_other_outputs_of_each(
    words, tmp_path, task, main, options, rows
):
    pairs = [("the film was warm", "good"), ("dull", "the good film")]
    (table := tmp_path / "pairs.csv").write_text(
        "\n".join(["text,text_pair", *map(",".join, pairs)])
    )
    given = {"task": task, "preprocess": words.description["preprocess"], "backend": None}
    model = counting_model(tmp_path, main)
    with run(model, [str(table)], options, variant="float", **given) as (_, chunks):
        (found,) = chunks
    want = [[len(tiny.tokenizer().encode(*row).ids) for row in rows(*pair)] for pair in pairs]
    assert [own["count"] for own in written(tmp_path / "out.parquet", found, task)] == want
    assert [json.loads(own["count"]) for own in written(tmp_path / "out.csv", found, task)] == want


def test_the_ids_of_a_squad_file_are_kept(cli, words, tmp_path):
    paragraph = {"context": "the film was warm", "qas": [{"id": "q7", "question": "good"}]}
    (squad := tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    model = counting_model(tmp_path, "float[n, t] start, float[n, t] end")
    given = "--task", "question-answering", "--preprocess", words.description["preprocess"]
    shown = cli("run", model, squad, *given, "--variant", "float", "--keep-columns", "id").out
    assert "id: q7" in shown
    assert f"count: {len(tiny.tokenizer().encode('good', paragraph['context']).ids)}" in shown


def test_a_key_that_first_comes_late_is_kept_or_named(text_bundle, tmp_path, caplog):
    records = [{"text": "good"}] * CHUNK_ROWS + [{"text": "dull", "url": "u", "query": "film"}]
    (table := tmp_path / "late.jsonl").write_text("\n".join(map(json.dumps, records)))
    found = predictions(text_bundle.path, table, keep_columns="url")
    assert [own["url"] for own in found] == [None] * CHUNK_ROWS + ["u"]
    assert "has 'query', which the model does not see" in caplog.text


def test_a_photo_lists_columns_and_the_other_outputs_are_kept(colours, tmp_path):
    model = tiny.colour_net()
    model.graph.node.append(tiny.node("ArgMax", ["scores"], ["best_ids"], axis=1, keepdims=0))
    model.graph.output.extend(tiny.build([], {}, {"best_ids": ["batch"]}, {}).graph.output)
    lines = [f"{min((colours.data / own).iterdir())},{own},x" for own in tiny.COLOURS]
    (tmp_path / "list.csv").write_text("\n".join(["path,sku,note", *lines]))
    path = tiny.save(model, tmp_path / "two.onnx")
    found = predictions(path, tmp_path / "list.csv", keep_columns=["sku"], **colours.description)
    assert [(own["sku"], own["outputs"]["best_ids"]) for own in found] == list(
        zip(tiny.COLOURS, range(3), strict=True)
    )


@pytest.mark.parametrize("suffix", ROW_SUFFIXES)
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
