"""Opening users' files, and reading text whatever its encoding and line endings."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

from toolkit import progress
from toolkit.charsets import text_encoding
from toolkit.data.byte_streams import ByteSource, format_suffix
from toolkit.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
MAX_LINE = 2**24

_BLOCK = 2**18
# This stands for bytes that do not decode. No valid text holds half of a surrogate pair.
_UNDECODED = "\udfff"
codecs.register_error("toolkit.mark", lambda error: (_UNDECODED, cast(Any, error).end))

_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed twice",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}


class NoRows(InputError):
    """A file is valid, but has nothing in it to read."""


def unreadable(path: str | Path, error: OSError) -> InputError:
    """Explain why a file that the user named cannot be read."""
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist.", "Check the path.")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{path} is a folder, not a file.", "Name a file inside it.")
    return InputError(
        f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
    )


def open_binary(path: Path) -> BufferedReader:
    """Open a file that the user named, or raise an InputError that says why it cannot be read."""
    try:
        return path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from error


def starts_with(path: Path, *signatures: bytes) -> bool:
    """Check the first bytes of a regular file. A pipe is left unread."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return stream.read(16).startswith(signatures)
    return False


class TextFile:
    """A checked text file, plain or compressed, which can be read many times in bounded memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.suffix = path, format_suffix(path)
        try:
            self._source = ByteSource(path)
            with self._source.reading() as read:
                start = read(16)
            with self._source.reading() as read:
                self._encoding = text_encoding(read)
        except OSError as error:
            raise unreadable(path, error) from error
        for magic, kind in _CONTAINERS.items():
            if start.startswith(magic):
                raise InputError(
                    f"{path} is {kind}, not text.", "Unpack it, or save it as CSV or TSV."
                )
        self._check(self._encoding)
        if self._encoding == "cp1252":
            self._warn_of_windows_1252()

    def text(self) -> str:
        """Return the whole text."""
        if self._size > MAX_FILE_BYTES:
            raise InputError(
                f"{self.path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for a file "
                "that is read whole.",
                "Use a part of it.",
            )
        return "".join(self._blocks(self._encoding))

    def lines(self) -> Iterator[str]:
        """Yield the lines without their endings."""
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

    def _bytes(self) -> Iterator[bytes]:
        """Yield the content a block at a time, and then an empty block."""
        size = 0
        with self._source.reading() as read:
            while content := read(_BLOCK):
                size += len(content)
                yield content
        self._size = size
        yield b""

    def _blocks(self, encoding: str) -> Iterator[str]:
        """Yield the text a block at a time, with every line ending as a line feed."""
        decoder, held = codecs.getincrementaldecoder(encoding)("toolkit.mark"), ""
        for content in self._bytes():
            # Joined files carry byte-order marks in the middle.
            text = held + decoder.decode(content, not content).replace("\ufeff", "")
            # DOS tools end a file with Ctrl-Z, and a line's ending may span two blocks.
            end = max(len(text.rstrip("\r\x1a")), len(text) - 3) if content else len(text)
            text, held = text[:end] if content else text.removesuffix("\x1a"), text[end:]
            if "\r" in text:
                text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
            yield text

    def _check(self, encoding: str) -> None:
        """Raise an InputError if the file is binary, is empty, or is not valid in `encoding`."""
        line, is_blank = 1, True
        for index, block in enumerate(self._blocks(encoding)):
            early = None if index else re.search("[\x01-\x06]", block[:4096])
            if (place := early.start() if early else block.find("\0")) >= 0:
                line += block.count("\n", 0, place)
                raise InputError(
                    f"{self.path} is binary or damaged: line {line} has the control character "
                    f"{block[place]!r}.",
                    "Check that it is the right file, and save it as plain text.",
                )
            if (place := block.find(_UNDECODED)) >= 0:
                line += block.count("\n", 0, place)
                raise InputError(
                    f"{self.path}, line {line}, is not valid {encoding.upper().replace('_', '-')}.",
                    "Save the file as UTF-8.",
                )
            is_blank = is_blank and not block.strip()
            line += block.count("\n")
        if is_blank:
            raise NoRows(f"{self.path} is empty.", "Check that it is the right file.")

    def _warn_of_windows_1252(self) -> None:
        """Name the first line that is not UTF-8. Refuse a file that has valid UTF-8 as well."""
        line, first = 1, 0
        for block in self._blocks("cp1252"):
            if not block.encode("cp1252").decode("utf_8", "ignore").isascii():
                # The file is damaged or mixed, and Windows-1252 would garble its valid part.
                self._check("utf_8")
            if not first and (accent := re.search("[\x80-\uffff]", block)):
                first = line + block.count("\n", 0, accent.start())
            line += block.count("\n")
        progress.warn(
            f"{self.path}, line {first}, is not valid UTF-8; reading the file as Windows-1252."
        )


def read_text(path: Path) -> str:
    """Return the text of a file, with every line ending as a line feed."""
    return TextFile(path).text()


def numbered_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the number and the trimmed text of each line that is not blank."""
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def excerpt(text: str) -> str:
    """Quote the start of `text` for a message."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
