"""Reading `key: value` text that was copied from a terminal, with prompts, colour and wrapping."""

import re
from io import BytesIO
from itertools import pairwise

from toolkit.charsets import text_encoding
from toolkit.hardware.identity import known_flags

_FLAG_KEYS = ("flags", "features")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MORE_FLAGS = re.compile(r"[a-z0-9_\s]+|\s{8}.+")
_MORE_CPUS = re.compile(r"[0-9,\s-]+")


def decode(data: bytes) -> str:
    """Return the text in `data`, without what terminals and editors add to it."""
    text = data.decode(text_encoding(BytesIO(data).read), errors="replace").removeprefix("\ufeff")
    text = _COLOUR.sub("", text)
    return re.sub(r"\r+\n?", "\n", text).replace("\xa0", " ").replace("\0", "")


def read_fields(text: str) -> list[tuple[str, str]]:
    """Return the pairs in order, with keys in lower case. Other lines are skipped."""
    entries: list[tuple[str, list[str]]] = []
    continues: re.Pattern[str] | None = None
    for line in map(str.rstrip, text.split("\n")):
        key, colon, _ = line.partition(":")
        if colon:
            key = " ".join(key.lower().split())
            entries.append((key, [line]))
            continues = _MORE_FLAGS if key in _FLAG_KEYS else None
            if "cpu(s)" in key and key != "cpu(s)":
                continues = _MORE_CPUS
        elif continues and continues.fullmatch(line):
            entries[-1][1].append(line)
        else:
            continues = None
    vocabulary = known_flags() if any(len(lines) > 1 for _, lines in entries) else frozenset()
    pairs = []
    for key, lines in entries:
        if key in _FLAG_KEYS and len(lines) > 1:
            whole = _unwrap_flags(lines, vocabulary)
        else:
            whole = "".join(map(str.strip, lines))
        pairs.append((key, whole.partition(":")[2].strip()))
    return pairs


def whole_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,20}", text) else None


def _unwrap_flags(lines: list[str], vocabulary: frozenset[str]) -> str:
    """Join wrapped lines. Terminals and some versions of lscpu break inside a word."""
    widths = [len(line.expandtabs()) for line in lines]
    margin = min(map(_indent, lines[1:]))
    # A line that is one short lost a trailing space; shorter ones show wrapping between words.
    cut_anywhere = min(widths[:-1]) >= max(widths) - 1
    pieces = [lines[0]]
    for (before, after), width in zip(pairwise(lines), widths, strict=False):
        left, right = before.split()[-1], after.split()[0]
        if left + right in vocabulary:
            inside_word = True
        elif left in vocabulary or right in vocabulary:
            inside_word = False
        else:
            inside_word = cut_anywhere and width == max(widths) and _indent(after) == margin
        pieces.append(after.strip() if inside_word else f" {after.strip()}")
    return "".join(pieces)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
