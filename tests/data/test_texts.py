import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.data import Columns, class_indices, read_texts, text_files
from toolkit.errors import InputError

CLEAN = "sentence\tlabel\ncafé, good\t1\nbad\t0\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.tsv", **columns):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_texts(path, Columns(**columns))

    return read


@pytest.mark.parametrize("name", ["data.tsv", "data.csv", "data.txt"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\t", ";"),
        CLEAN.replace("\t", " | "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\t\n"),
        "\n" + CLEAN.replace("\n", "\n\n\t\n"),
        *(
            CLEAN.encode(code)
            for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        CLEAN.replace("sentence\tlabel", " SENTENCE \tLabel"),
        'text,target\n"café, good",1\nbad,0\n',
        ',label,review\n0,1,"café, good"\n1,0,bad\n',
        'sentence\tlabel\n"café, good"\t1\nbad\t0\n',
        '"sentence"\t"label"\n"café, good"\t"1"\n"bad"\t"0"\n',
    ],
)
def test_other_ways_to_save_a_table_read_alike_and_quietly(read, content, name, caplog):
    examples = read(content, name)
    assert examples.inputs == ("café, good", "bad")
    assert (examples.pairs, examples.labels) == (None, ("1", "0"))
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Reviews, 2024\t\n\n" + CLEAN, "'Reviews, 2024'"),
        ("Review\n" + CLEAN.replace("label", "stars"), "'Review'"),
        (CLEAN.encode("cp1252"), "line 2, is not valid UTF-8"),
    ],
)
def test_titles_and_legacy_encodings_are_read_with_a_warning(read, content, warning, caplog):
    assert read(content).inputs == ("café, good", "bad")
    assert warning in caplog.text


