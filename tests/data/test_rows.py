"""The rows of a table for an estimator, whose columns have no usual names to find a header by."""

import numpy as np
import pytest

from tests.workbooks import write_xlsx
from toolkit.data import Columns
from toolkit.data.rows import feed_rows, numbers_in, read_rows
from toolkit.errors import InputError


@pytest.mark.parametrize("title", ["", "Customers\n", "Customers,,\n"])
def test_the_header_is_found_above_rows_whose_last_cell_is_empty(tmp_path, title):
    (table := tmp_path / "rows.csv").write_text(f"{title}id,age,size\n7,31,\n8,42,\n9,50,\n")
    (rows,) = feed_rows(table).chunks
    assert (rows.names, rows.inputs[0], len(rows)) == (("id", "age", "size"), ("7", "31", ""), 3)


def test_a_column_to_keep_shows_which_line_is_the_header(tmp_path):
    (table := tmp_path / "rows.csv").write_text("exported,May\nid,age\n7,31\n")
    (rows,) = feed_rows(table, Columns(keep=("id",))).chunks
    assert (rows.names, rows.inputs) == (("id", "age"), (("7", "31"),))


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv", **columns):
        (tmp_path / name).write_text(content)
        return read_rows(tmp_path / name, Columns(**columns))

    return read


def numbers(rows):
    return numbers_in(rows, range(len(rows.names)))


@pytest.mark.parametrize(
    "first", ["0.5,#N/A,1", ",0.5,1", "0.5,1,", "0.5,,", "#DIV/0!,NULL,?", "0.5,question,1"]
)
def test_a_first_row_with_gaps_or_words_is_a_row(read, first):
    word = "answer" if "question" in first else "2"
    rows = read(f"{first}\n-1,{word},3\n4,{word},6\n")
    assert (rows.inputs[0], rows.lines) == (tuple(first.split(",")), (1, 2, 3))


@pytest.mark.parametrize("header", ["", "size,kind\n"])
@pytest.mark.parametrize("word", ["question", "label", "text"])
def test_a_usual_name_in_a_later_row_does_not_make_it_the_header(read, header, word):
    rows = read(f"{header}1,note\n,{word}\n3,{word}\n4,note\n")
    assert [kind for _, kind in rows.inputs] == ["note", word, word, "note"]


@pytest.mark.parametrize(
    ("content", "count"),
    [("red,question\nblue,answer\n", 1), ("red,small\nred,large\n", 2), ("0,1\n1,0\n", 1)],
)
def test_an_uncertain_first_line_is_named_and_can_be_overruled(read, content, count, caplog):
    assert len(read(content, header=True)) == 1
    assert len(read(content, header=False)) == 2
    assert not caplog.text
    assert len(read(content)) == count
    assert f"give {'--no-header' if count == 1 else '--header'}" in caplog.text


def test_a_stray_word_in_a_first_row_of_numbers_is_a_fault_of_that_row(read):
    with pytest.raises(InputError, match="line 1, has 'oops'"):
        numbers(read("oops,0.5,2\n1,2,3\n"))
    assert read("size,2023,2024\n1,2,3\n").names == ("size", "2023", "2024")


def test_a_row_of_empty_cells_is_named(read, caplog):
    assert len(read("a,b\n1,2\n,\n3,4\n")) == 2
    assert "only empty cells: line 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "a;b\n1,5;-2\n1234,25;0,125\n"),
        ("a.csv", "1,5;-2,0\n1.234,25;1,25E-1\n"),
        ("a.csv", 'a,b\n"1,5",-2\n"1 234,25","0,125"\n'),
        ("a.txt", "a\tb\n1,5\t-2\n1234,25\t0,125\n"),
        ("a.txt", "1.5e+00 -2.0e+00\n1.23425e+03 1.25e-01\n"),
        ("a.txt", "# a b\n     1.5   -2\n 1234.25 \t 0.125 \n"),
        ("a.txt", "1.5, -2\n1234.25, 0.125\n"),
        ("a.csv", 'a,b\n1.5,\N{MINUS SIGN}2\n"1,234.25",0.125\n'),
        ("a.csv", 'a,b\n"1,5",-2\n"1.234,25","0,125"\n'),
        ("a.txt", "1,5 -2\n1234,25 0,125\n"),
        ("a.json", '{"0": {"a": 1.5, "b": -2}, "1": {"a": 1234.25, "b": 0.125}}'),
        ("a.json", '{"instances": [[1.5, -2], [1234.25, 0.125]]}'),
    ],
)
def test_other_ways_to_write_numbers(read, name, content, caplog):
    assert numbers(read(content, name)).tolist() == [[1.5, -2], [1234.25, 0.125]]
    assert not caplog.text


def test_a_sheet_of_numbers(tmp_path):
    path = write_xlsx(tmp_path / "a.xlsx", One=[[0.1, "#N/A", None], [1 / 3, 2, 1e20]])
    expected = [[0.1, np.nan, np.nan], [1 / 3, 2, 1e20]]
    np.testing.assert_array_equal(numbers(read_rows(path, Columns())), expected)


@pytest.mark.parametrize("content", ["a;b\n1,5;1.234\n", "a\tb\n2\t1,234\n", "a;b\n0.5;1,234\n"])
def test_a_mark_that_may_stand_for_thousands_is_refused(read, content):
    with pytest.raises(InputError, match=r"line 2, has '1.234'.*decimals or for thousands"):
        numbers(read(content))


def test_a_target_with_decimal_commas(read):
    assert read("a;y\n1,125;2,5\n", label="y").labels == ("2.5",)


def test_a_space_does_not_split_a_csv_files_only_column(read):
    assert read("text\nRoute 66\nArea 51\n").inputs == (("Route 66",), ("Area 51",))


def test_a_txt_file_of_sentences_is_one_column(read):
    lines = ("Well, it works", "Call 911 now, please", "Fine, thanks")
    assert read("\n".join(lines), "a.txt").inputs == tuple(zip(lines, strict=True))
