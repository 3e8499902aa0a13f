"""--skip-bad-rows: a bad row is reported, and keeps its place among the good ones."""

import pytest

from toolkit.data import Columns, feed_texts, read_texts
from toolkit.data.bad_rows import in_source_order
from toolkit.data.tables import CHUNK_ROWS
from toolkit.errors import InputError

SKIP = Columns(skip_bad_rows=True)


def in_order(path):
    chunks = list(feed_texts(path, SKIP).chunks)
    assert all(map(len, chunks))
    return [row for own in chunks for row in in_source_order(own.inputs, own, lambda _: None)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\n,9\na,1\nx,y,9\nb,0\nshort\n"),
        ("a.csv", 'text,label\n"x"y,9\na,1\n"open,9\nb,0\n,9\n'),
        ("a.tsv", '"text"\t"label"\n"x"\n"a"\t"1"\n"x"\t"y"\t"9"\n"b"\t"0"\n""\t"9"\n'),
        ("a.jsonl", '{"te\n{"text": "a", "label": 1}\n7\n{"text": "b", "label": 0}\n{"label": 9}'),
    ],
)
def test_each_kind_of_bad_row(tmp_path, name, content, caplog):
    (path := tmp_path / name).write_text(content)
    assert in_order(path) == [None, "a", None, "b", None]
    (report,) = caplog.messages
    assert "3 bad rows" in report
    assert report.count(f"{path}, line") == 3
    examples = read_texts(path, SKIP)
    assert (examples.labels, set(examples.label_places)) == (("1", "0"), {"1", "0"})
    with pytest.raises(InputError, match="line"):
        read_texts(path)


def test_a_bad_sentence_of_conll(tmp_path):
    (path := tmp_path / "a.conll").write_text("Ada B-PER\n\nBob B-PER\nmet\n\nParis B-LOC\n")
    assert in_order(path) == ["Ada", None, "Paris"]


def test_whole_chunks_of_bad_rows(tmp_path, caplog):
    rows = [*[None] * CHUNK_ROWS, "a", *[None] * 2 * CHUNK_ROWS, "b", *[None] * CHUNK_ROWS]
    (path := tmp_path / "a.csv").write_text("text,id\n" + "".join(f"{r or ''},1\n" for r in rows))
    assert in_order(path) == rows
    assert f"and {4 * CHUNK_ROWS - 10:,} more" in caplog.text
    path.write_text("text,id\n,1\n")
    with pytest.raises(InputError, match=r"Every row is bad.*line 2"):
        read_texts(path, SKIP)
