"""A text file's characters, whatever its encoding and line endings."""

import codecs
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import IO, Any, cast

from toolkit import progress
from toolkit.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
MAX_LINE = 2**24

_BLOCK = 2**18
# No valid bytes decode to half of a surrogate pair.
_UNDECODED = "\udfff"
codecs.register_error("toolkit.mark", lambda error: (_UNDECODED, cast(Any, error).end))

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}


def unreadable(path: str | Path, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist.", "Check the path.")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{path} is a folder, not a file.", "Name a file inside it.")
    return InputError(
        f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
    )


class TextFile:
    """A file that is known to decode. It is read a block at a time, and any number of times."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._stream = _seekable(path)
            weakref.finalize(self, self._stream.close)
            start = os.pread(self._stream.fileno(), 16, 0)
        except OSError as error:
            raise unreadable(path, error) from error
        for magic, kind in _CONTAINERS.items():
            if start.startswith(magic):
                raise InputError(
                    f"{path} is {kind}, not text.", "Unpack it, or save it as CSV or TSV."
                )
        self._encoding = self._sound_encoding(_wide_or_marked_encoding(start))

    def text(self) -> str:
        if os.fstat(self._stream.fileno()).st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{self.path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for a file "
                "that is read whole.",
                "Use a part of it.",
            )
        return "".join(self._blocks(self._encoding))

    def lines(self) -> Iterator[str]:
        """Without their endings."""
        rest, seen = "", 0
        for block in self._blocks(self._encoding):
            *whole, rest = (rest + block).split("\n")
            seen += len(whole)
            if len(rest) > MAX_LINE:
                raise InputError(
                    f"{self.path}, line {seen + 1}, is longer than the limit of {MAX_LINE:,} "
                    "characters.",
                    "Put one example on each line.",
                )
            yield from whole
        yield rest

    def _blocks(self, encoding: str) -> Iterator[str]:
        """With every line ending as a line feed, and a mark for whatever does not decode."""
        decoder, held = codecs.getincrementaldecoder(encoding)("toolkit.mark"), ""
        for offset in count(0, _BLOCK):
            content = os.pread(self._stream.fileno(), _BLOCK, offset)
            # Joined files carry byte-order marks in the middle.
            text = held + decoder.decode(content, not content).replace("\ufeff", "")
            # DOS tools end a file with Ctrl-Z, and a line's ending may span two blocks.
            end = max(len(text.rstrip("\r\x1a")), len(text) - 3) if content else len(text)
            text, held = text[:end] if content else text.removesuffix("\x1a"), text[end:]
            yield text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
            if not content:
                return

    def _sound_encoding(self, declared: str | None) -> str:
        encoding = declared or "utf-8"
        line, is_ascii = self._survey(encoding)
        if line is None:
            return encoding
        cause = f"{self.path}, line {line}, is not valid {encoding.upper()}"
        # Any valid UTF-8 beyond ASCII means a damaged or mixed file, not a legacy encoding.
        if not declared and is_ascii and self._survey("cp1252")[0] is None:
            progress.warn(f"{cause}; reading the file as Windows-1252.")
            return "cp1252"
        raise InputError(f"{cause}.", "Save the file as UTF-8.")

    def _survey(self, encoding: str) -> tuple[int | None, bool]:
        """The first line that does not decode, and whether all that does is ASCII."""
        line, faulty, is_ascii, is_blank = 1, None, True, True
        for index, block in enumerate(self._blocks(encoding)):
            early = None if index else re.search("[\x01-\x06]", block[:4096])
            if (place := early.start() if early else block.find("\0")) >= 0:
                line += block.count("\n", 0, place)
                raise InputError(
                    f"{self.path} is binary or damaged: line {line} has the control character "
                    f"{block[place]!r}.",
                    "Check that it is the right file, and save it as plain text.",
                )
            if faulty is None and _UNDECODED in block:
                faulty = line + block.count("\n", 0, block.index(_UNDECODED))
            is_ascii = is_ascii and block.replace(_UNDECODED, "").isascii()
            is_blank = is_blank and not block.strip()
            line += block.count("\n")
        if is_blank:
            raise InputError(f"{self.path} is empty.", "Check that it is the right file.")
        return faulty, is_ascii


def _seekable(path: Path) -> IO[bytes]:
    """A pipe can be read only once, so it is copied to a nameless file."""
    stream = path.open("rb")
    if stream.seekable():
        return stream
    with stream, ExitStack() as on_failure:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(stream, copy)
        copy.flush()
        on_failure.pop_all()
    return copy


def read_text(path: Path) -> str:
    """The text of a file, with every line ending as a line feed."""
    return TextFile(path).text()


def numbered_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, trimmed."""
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def _wide_or_marked_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    if re.match(rb"(?:[\t-~]\0){4}", content):
        return "utf-16-le"
    if re.match(rb"(?:\0[\t-~]){4}", content):
        return "utf-16-be"
    return None