@pytest.mark.parametrize(
    "texts",
    [
        ('"opens', "between", 'closes"'),
        ('"never closed', "next"),
        ('"so bad" he said', "next"),
        ('"Wholly quoted."', 'a 12" record'),
        ("a\u2028b", "c\x0cd"),
    ],
)
def test_an_unquoted_tsv_keeps_its_texts_as_written(read, texts):
    assert read("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)).inputs == texts


def test_a_lone_quoted_field_keeps_its_quotes_with_a_warning(read, caplog):
    assert read('text\tlabel\nplain\t0\n"Wow"\t1\n').inputs == ("plain", '"Wow"')
    assert "line 3" in caplog.text


def test_stray_quotes_that_join_csv_rows_get_a_warning(read, caplog):
    assert len(read('text,label\n"a,1\nb,0\nc",1\n', "data.csv")) == 1
    assert "lines 2 to 4" in caplog.text


@settings(deadline=None, max_examples=150)
@given(
    st.lists(st.text('ab ,;"\né', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from("\t,;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_writes_comes_back(tmp_path_factory, texts, separator, quoting):
    stream = io.StringIO()
    rows = [("text", "label"), *((text, "1") for text in texts)]
    csv.writer(stream, delimiter=separator, quoting=quoting).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(stream.getvalue().encode())
    assert read_texts(path).inputs == tuple(texts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "no rows below its header"),
        ("text,label\na,1\n\nb, c,0\n", "line 4, has 3 fields"),
        ("text\tlabel\na\t1\nb\n", "line 3, has 1 field but"),
        ('text\tlabel\n"a\t1\nb\t0\nc\n', "line 4, has 1 field but"),
        ('text,label\n"a\nb",1\n"open,0\nc,1\n', "line 4, has a quote that is not closed"),
        ('text\n"a\nb"\n', "lines 2 to 3, may be one quoted text"),
        ("text,label\n,1\n", "line 2, has nothing in the column 'text'"),
        ("Title\nbody,stars\na,1\nb,2\n", "'body', 'stars'.*--text-column"),
        ("text,Text\na,b\n", "more than one column"),
        ("text,label\n" + "a" * 140_000 + ",1\n", "line 2, .* 131,072 characters"),
        ("text\né\n".encode() + b"\xe9\n", "line 3, is not valid UTF-8"),
        (b"text\n\xe9\n" + "é\n".encode(), "line 2, is not valid UTF-8"),
        (b"\xef\xbb\xbftext\n\xe9\n", "line 2, is not valid UTF-8"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF\0", "binary"),
        (b"text\na\0b\n", "line 2 has the control character"),
        (b"PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults_name_their_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_folders_missing_files_and_large_files(tmp_path, read, monkeypatch):
    with pytest.raises(InputError, match="is a folder"):
        read_texts(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        read_texts(tmp_path / "none.tsv")
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 10)
    assert len(read(CLEAN)) == 2
    with pytest.raises(InputError, match="larger than the limit"):
        read('["one text", "another"]', "whole.json")
    monkeypatch.setattr(text_files, "MAX_LINE", 10)
    with pytest.raises(InputError, match="line 2, is longer than the limit"):
        read("short\n" + "long " * 9, "lines.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("block", [1, 2, 3, 7])
def test_characters_and_line_endings_may_span_blocks(read, monkeypatch, block, encoding):
    monkeypatch.setattr(text_files, "_BLOCK", block)
    examples = read('text,label\r\n"😀\r\né",1\r\r\nb,0\r\x1a'.encode(encoding), "a.csv")
    assert examples.inputs == ("😀\né", "b")
    assert examples.label_places["0"].endswith("line 4")


def test_named_columns(read):
    examples = read("Title\nA,B,Stars,label\nx,y,5,0\n", text="a", text_pair="b", label="stars")
    assert (examples.inputs, examples.pairs, examples.labels) == (("x",), ("y",), ("5",))
    with pytest.raises(InputError, match=r"no column 'stars'.*'sentence', 'label'.*--label-column"):
        read(CLEAN, label="stars")


@pytest.mark.parametrize(
    "header", ["Sentence2,Sentence1", "hypothesis,premise", "sentence,question"]
)
def test_pairs(read, header):
    examples = read(f"{header},label\nsecond,first,1\n")
    assert (examples.inputs, examples.pairs) == (("first",), ("second",))


def test_a_txt_file_is_one_text_a_line(read):
    examples = read('text, at last\n\n "Hi"\r\n', "lines.txt")
    assert (examples.inputs, examples.labels) == (("text, at last", '"Hi"'), None)


def test_one_column_needs_no_quotes_around_commas(read):
    assert read('text\ngood, really\n"bad, really"\n', "a.csv").inputs == (
        "good, really",
        "bad, really",
    )


def test_scoring_names_the_line_or_the_missing_column(read):
    with pytest.raises(InputError, match=r"missing \(.*line 4\)"):
        class_indices(read("text,label\na,1\n\nb,\n"), None, 2)
    with pytest.raises(InputError, match=r"'text', 'stars'.*--label-column"):
        class_indices(read("text,stars\na,1\n"), None, 2)


@pytest.mark.parametrize(
    ("part", "negative", "positive"), [("dev", 428, 444), ("train", 2202, 2798)]
)
def test_sst2(shared, part, negative, positive):
    indices = class_indices(read_texts(shared / f"data/sst2/{part}.tsv"), ["NEG", "POS"], 2)
    assert (indices.count(0), indices.count(1)) == (negative, positive)


def test_stsb_with_its_stray_quotes(shared):
    path = shared / "data/stsb/dev.tsv"
    rows = [line.split("\t") for line in path.read_text("utf-8").rstrip("\n").split("\n")[1:]]
    examples = read_texts(path)
    assert len(examples) == 1500
    assert examples.inputs == tuple(row[7].strip() for row in rows)
    assert examples.pairs == tuple(row[8].strip() for row in rows)


@pytest.mark.parametrize(
    ("content", "name", "texts"),
    [
        ("text,kind\nhi,note\ncomment,question\n", "a.csv", ("hi", "comment")),
        ("text\nhi\nquestion, answer\n", "a.csv", ("hi", "question, answer")),
        ("comment,1\nhello there,0\n", "a.csv", ("comment", "hello there")),
        ("a\nquestion, answer\nb\nc\n", "a.txt", ("a", "question, answer", "b", "c")),
    ],
)
def test_a_row_with_a_usual_name_in_it_stays_a_row(read, content, name, texts):
    assert read(content, name).inputs == texts


def test_the_header_can_be_overruled(read):
    examples = read("question\tHow are you?\nnote\tAll is well.\n", header=False)
    assert (examples.inputs, examples.labels) == (
        ("How are you?", "All is well."),
        ("question", "note"),
    )
    assert read("review\ngood\n", "a.csv", header=False).inputs == ("review", "good")
    assert read("a,b\nc,d\n", "a.csv", header=False, text="1").inputs == ("b", "d")
    assert read("text\ngood\n", "a.txt", header=True).inputs == ("good",)
