"""Telling which unused columns or request keys were probably meant for the model."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

from toolkit.data.tables import name_key

# One of two texts that a model reads together.
_SECOND_TEXTS = (
    *("query", "queries", "question", "question1", "question2", "context", "passage", "passages"),
    *("premise", "hypothesis", "prompt", "instruction", "pair", "text_pair", "documents"),
    *("sentence1", "sentence2", "sentence_a", "sentence_b", "text1", "text2", "text_a", "text_b"),
)
# These apply to a whole call, and do nothing in a row.
_OPTIONS = (
    *("candidate_labels", "hypothesis_template", "multi_label", "top_k", "max_length"),
    *("aggregation_strategy", "function_to_apply", "truncation", "pooling", "parameters"),
)
# These resemble the names above, and mean something else.
_HARMLESS = re.compile(r".*(id|idx|index|no|num|len|type)|content|texts?|sentences?|document")


def is_second_text(name: str) -> bool:
    return _resembles(name, _SECOND_TEXTS)


def is_option(name: str) -> bool:
    return _resembles(name, _OPTIONS)


@lru_cache(1024)
def _close_to(key: str, known: tuple[str, ...]) -> bool:
    return bool(get_close_matches(key, list(map(name_key, known)), 1, cutoff=0.85))


def _resembles(name: str, known: tuple[str, ...]) -> bool:
    key = name_key(name)
    return len(key) <= 40 and not _HARMLESS.fullmatch(key) and _close_to(key, known)


def listed(names: Iterable[str]) -> str:
    """Return the first few names, quoted and cut short, for a message."""
    shown = [repr(name[:60]) for name in names]
    return ", ".join(shown[:10]) + (f" and {len(shown) - 10:,} more" if shown[10:] else "")
