"""Making new texts from the user's own, for the source model to label."""

import random
from collections.abc import Sequence

# The chance that each word is dropped, or is replaced by a word of another text.
_WORD_CHANCE = 0.15
# A text whose words are longer than this on average is in a script that has no spaces.
_LONG_WORD = 20


class TextAugmenter:
    """Draws variations of texts. They need not keep a text's class, as the source labels them."""

    def __init__(self, texts: Sequence[str], seed: int = 0) -> None:
        self._texts, self._random = texts, random.Random(seed)
        few = texts[:1000]
        has_spaces = sum(map(len, few)) < _LONG_WORD * sum(len(text.split()) for text in few)
        self._separator = " " if has_spaces else ""

    def vary(self, text: str) -> str:
        words, draw = self._words(text), self._random.random()
        if draw < 0.4:
            # Parts of two texts often disagree, which shows the model's close calls.
            words = self._span(words) + self._span(self._other())
        elif draw < 0.6:
            words = self._span(words)
        else:
            words = [new for word in words for new in self._changed(word)]
        return self._separator.join(words) or text

    def _words(self, text: str) -> list[str]:
        return text.split() if self._separator else list(text)

    def _other(self) -> list[str]:
        return self._words(self._random.choice(self._texts))

    def _span(self, words: list[str]) -> list[str]:
        size = self._random.randint((len(words) + 2) // 3, len(words))
        start = self._random.randint(0, len(words) - size)
        return words[start : start + size]

    def _changed(self, word: str) -> list[str]:
        draw = self._random.random()
        if draw >= 2 * _WORD_CHANCE:
            return [word]
        others = self._other() if draw < _WORD_CHANCE else []
        return [self._random.choice(others)] if others else []
