import tracemalloc

import pytest

from toolkit import charsets
from toolkit.data import Columns, feed_texts
from toolkit.data.text_files import read_text

MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
LATIN = ["é", "été\n", "café", "€5", "“a” ™", "ÀÉÎÕ", "Größe;1\n", "±§½"]
OTHER = ["a", "中文", "😀", "a😊😊", "привет\n", "مرحبا\n", "a→b", "# coding: cp1252\né"]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.txt").write_bytes(content)
        return read_text(tmp_path / "a.txt")

    return read


@pytest.mark.parametrize("text", LATIN + OTHER)
def test_short_unicode_files_keep_their_text(read, text, caplog):
    assert read(text.encode()) == text
    for encoding in MARKED:
        assert read(f"\ufeff{text}".encode(encoding)) == text, encoding
    for encoding in ("utf-16-le", "utf-16-be"):
        assert read(f"text{text}".encode(encoding)) == f"text{text}", encoding
    assert not caplog.text


@pytest.mark.parametrize("text", LATIN)
def test_short_windows_1252_files_keep_their_text(read, text, caplog):
    assert read(text.encode("cp1252")) == text
    assert "Windows-1252" in caplog.text


@pytest.mark.parametrize(("encoding", "end"), [("cp1252", "é"), ("utf-8", "😀😀")])
@pytest.mark.parametrize("offset", range(-4, 2))
def test_the_first_accent_may_come_late_or_span_two_samples(read, encoding, end, offset):
    text = "a" * (2 * charsets._SAMPLE_BYTES + offset) + end
    assert read(text.encode(encoding)) == text


def test_a_large_csv_file_is_not_held_in_memory(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,label\n" + f"{'word ' * 100}café,1\n" * 20_000, "cp1252")
    tracemalloc.start()
    try:
        assert feed_texts(path, Columns()).count == 20_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 7 * 2**20  # The text takes 10 MB.
