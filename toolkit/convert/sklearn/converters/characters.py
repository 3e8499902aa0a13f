"""Splitting, joining, lowercasing and stripping accents in a graph, exactly as Python does.

ONNX's StringNormalizer follows the C library's locale and cannot strip accents. Here a text is cut
at each character that changes, those are looked up, and the pieces are joined again.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper

from toolkit.convert.sklearn.converters.patterns import all_characters, character_class
from toolkit.convert.sklearn.graph_builder import GraphBuilder

_SIGMA, _FINAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER FINAL SIGMA}"
_END = np.iinfo(np.int64).max


def split(graph: GraphBuilder, texts: str, pattern: str) -> str:
    """Return a row of matches for each text in a column, padded with empty strings."""
    flat, options = graph.op("Reshape", texts, [-1]), {"mark": 0, "mincharnum": 1, "pad_value": ""}
    found = graph.op("Tokenizer", flat, domain="com.microsoft", tokenexp=pattern, **options)
    # Texts without any match would leave no column at all, which later operators refuse.
    return graph.concat([found, _blank_column(graph, texts)])


def _blank_column(graph: GraphBuilder, column: str) -> str:
    return graph.op("Expand", graph.constant(""), graph.op("Shape", column))


def _slice(graph: GraphBuilder, pieces: str, start: int, end: int = _END, step: int = 1) -> str:
    return graph.op("Slice", pieces, [start], [end], [1], [step])


def join(graph: GraphBuilder, pieces: str) -> str:
    """Join each row's pieces into one text, in a loop whose every round joins them in pairs."""
    body = GraphBuilder({})
    even = body.concat(["pieces", _blank_column(body, _slice(body, "pieces", 0, 1))])
    pairs = body.op("StringConcat", _slice(body, even, 0, -1, 2), _slice(body, even, 1, _END, 2))
    width = body.op("Gather", body.op("Shape", pairs), 1)
    has_several = body.op("Greater", width, 1)

    def flag(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.BOOL, [])

    def strings(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.STRING, [None, None])

    counter = helper.make_tensor_value_info("round", TensorProto.INT64, [])
    loop = body.to_loop_body(
        graph, [counter, flag("go"), strings("pieces")], [flag(has_several), strings(pairs)]
    )
    # More rounds than any text needs: each one halves the number of pieces.
    return graph.op("Loop", 64, True, pieces, body=loop)


def apply_preprocessor(graph: GraphBuilder, texts: str, preprocess: Callable[[str], str]) -> str:
    """Apply a function that changes each character without regard to its neighbours."""
    every = all_characters()
    pairs = zip(every, preprocess("\0".join(every)).split("\0"), strict=True)
    changes = {old: new for old, new in pairs if old != new}
    if not changes:
        return texts
    replaced = {old: new for old, new in changes.items() if new}
    # A character that is removed is in neither class, so no piece holds it.
    kept = character_class("".join(changes), negated=True)
    pieces = split(graph, texts, f"{kept}+|{character_class(''.join(replaced))}")
    found = graph.lookup(pieces, replaced, "")
    is_kept = graph.op("Equal", found, graph.constant(""))
    return join(graph, graph.op("Where", is_kept, pieces, found))


def lower_final_sigmas(graph: GraphBuilder, texts: str) -> str:
    """Replace a capital sigma that ends a word by the small final sigma, as `str.lower` does.

    A sigma ends a word if a cased letter precedes it and none follows it, ignoring marks.
    """
    every = all_characters()
    cased = {char for char in every if (char + _SIGMA).lower()[-1] == _FINAL_SIGMA}
    marks = {char for char in every if f"A{char}{_SIGMA}".lower()[-1] == _FINAL_SIGMA} - cased
    letter, mark = (character_class("".join(chars)) for chars in (cased, marks))
    pieces, blank = split(graph, texts, f"{_SIGMA}|[^{_SIGMA}]+"), _blank_column(graph, texts)
    padded = graph.concat([blank, blank, pieces, blank, blank])
    # The next piece may hold nothing but marks, and then the one beyond it decides.
    before = graph.op("StringConcat", _slice(graph, padded, 0, -4), _slice(graph, padded, 1, -3))
    after = graph.op("StringConcat", _slice(graph, padded, 3, -1), _slice(graph, padded, 4))
    ends_word = graph.op(
        "And",
        graph.op("RegexFullMatch", before, pattern=f"(?s).*{letter}{mark}*"),
        graph.op("Not", graph.op("RegexFullMatch", after, pattern=f"(?s){mark}*{letter}.*")),
    )
    is_final = graph.op("And", ends_word, graph.op("Equal", pieces, graph.constant(_SIGMA)))
    return join(graph, graph.op("Where", is_final, graph.constant(_FINAL_SIGMA), pieces))
