"""CountVectorizer and TF-IDF, finding the same tokens as scikit-learn in any script."""

from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import numpy as np

from toolkit.convert.sklearn.converters import characters
from toolkit.convert.sklearn.converters.linear import normalize
from toolkit.convert.sklearn.converters.patterns import class_of, to_re2
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import Step

# ONNX has no sparse rows. With more terms, a batch of 1,000 texts would take gigabytes.
_MAX_TERMS = 50_000
_UNKNOWN, _DROPPED = -1, -2
_SMALL_SIGMAS = {"\N{GREEK SMALL LETTER SIGMA}", "\N{GREEK SMALL LETTER FINAL SIGMA}"}

# For each column, the tokens of its n-gram. They are empty if no text can give that term.
_Terms = list[Sequence[str]]


def convert_vectorizer(graph: GraphBuilder, step: Step) -> Outputs:
    vectorizer, texts = step.estimator, "texts"
    _check_convertible(vectorizer)
    names = sorted(vectorizer.vocabulary_, key=vectorizer.vocabulary_.get)
    stop_words = sorted(vectorizer.get_stop_words() or ()) if vectorizer.analyzer == "word" else []
    # Which sigma a word has matters only if some known word has one.
    if vectorizer.lowercase and not _SMALL_SIGMAS.isdisjoint("".join([*names, *stop_words])):
        texts = characters.lower_final_sigmas(graph, texts)
    texts = characters.apply_preprocessor(graph, texts, vectorizer.build_preprocessor())
    tokenize = _word_tokens if vectorizer.analyzer == "word" else _character_tokens
    tokens, terms = tokenize(graph, texts, vectorizer, names)
    counts = _count_terms(graph, tokens, terms, stop_words, vectorizer.binary)
    values = graph.cast(counts, np.float64)
    if hasattr(vectorizer, "_tfidf"):
        values = _apply_tfidf(graph, values, vectorizer._tfidf)
    return {"values": values}


def convert_tfidf(graph: GraphBuilder, step: Step) -> Outputs:
    return {"values": _apply_tfidf(graph, graph.cast("X", np.float64), step.estimator)}


def _check_convertible(vectorizer: Any) -> None:
    if type(vectorizer).__name__ == "HashingVectorizer":
        raise ValueError("ONNX has no operator that hashes n-grams into sparse rows")
    for option in ("analyzer", "preprocessor", "tokenizer", "strip_accents"):
        if callable(getattr(vectorizer, option)):
            raise ValueError(f"its {option} is a Python function")
    if vectorizer.input != "content":
        raise ValueError("it reads its texts from files")
    if len(vectorizer.vocabulary_) > _MAX_TERMS:
        raise ValueError(
            f"it has {len(vectorizer.vocabulary_):,} terms, and ONNX's dense rows are too large "
            f"beyond {_MAX_TERMS:,}"
        )


def _word_tokens(
    graph: GraphBuilder, texts: str, vectorizer: Any, names: Sequence[str]
) -> tuple[str, _Terms]:
    pattern, (least, most) = to_re2(vectorizer.token_pattern), vectorizer.ngram_range
    if pattern.can_hold_spaces and most > 1:
        raise ValueError("its tokens can hold spaces, so its n-grams cannot be taken apart")
    tokens = characters.split(graph, texts, pattern.search)
    if pattern.keep:
        fits = graph.op("RegexFullMatch", tokens, pattern=pattern.keep)
        tokens = graph.op("Where", fits, tokens, graph.constant(""))
    terms = (name.split(" ") if most > 1 else [name] for name in names)
    return tokens, [term if least <= len(term) <= most else () for term in terms]


def _character_tokens(
    graph: GraphBuilder, texts: str, vectorizer: Any, names: Sequence[str]
) -> tuple[str, _Terms]:
    space = graph.constant(" ")
    if vectorizer.analyzer == "char":
        least, most = vectorizer.ngram_range
        several = class_of(r"\s") + "{2,}"
        tokens = characters.split(graph, texts, f"(?s){several}|.")
        is_space = graph.op("RegexFullMatch", tokens, pattern=several)
        terms: _Terms = [name if least <= len(name) <= most else () for name in names]
        return graph.op("Where", is_space, space, tokens), terms
    words = characters.split(graph, texts, class_of(r"\S") + "+")
    padded = graph.op("StringConcat", graph.op("StringConcat", space, words), space)
    padded = graph.op("Where", graph.op("Equal", words, graph.constant("")), words, padded)
    # A term that lies within one padded word is found in the joined text just as often.
    terms = [
        name if name in vectorizer._char_wb_ngrams(name.strip() or "a") else () for name in names
    ]
    return characters.split(graph, characters.join(graph, padded), "."), terms


def _count_terms(
    graph: GraphBuilder, tokens: str, terms: _Terms, stop_words: Sequence[str], is_binary: bool
) -> str:
    ids = {token: at for at, token in enumerate(dict.fromkeys(chain.from_iterable(terms)))}
    # The operator wants an n-gram for every column, so one that never occurs gets an unused id.
    unused = count(len(ids))
    grams = [[ids[token] for token in term] or [next(unused)] for term in terms]
    ids |= dict.fromkeys(["", *stop_words], _DROPPED)
    found = graph.lookup(tokens, ids, _UNKNOWN)
    lengths = np.array([len(gram) for gram in grams])
    if lengths.max() > 1 and not all(isinstance(term, str) or not term for term in terms):
        found = _move_dropped_last(graph, found)
    order = np.argsort(lengths, kind="stable").tolist()
    return graph.op(
        "TfIdfVectorizer",
        found,
        mode="IDF" if is_binary else "TF",
        min_gram_length=int(lengths.min()),
        max_gram_length=int(lengths.max()),
        max_skip_count=0,
        ngram_counts=[int(lengths[lengths < n].sum()) for n in range(1, lengths.max() + 1)],
        ngram_indexes=order,
        pool_int64s=[token for column in order for token in grams[column]],
    )


def _move_dropped_last(graph: GraphBuilder, ids: str) -> str:
    """Move dropped words to the end of each row, so that the words around them form n-grams."""
    is_dropped = graph.cast(graph.op("Equal", ids, _DROPPED), np.int64)
    width = graph.op("Shape", ids, start=1)
    _, order = graph.smallest(is_dropped, width)
    return graph.op("GatherElements", ids, order, axis=1)


def _apply_tfidf(graph: GraphBuilder, counts: str, tfidf: Any) -> str:
    if tfidf.sublinear_tf:
        logs = graph.op("Add", graph.op("Log", counts), 1.0)
        counts = graph.op("Where", graph.op("Equal", counts, 0.0), counts, logs)
    if hasattr(tfidf, "idf_"):
        counts = graph.op("Mul", counts, graph.constant(tfidf.idf_, np.float64))
    return normalize(graph, counts, tfidf.norm, np.float64) if tfidf.norm else counts
