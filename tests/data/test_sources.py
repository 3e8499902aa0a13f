"""Spreadsheets, compressed files, folders of parts and wrapped JSON read as a clean CSV does."""

import bz2
import gzip
import json
import lzma

import pandas
import pyarrow
import pytest

from tests.workbooks import write_xlsx
from toolkit.data import Columns, byte_streams, feed_texts, read_texts
from toolkit.data.formats import spreadsheets
from toolkit.errors import InputError

FRAME = pandas.DataFrame({"text": ["café, good", 'a "b"\nc', "dull"], "label": [1, 0, 0]})
RECORDS = FRAME.to_dict("records")
ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
CODECS = {
    "gz": gzip.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def is_the_frame(examples):
    return (examples.inputs, examples.labels) == (tuple(FRAME["text"]), ("1", "0", "0"))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", FRAME.to_csv().encode("utf-16")),
        ("a.TSV", FRAME.to_csv(sep="\t").encode()),
        ("a.json", FRAME.to_json(orient="records", indent=1).encode()),
        ("a.jsonl", FRAME.to_json(orient="records", lines=True).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compressed_files_of_two_joined_streams(tmp_path, codec, name, content):
    path, pack = tmp_path / f"{name}.{codec}", CODECS[codec]
    path.write_bytes(pack(content[:21]) + pack(content[21:]))
    assert is_the_frame(read_texts(path))


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_lines_that_are_cut_short_or_too_large(tmp_path, codec, monkeypatch):
    path, content = tmp_path / f"a.txt.{codec}", CODECS[codec](b"good, really\n" * 3000)
    path.write_bytes(content)
    assert read_texts(path).inputs == ("good, really",) * 3000
    path.write_bytes(content[:-6])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_texts(path)
    path.write_bytes(content)
    monkeypatch.setattr(byte_streams, "MAX_DECOMPRESSED_BYTES", 1000)
    monkeypatch.setattr(byte_streams, "MAX_RATIO", 10)
    with pytest.raises(InputError, match="decompresses to more than its limit"):
        read_texts(path)


def test_the_first_sheet_with_data_or_the_one_named(tmp_path, caplog):
    other = [[], [None, "Export"], [None, "text"], [None, "fine"], [None, 12]]
    path = write_xlsx(tmp_path / "a.xlsx", Cover=[["Exported in May"]], Reviews=ROWS, More=other)
    assert is_the_frame(read_texts(path))
    assert "the sheet 'Reviews'" in caplog.text
    assert "not 'Cover', 'More'" in caplog.text
    for sheet in ("more", "3"):
        assert read_texts(path, Columns(sheet=sheet)).inputs == ("fine", "12")
    with pytest.raises(InputError, match=r"no sheet 'Gone'.*'Cover', 'Reviews', 'More'"):
        read_texts(path, Columns(sheet="Gone"))


def test_a_sheets_faults(tmp_path, monkeypatch):
    path = write_xlsx(tmp_path / "a.xlsx", One=[[], *ROWS, [None, 1]])
    with pytest.raises(InputError, match="line 6, has nothing in the column 'text'"):
        read_texts(path)
    monkeypatch.setattr(spreadsheets, "MAX_CELLS", 9)
    with pytest.raises(InputError, match="limit of 9 cells"):
        read_texts(path)
    monkeypatch.setattr(spreadsheets, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match="unpacks to more than"):
        read_texts(path)
    monkeypatch.undo()
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged, or is not a spreadsheet"):
        read_texts(path)


def test_parts_come_in_order_with_their_columns_matched(tmp_path, caplog):
    FRAME[:1].to_parquet(tmp_path / "part-2.parquet")
    FRAME[:0].to_parquet(tmp_path / "part-3.parquet")
    FRAME[["label", "text"]][1:2].to_json(
        tmp_path / "part-10.jsonl.gz", orient="records", lines=True
    )
    FRAME[2:].to_parquet(tmp_path / "part-11.parquet", index=False)
    for name in ("_SUCCESS", ".part-2.parquet.crc", "part-4.jsonl", "dataset_info.json"):
        (tmp_path / name).touch()
    assert is_the_frame(read_texts(tmp_path))
    assert caplog.messages == [f"These files of {tmp_path} are not read: 'dataset_info.json'."]
    assert feed_texts(tmp_path, Columns()).count == 3


def test_a_partitions_column_comes_from_its_folder(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["label"])
    examples = read_texts(tmp_path)
    assert dict(zip(examples.inputs, map(int, examples.labels), strict=True)) == dict(ROWS[1:])


@pytest.mark.parametrize(
    "document",
    [
        {"results": RECORDS},
        {"count": 3, "message": "ok", "errors": [], "reviews": RECORDS},
        {"meta": {"page": 1}, "response": {"total": 3, "docs": RECORDS}},
        {"links": [{"next": None}], "items": RECORDS},
        FRAME.to_dict("index"),
        FRAME.set_axis(["a", "b", "c"]).to_dict("index"),
        FRAME.set_axis(["a", "b", "c"]).to_dict(),
        FRAME.to_dict("list"),
    ],
)
def test_json_layouts(tmp_path, document):
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert is_the_frame(read_texts(tmp_path / "a.json"))


def test_one_record_is_no_wrapper_and_two_lists_are_refused(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"text": "one", "spans": RECORDS}))
    assert read_texts(path).inputs == ("one",)
    path.write_text(json.dumps({"train": RECORDS, "test": RECORDS}))
    with pytest.raises(InputError, match="more than one list of rows: 'train', 'test'"):
        read_texts(path)
