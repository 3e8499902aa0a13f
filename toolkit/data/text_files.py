"""A text file's characters, whatever its encoding and line endings."""

import codecs
import re
from pathlib import Path

from toolkit import progress
from toolkit.errors import InputError

MAX_FILE_BYTES = 256 * 2**20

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


def read_text(path: Path) -> str:
    """The text of a file, with every line ending as a line feed."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for text files.",
            "Use a part of it.",
        )
    for magic, kind in _CONTAINERS.items():
        if content.startswith(magic):
            raise InputError(f"{path} is {kind}, not text.", "Unpack it, or save it as CSV or TSV.")
    text = _decode(path, content)
    # Joined files carry byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty.", "Check that it is the right file.")
    return text


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed."""
    # Not `splitlines`, which also breaks at form feeds and Unicode separators inside a text.
    lines = enumerate(text.split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def _decode(path: Path, content: bytes) -> str:
    declared = _wide_or_marked_encoding(content)
    encoding = declared or "utf-8"
    lenient = content.decode(encoding, "ignore")
    if control := re.search("[\x01-\x06]", lenient[:4096]) or re.search("\0", lenient):
        line = lenient.count("\n", 0, control.start()) + 1
        raise InputError(
            f"{path} is binary or damaged: line {line} has the control character {control[0]!r}.",
            "Check that it is the right file, and save it as plain text.",
        )
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding).count("\n") + 1
    cause = f"{path}, line {line}, is not valid {encoding.upper()}"
    # Any valid UTF-8 beyond ASCII means a damaged or mixed file, not a legacy encoding.
    if not declared and lenient.isascii():
        text = content.decode("cp1252", "replace")
        if "\ufffd" not in text:
            progress.warn(f"{cause}; reading the file as Windows-1252.")
            return text
    raise InputError(f"{cause}.", "Save the file as UTF-8.")


def _wide_or_marked_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    if re.match(rb"(?:[\t-~]\0){4}", content):
        return "utf-16-le"
    if re.match(rb"(?:\0[\t-~]){4}", content):
        return "utf-16-be"
    return None
