"""Reading a table's cells as numbers, with a point or a comma for decimals."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from toolkit.data.tables import in_chunks

_MISSING = frozenset(
    {
        *("", "na", "n/a", "n.a.", "nan", "null", "none", "?", "<na>", "\\n"),
        *("#n/a", "#na", "#nv", "#null!", "#div/0!", "#num!", "#value!", "#ref!", "#name?"),
    }
)
_BOOLEANS = {"true": 1.0, "false": 0.0}

# A whole number that has points or spaces between its thousands.
_GROUPED = r"[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+"
_WITH_COMMA = rf"[-+]?(?:\d+|{_GROUPED}),\d+(?:[eE][-+]?\d+)?"
_WITH_POINT = r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?"
# The mark in 1,234 or 1.234 may stand before the decimals or after the thousands.
_AMBIGUOUS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"

has_decimal_comma = re.compile(_WITH_COMMA).fullmatch
is_ambiguous = re.compile(_AMBIGUOUS).fullmatch
_has_thousands_commas = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+|,\d{3})").fullmatch
_is_in_comma_style = re.compile(rf"{_WITH_COMMA}|[-+]?{_GROUPED}").fullmatch


def to_number(cell: Any, decimal_comma: bool = False) -> float | None:
    """Return a cell's number, NaN if it marks a missing value, or else None."""
    word = "" if cell is None else str(cell).strip().casefold()
    if not word.isascii():
        word = unicodedata.normalize("NFKC", word).replace("\N{MINUS SIGN}", "-")
    if "," in word and not decimal_comma and _has_thousands_commas(word):
        word = word.replace(",", "")
    if decimal_comma and isinstance(cell, str):
        if "." in word and is_ambiguous(word):
            return None
        word = with_decimal_point(word)
    try:
        return math.nan if word in _MISSING else float(_BOOLEANS.get(word, word))
    except ValueError:
        return None


def with_decimal_point(cell: str) -> str:
    """Rewrite a number such as 1.234,5 as 1234.5, and leave any other cell as it is."""
    return re.sub(r"[.\s]", "", cell).replace(",", ".") if _is_in_comma_style(cell) else cell


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    """Whether a cell is a number in either style. A missing value is not one."""
    return not is_missing(cell) and (to_number(cell) is not None or bool(has_decimal_comma(cell)))


def uses_decimal_commas(lines: Callable[[], Iterable[str]], separator: str) -> bool:
    """Whether some of a file's numbers have a decimal comma, and none has a decimal point."""

    def occurs(number: str, mark: str, in_quotes: bool = False) -> bool:
        quoted, edge = f'" *{number} *"', f"[\n{re.escape(separator)}]"
        cell = re.compile(quoted if in_quotes else f"{quoted}|{edge} *{number} *{edge}")
        blocks = ("\n".join(["", *chunk, ""]) for chunk in in_chunks(lines(), 256))
        return any(mark in block and cell.search(block) for block in blocks)

    # Beside semicolons a comma is decimal. Elsewhere, 1,234 alone does not show that it is.
    certain = rf"(?!{_AMBIGUOUS}(?![\d,eE]))"
    with_comma = _WITH_COMMA if separator == ";" else certain + _WITH_COMMA
    return occurs(with_comma, ",", separator == ",") and not occurs(certain + _WITH_POINT, ".")
