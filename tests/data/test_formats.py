import json
import os
import threading

import pandas
import pytest

from toolkit.data import Columns, feed_texts, read_texts
from toolkit.data.columns import ANSWER_NAMES, TAG_NAMES
from toolkit.errors import InputError

FRAME = pandas.DataFrame({"Id": [7, 8], "Text": ["café 😀", 'a "b"\nc'], "label": [1, 0]})
CONLL = "-DOCSTART- -X- O\n\nAda NNP B-PER\n# NN O\n\n\nParis\tNNP\tI-LOC\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_texts(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", FRAME.to_csv()),
        ("a.parquet", FRAME.to_parquet()),
        ("a.jsonl", FRAME.to_json(orient="records", indent=1)),
        ("parquet.csv", FRAME.to_parquet()),
        *(
            (name, FRAME.to_json(orient="records", lines=True))
            for name in ("a.jsonl", "a.json", "a")
        ),
        (
            "a.jsonl",
            FRAME.to_json(orient="records", lines=True).replace("\n", "\r\n\n").encode("utf-16"),
        ),
        *(
            ("a.json", FRAME.to_json(orient=way, indent=1))
            for way in ("records", "columns", "split", "table")
        ),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_what_pandas_writes_comes_back(read, name, content):
    examples = read(content, name)
    assert (examples.inputs, examples.labels) == (tuple(FRAME["Text"]), ("1", "0"))


@pytest.mark.parametrize("title", ["", "My report\n", "# source = x\n"])
@pytest.mark.parametrize("name", ["a.conll", "train.txt", "eng.testa"])
def test_conll(read, name, title, caplog):
    examples = read(title + CONLL, name, label_names=TAG_NAMES)
    assert ("My report" in caplog.text) == ("report" in title)
    assert (examples.inputs, examples.labels) == (("Ada #", "Paris"), ("B-PER O", "I-LOC"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "line 3, is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txet": "b"}', "line 2, has nothing in the column 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": {"en": "b"}}', "line 2, has a dict"),
        ("a.jsonl", '{"text": "a"}\n[1]', "line 2, is not an object"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "no examples"),
        (
            "a.json",
            '{"data": [{"paragraphs": [{"qas": [{"question": "?"}]}]}]}',
            "1 lacks 'context'",
        ),
        ("a.conll", "Ada B-PER\nmet\n", "line 2, has 1 of a word's fields"),
        ("a.conll", "-DOCSTART- O\n", "no sentences"),
        ("a.parquet", FRAME.to_parquet()[:-9], "damaged"),
        ("a.parquet", FRAME[:0].to_parquet(), "no rows"),
        ("a.parquet", FRAME.assign(Text=["a", None]).to_parquet(), "row 2, has nothing"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_faults_name_their_cause_and_place(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_a_late_fault_comes_before_any_row(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a,1\n" * 5000 + ",1\n")
    with pytest.raises(InputError, match="line 5002, has nothing"):
        feed_texts(tmp_path / "a.csv", Columns())


def test_chunks_make_up_the_whole(read):
    rows = [{"text": str(row), **({"label": "x"} if row > 2000 else {})} for row in range(5000)]
    examples = read("\n".join(map(json.dumps, rows)), "a.jsonl")
    assert examples.inputs == tuple(map(str, range(5000)))
    assert examples.labels == ("",) * 2001 + ("x",) * 2999


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.csv")
    threading.Thread(target=pipe.write_text, args=["text\na\nb\n"]).start()
    assert read_texts(pipe).inputs == ("a", "b")


def test_the_real_sets(shared):
    questions = read_texts(shared / "data/squad/dev.json", label_names=ANSWER_NAMES)
    assert len(questions) == 1865
    assert all(
        json.loads(a)[0]["text"] in c
        for a, c in zip(questions.labels, questions.pairs, strict=True)
    )
    tagged = read_texts(shared / "data/wikigold/wikigold.conll.txt", label_names=TAG_NAMES)
    assert sum(len(tags.split()) for tags in tagged.labels) == 39_152 - 145
    assert read_texts(shared / "data/mnli/dev_matched.jsonl").labels.count("neutral") == 1862
