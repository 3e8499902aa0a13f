"""The rows of a table for an estimator, whose columns have no usual names to find a header by."""

import pytest

from toolkit.data.rows import feed_rows


@pytest.mark.parametrize("title", ["", "Customers\n", "Customers,,\n"])
def test_the_header_is_found_above_rows_whose_last_cell_is_empty(tmp_path, title):
    (table := tmp_path / "rows.csv").write_text(f"{title}id,age,size\n7,31,\n8,42,\n9,50,\n")
    (rows,) = feed_rows(table).chunks
    assert (rows.names, rows.inputs[0], len(rows)) == (("id", "age", "size"), ("7", "31", ""), 3)


def test_a_column_to_keep_shows_which_line_is_the_header(tmp_path):
    (table := tmp_path / "rows.csv").write_text("exported,May\nid,age\n7,31\n")
    (rows,) = feed_rows(table, ("id",)).chunks
    assert (rows.names, rows.inputs) == (("id", "age"), (("7", "31"),))
