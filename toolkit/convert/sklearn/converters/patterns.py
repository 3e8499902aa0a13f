r"""Python's regular expressions for tokens, rewritten for RE2, which ONNX Runtime uses.

RE2's \w, \d, \s and \b know only ASCII, so each set of characters is spelled out as Python's own
`re` matches it. RE2 also takes the longest match where Python takes the first, so only patterns
for which those are the same are rewritten.
"""

import re
import sys
from dataclasses import dataclass
from functools import cache

import numpy as np

# One set of characters, and any greedy repeat of it.
_ITEM = re.compile(
    r"(\\[wWdDsS]|\\[^A-Za-z0-9]|\[\^?\]?(?:\\.|[^\]\\])*\]|[^\\\[()|^$*+?{}])"
    r"([*+?]|\{\d+(?:,\d*)?\})?"
)


@dataclass(frozen=True)
class TokenPattern:
    """The tokens are the matches of `search` that also match `keep`, if that is given."""

    search: str
    keep: str | None = None
    can_hold_spaces: bool = False


@cache
def all_characters() -> str:
    """Return every character that UTF-8 can hold, except NUL."""
    codes = np.r_[1:0xD800, 0xE000 : sys.maxunicode + 1]
    return str(codes.astype("<u4").tobytes(), "utf-32-le")


@cache
def matched_by(item: str) -> str:
    """Return the characters that a Python pattern for one character matches."""
    return "".join(re.findall(f"(?:{item})+", all_characters()))


def character_class(characters: str, negated: bool = False) -> str:
    """Return the RE2 class of these characters, of which there is at least one."""
    codes = np.unique(np.frombuffer(characters.encode("utf-32-le"), "<u4"))
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    ranges = "".join(rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in runs)
    return f"[^{ranges}]" if negated else f"[{ranges}]"


@cache
def class_of(item: str) -> str:
    return character_class(matched_by(item))


def to_re2(pattern: str) -> TokenPattern:
    """Rewrite a `token_pattern`, or raise ValueError if RE2 cannot find the same tokens."""
    body = pattern.removeprefix("(?u)")
    is_bounded = body.startswith(r"\b") and body.endswith(r"\b")
    body = body[2:-2] if is_bounded else body
    items = _ITEM.findall(body)
    is_plain = bool(items) and "".join(map("".join, items)) == body and not re.fullmatch(body, "")
    if is_plain:
        spelled = "".join(class_of(item) + repeat for item, repeat in items)
        can_hold_spaces = any(re.fullmatch(item, " ") for item, _ in items)
        repeats = [repeat for _, repeat in items]
        if not is_bounded and not any(repeats[:-1]):
            return TokenPattern(spelled, can_hold_spaces=can_hold_spaces)
        if is_bounded and not any(re.search(r"\W", matched_by(item)) for item, _ in items):
            # Between two boundaries, a run of word characters is matched whole or not at all.
            is_open_ended = not any(repeats[:-1]) and repeats[-1].endswith(("+", "*", ",}"))
            if is_open_ended and all(item == r"\w" for item, _ in items):
                return TokenPattern(spelled)
            return TokenPattern(class_of(r"\w") + "+", spelled)
    raise ValueError(f"ONNX Runtime cannot match the token_pattern {pattern} as Python does")
