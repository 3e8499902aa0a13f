"""Error rates of transcripts, chrF and ROUGE-L, each with a row for every example."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.tasks.common.task import SampleScores

ERROR_RATE_PACKAGES = ("rapidfuzz>=3.9", "whisper-normalizer>=0.1.12")
OVERLAP_PACKAGES = ("rapidfuzz>=3.9", "sacrebleu>=2.4,<3")

_Pairs = Iterable[tuple[str, str]]


@cache
def _normalizer(is_english: bool) -> Callable[[str], str]:
    # A docstring of the package has an invalid escape, which Python warns of when compiling it.
    with warnings.catch_warnings(action="ignore"):
        from whisper_normalizer.basic import BasicTextNormalizer
        from whisper_normalizer.english import EnglishTextNormalizer

    found: Callable[[str], str] = EnglishTextNormalizer() if is_english else BasicTextNormalizer()
    return found


def error_rates(pairs: _Pairs) -> dict[str, SampleScores]:
    """Return `wer` and `cer` of transcripts and their references, after Whisper's normalizing.

    A reference whose letters are all ASCII gets the rules for English, and so does its transcript.
    """
    from rapidfuzz.distance.Levenshtein import distance

    words, letters = [], []
    for found, right in pairs:
        normalize = _normalizer(all(own.isascii() for own in right if own.isalpha()))
        ours, theirs = normalize(found).split(), normalize(right).split()
        words.append((distance(ours, theirs), len(theirs)))
        letters.append((distance(" ".join(ours), " ".join(theirs)), len(" ".join(theirs))))
    rates = {"wer": words, "cer": letters}
    return {
        name: SampleScores(np.array(rows), _error_rate, "higher") for name, rows in rates.items()
    }


def _error_rate(rows: NDArray[Any]) -> float:
    errors, length = rows.sum(axis=0)
    return float(errors / max(length, 1))


def word_agreement(pairs: _Pairs) -> SampleScores:
    """Return 100 minus the word error rate."""
    return SampleScores(error_rates(pairs)["wer"].rows, lambda rows: 1 - _error_rate(rows))


def chrf(pairs: _Pairs) -> SampleScores:
    """Return chrF over the whole corpus, as sacreBLEU gives it."""
    from sacrebleu.metrics.chrf import CHRF

    # Its public methods keep no counts for single sentences, which an interval needs.
    metric: Any = CHRF()
    counts = [metric._extract_corpus_statistics([found], [[right]])[0] for found, right in pairs]
    return SampleScores(
        np.array(counts), lambda rows: metric._compute_f_score(rows.sum(axis=0).tolist()) / 100
    )


def rouge_l(pairs: _Pairs) -> SampleScores:
    """Return the mean F1 of the longest common subsequence of words, without stemming."""
    from rapidfuzz.distance.LCSseq import similarity

    def f1(found: str, right: str) -> float:
        ours, theirs = (re.findall(r"[^\W_]+", own.lower()) for own in (found, right))
        return 2 * similarity(ours, theirs) / max(len(ours) + len(theirs), 1)

    return SampleScores(np.array([f1(*pair) for pair in pairs]))
