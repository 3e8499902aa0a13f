"""Lowering case and stripping accents in a graph, just as Python does.

ONNX's StringNormalizer follows the C library's locale and cannot strip accents. Here a text is cut
at each character that changes, those are looked up, and the pieces are joined again.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper

from toolkit.convert.sklearn.converters.patterns import all_characters, character_class
from toolkit.convert.sklearn.drafts import Draft

_SIGMA, _FINAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER FINAL SIGMA}"
_END = np.iinfo(np.int64).max


def split(draft: Draft, texts: str, pattern: str) -> str:
    """Each text's matches in a row, filled up with empty strings. `texts` is one column."""
    flat = draft.add("Reshape", texts, draft.constant([-1], np.int64))
    found = draft.add(
        "Tokenizer",
        flat,
        domain="com.microsoft",
        tokenexp=pattern,
        mark=0,
        mincharnum=1,
        pad_value="",
    )
    # Texts without any match would leave no column at all, which later operators refuse.
    return draft.joined([found, _blanks(draft, texts)])


def _blanks(draft: Draft, column: str) -> str:
    return draft.add("Expand", draft.constant(""), draft.add("Shape", column))


def _sliced(draft: Draft, pieces: str, start: int, end: int = _END, step: int = 1) -> str:
    return draft.add(
        "Slice", pieces, *(draft.constant([n], np.int64) for n in (start, end, 1, step))
    )


def concatenated(draft: Draft, pieces: str) -> str:
    """Each row's pieces as one text, in one column. Each round of a loop joins them in pairs."""
    body = Draft({})
    even = body.joined(["pieces", _blanks(body, _sliced(body, "pieces", 0, 1))])
    pairs = body.add("StringConcat", _sliced(body, even, 0, -1, 2), _sliced(body, even, 1, _END, 2))
    width = body.add("Gather", body.add("Shape", pairs), body.constant(1, np.int64))
    goes_on = body.add("Greater", width, body.constant(1, np.int64))

    def flag(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.BOOL, [])

    def strings(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.STRING, [None, None])

    counter = helper.make_tensor_value_info("round", TensorProto.INT64, [])
    graph = body.subgraph(
        draft, [counter, flag("go"), strings("pieces")], [flag(goes_on), strings(pairs)]
    )
    # More rounds than any text needs: each one halves the number of pieces.
    return draft.add("Loop", draft.constant(64, np.int64), draft.constant(True), pieces, body=graph)


def preprocessed(draft: Draft, texts: str, preprocess: Callable[[str], str]) -> str:
    """`texts` after a function that changes each character without regard to its neighbours."""
    every = all_characters()
    pairs = zip(every, preprocess("\0".join(every)).split("\0"), strict=True)
    changes = {old: new for old, new in pairs if old != new}
    if not changes:
        return texts
    replaced = {old: new for old, new in changes.items() if new}
    # A character that is removed is in neither class, so no piece holds it.
    kept = character_class("".join(changes), negated=True)
    pieces = split(draft, texts, f"{kept}+|{character_class(''.join(replaced))}")
    found = draft.add(
        "LabelEncoder",
        pieces,
        domain="ai.onnx.ml",
        keys_strings=list(replaced),
        values_strings=list(replaced.values()),
        default_string="",
    )
    is_kept = draft.add("Equal", found, draft.constant(""))
    return concatenated(draft, draft.add("Where", is_kept, pieces, found))


def with_final_sigmas(draft: Draft, texts: str) -> str:
    """A capital sigma that ends a word is lowered to the final form, as `str.lower` does.

    That is one with a cased letter before it and none after it, not counting marks between them.
    """
    every = all_characters()
    cased = {own for own in every if (own + _SIGMA).lower()[-1] == _FINAL_SIGMA}
    marks = {own for own in every if f"A{own}{_SIGMA}".lower()[-1] == _FINAL_SIGMA} - cased
    letter, mark = (character_class("".join(own)) for own in (cased, marks))
    pieces, blank = split(draft, texts, f"{_SIGMA}|[^{_SIGMA}]+"), _blanks(draft, texts)
    padded = draft.joined([blank, blank, pieces, blank, blank])
    # The next piece may hold nothing but marks, and then the one beyond it decides.
    before = draft.add("StringConcat", _sliced(draft, padded, 0, -4), _sliced(draft, padded, 1, -3))
    after = draft.add("StringConcat", _sliced(draft, padded, 3, -1), _sliced(draft, padded, 4))
    ends_word = draft.add(
        "And",
        draft.add("RegexFullMatch", before, pattern=f"(?s).*{letter}{mark}*"),
        draft.add("Not", draft.add("RegexFullMatch", after, pattern=f"(?s){mark}*{letter}.*")),
    )
    is_final = draft.add("And", ends_word, draft.add("Equal", pieces, draft.constant(_SIGMA)))
    return concatenated(draft, draft.add("Where", is_final, draft.constant(_FINAL_SIGMA), pieces))
