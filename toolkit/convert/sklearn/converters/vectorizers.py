"""CountVectorizer and TF-IDF, with the tokens that scikit-learn finds in any script."""

from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import onnx

from toolkit.backends import Tensors
from toolkit.convert.sklearn.converters.characters import (
    concatenated,
    preprocessed,
    split,
    with_final_sigmas,
)
from toolkit.convert.sklearn.converters.linear import normalized
from toolkit.convert.sklearn.converters.patterns import class_of, rewritten
from toolkit.convert.sklearn.drafts import Draft

# ONNX has no sparse rows. With more terms, a batch of 1,000 texts would take gigabytes.
_MOST_TERMS = 50_000
_UNKNOWN, _DROPPED = -1, -2
_SMALL_SIGMAS = {"\N{GREEK SMALL LETTER SIGMA}", "\N{GREEK SMALL LETTER FINAL SIGMA}"}

# For each column, the tokens of its n-gram; none if no text can give that term.
_Terms = list[Sequence[str]]


def vectorizer_graph(step: Any, inputs: Tensors) -> onnx.ModelProto:
    """Raises ValueError, with the cause, for a vectorizer that ONNX cannot follow."""
    _check(step)
    draft, texts = Draft(inputs), "texts"
    names = sorted(step.vocabulary_, key=step.vocabulary_.get)
    stop_words = sorted(step.get_stop_words() or ()) if step.analyzer == "word" else []
    # Which sigma a word has matters only if some known word has one.
    if step.lowercase and not _SMALL_SIGMAS.isdisjoint("".join([*names, *stop_words])):
        texts = with_final_sigmas(draft, texts)
    texts = preprocessed(draft, texts, step.build_preprocessor())
    tokens, terms = (_words if step.analyzer == "word" else _characters)(draft, texts, step, names)
    values = draft.cast(_counts(draft, tokens, terms, stop_words, step.binary), np.float64)
    if hasattr(step, "_tfidf"):
        values = _weighted(draft, values, step._tfidf)
    return draft.finished({"values": values})


def tfidf_graph(step: Any, inputs: Tensors) -> onnx.ModelProto:
    draft = Draft(inputs)
    return draft.finished({"values": _weighted(draft, draft.cast("X", np.float64), step)})


def _check(step: Any) -> None:
    if type(step).__name__ == "HashingVectorizer":
        raise ValueError("ONNX has no operator that hashes n-grams into sparse rows")
    for option in ("analyzer", "preprocessor", "tokenizer", "strip_accents"):
        if callable(getattr(step, option)):
            raise ValueError(f"its {option} is a Python function")
    if step.input != "content":
        raise ValueError("it reads its texts from files")
    if len(step.vocabulary_) > _MOST_TERMS:
        raise ValueError(
            f"it has {len(step.vocabulary_):,} terms, and ONNX's dense rows are too large "
            f"beyond {_MOST_TERMS:,}"
        )


def _words(draft: Draft, texts: str, step: Any, names: Sequence[str]) -> tuple[str, _Terms]:
    pattern, (least, most) = rewritten(step.token_pattern), step.ngram_range
    if pattern.can_hold_spaces and most > 1:
        raise ValueError("its tokens can hold spaces, so its n-grams cannot be taken apart")
    tokens = split(draft, texts, pattern.search)
    if pattern.keep:
        fits = draft.add("RegexFullMatch", tokens, pattern=pattern.keep)
        tokens = draft.add("Where", fits, tokens, draft.constant(""))
    terms = (name.split(" ") if most > 1 else [name] for name in names)
    return tokens, [term if least <= len(term) <= most else () for term in terms]


def _characters(draft: Draft, texts: str, step: Any, names: Sequence[str]) -> tuple[str, _Terms]:
    space = draft.constant(" ")
    if step.analyzer == "char":
        least, most = step.ngram_range
        several = class_of(r"\s") + "{2,}"
        tokens = split(draft, texts, f"(?s){several}|.")
        is_gap = draft.add("RegexFullMatch", tokens, pattern=several)
        terms: _Terms = [name if least <= len(name) <= most else () for name in names]
        return draft.add("Where", is_gap, space, tokens), terms
    words = split(draft, texts, class_of(r"\S") + "+")
    padded = draft.add("StringConcat", draft.add("StringConcat", space, words), space)
    padded = draft.add("Where", draft.add("Equal", words, draft.constant("")), words, padded)
    # A term that lies within one padded word is found in the joined text just as often.
    terms = [name if name in step._char_wb_ngrams(name.strip() or "a") else () for name in names]
    return split(draft, concatenated(draft, padded), "."), terms


def _counts(
    draft: Draft, tokens: str, terms: _Terms, stop_words: Sequence[str], is_binary: bool
) -> str:
    ids = {token: at for at, token in enumerate(dict.fromkeys(chain.from_iterable(terms)))}
    # The operator wants an n-gram for every column, so one that never occurs gets an unused id.
    unused = count(len(ids))
    grams = [[ids[token] for token in term] or [next(unused)] for term in terms]
    ids |= dict.fromkeys(["", *stop_words], _DROPPED)
    found = draft.add(
        "LabelEncoder",
        tokens,
        domain="ai.onnx.ml",
        keys_strings=list(ids),
        values_int64s=list(ids.values()),
        default_int64=_UNKNOWN,
    )
    lengths = np.array([len(gram) for gram in grams])
    if lengths.max() > 1 and not all(isinstance(term, str) or not term for term in terms):
        found = _dropped_last(draft, found)
    order = np.argsort(lengths, kind="stable").tolist()
    return draft.add(
        "TfIdfVectorizer",
        found,
        mode="IDF" if is_binary else "TF",
        min_gram_length=int(lengths.min()),
        max_gram_length=int(lengths.max()),
        max_skip_count=0,
        ngram_counts=[int(lengths[lengths < n].sum()) for n in range(1, lengths.max() + 1)],
        ngram_indexes=order,
        pool_int64s=[own for column in order for own in grams[column]],
    )


def _dropped_last(draft: Draft, ids: str) -> str:
    """The words on either side of a dropped one become neighbours. TopK keeps equals in order."""
    is_dropped = draft.cast(draft.add("Equal", ids, draft.constant(_DROPPED, np.int64)), np.int64)
    width = draft.add("Shape", ids, start=1)
    _, order = draft.add_several(2, "TopK", is_dropped, width, largest=0)
    return draft.add("GatherElements", ids, order, axis=1)


def _weighted(draft: Draft, counts: str, step: Any) -> str:
    if step.sublinear_tf:
        logs = draft.add("Add", draft.add("Log", counts), draft.number(1))
        counts = draft.add("Where", draft.add("Equal", counts, draft.number(0)), counts, logs)
    if hasattr(step, "idf_"):
        counts = draft.add("Mul", counts, draft.constant(step.idf_, np.float64))
    return normalized(draft, counts, step.norm, np.float64) if step.norm else counts
