"""Turning tokens' scores into entities, with each of transformers' aggregation strategies."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Entity = dict[str, Any]
Detokenize = Callable[[list[str]], str]


class Token(NamedTuple):
    """A token, or a whole word whose tokens have been merged."""

    text: str
    scores: NDArray[np.float64]
    start: int
    end: int
    position: int
    is_subword: bool


def entities_in(
    tokens: Sequence[Token], labels: Sequence[str], strategy: str, detokenize: Detokenize
) -> list[Entity]:
    if strategy not in ("none", "simple"):
        words = _runs(tokens, lambda _, token: token.is_subword)
        tokens = [_word(pieces, strategy, detokenize) for pieces in words]
    best = [int(token.scores.argmax()) for token in tokens]
    tagged = [
        {
            "entity": labels[index],
            "score": float(token.scores[index]),
            "index": token.position,
            "word": token.text,
            "start": token.start,
            "end": token.end,
        }
        for token, index in zip(tokens, best, strict=True)
    ]
    return (
        tagged if strategy == "none" else [_group(run, detokenize) for run in _runs(tagged, _joins)]
    )


def _runs(items: Iterable[Any], joins: Callable[[Any, Any], bool]) -> Iterator[list[Any]]:
    run: list[Any] = []
    for item in items:
        if run and not joins(run[-1], item):
            yield run
            run = []
        run.append(item)
    if run:
        yield run


def _word(pieces: list[Token], strategy: str, detokenize: Detokenize) -> Token:
    scores = pieces[0].scores
    if strategy == "max":
        scores = max((piece.scores for piece in pieces), key=np.max)
    elif strategy == "average":
        scores = np.mean([piece.scores for piece in pieces], axis=0)
    text = detokenize([piece.text for piece in pieces])
    return pieces[0]._replace(text=text, scores=scores, end=pieces[-1].end)


def _joins(last: Entity, entity: Entity) -> bool:
    kinds = [
        tag[2:] if tag[:2] in ("B-", "I-") else tag for tag in (last["entity"], entity["entity"])
    ]
    return bool(kinds[0] == kinds[1] and not entity["entity"].startswith("B-"))


def _group(run: list[Entity], detokenize: Detokenize) -> Entity:
    return {
        "entity_group": run[0]["entity"].split("-", 1)[-1],
        "score": fmean(entity["score"] for entity in run),
        "word": detokenize([entity["word"] for entity in run]),
        "start": run[0]["start"],
        "end": run[-1]["end"],
    }


def without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Where several windows found overlapping entities, keep the longest, then the best scored."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda own: own["start"]):
        if kept and kept[-1]["start"] <= entity["start"] < kept[-1]["end"]:
            kept[-1] = max(
                kept[-1], entity, key=lambda own: (own["end"] - own["start"], own["score"])
            )
        else:
            kept.append(entity)
    return kept


def split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's prefix (B, I, E, S, L or U) and its entity type, which is "O" for none."""
    return (tag[0], tag[2:]) if tag[1:2] in ("-", "_") and tag[0] in "BIESLU" else ("I", tag)


def spans_in(tags: Sequence[str]) -> list[list[Any]]:
    """Return each entity's first word, the word after its last, and its type, as in CoNLL."""
    spans: list[list[Any]] = []
    is_open = False
    for index, (prefix, kind) in enumerate(map(split_tag, tags)):
        if is_open and prefix not in "BSU" and kind == spans[-1][2]:
            spans[-1][1] += 1
        elif kind != "O":
            spans.append([index, index + 1, kind])
        is_open = kind != "O" and prefix not in "ESLU"
    return spans
