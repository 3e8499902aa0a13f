"""Turning one answer's tokens into text as they come, and ending it at a stop string."""

from collections.abc import Sequence
from typing import Any

# A token's text can depend on those before it, as its leading space does in SentencePiece.
_CONTEXT_TOKENS = 4


class TextStream:
    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        """`prompt` is empty for an answer that does not continue it."""
        from tokenizers.decoders import DecodeStream

        self._tokenizer, self._stops = tokenizer, stops
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._decoder = DecodeStream(self._context, skip_special_tokens=True)
        self.text, self._given, self.has_stopped = "", 0, False

    def add(self, token: int) -> str:
        """Return the text that is now certain. What may be the start of a stop string waits."""
        if not self.has_stopped:
            self._set(self.text + (self._decoder.step(self._tokenizer, token) or ""))
        starts = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
        held = max((len(own) for own in starts if self.text.endswith(own)), default=0)
        return self._take(len(self.text) - held)

    def finish(self, tokens: Sequence[int]) -> str:
        """Set the text from all of the answer's tokens, and return what was not yet given."""
        before, whole = self._tokenizer.decode_batch([self._context, [*self._context, *tokens]])
        self._set(whole[len(before) :])
        return self._take(len(self.text))

    def _set(self, text: str) -> None:
        ends = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.text, self.has_stopped = text[: min(ends, default=None)], bool(ends)

    def _take(self, end: int) -> str:
        piece, self._given = self.text[self._given : end], max(end, self._given)
        return piece
