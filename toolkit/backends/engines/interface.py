"""What a task may ask of an engine's session, beside `infer`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Session

# Gets the index of a prompt and its next token, and returns whether that answer is to end there.
OnToken = Callable[[int, int], bool]


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How to choose tokens. A temperature of 0 always takes the likeliest."""

    max_new_tokens: int
    min_new_tokens: int = 0
    end_ids: tuple[int, ...] = ()
    first_id: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    # 0 sets no limit.
    top_k: int = 0
    seed: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0


class TextEngine(Session, Protocol):
    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        """Return each prompt's new tokens, without the one that ended them.

        `on_token` may be called from another thread. It is None in a beam search.
        """


@dataclass(frozen=True, kw_only=True)
class Listening:
    """How to transcribe."""

    translates: bool = False
    has_timestamps: bool = False
    num_beams: int = 1
    # See `Generation.padding_seconds`.
    padding_seconds: float | None = None
    # For timing: decode just this many tokens, whatever the sound is.
    forced_tokens: int | None = None


@dataclass(frozen=True)
class Segment:
    """Some words, and the seconds at which they start and end."""

    start: float
    end: float
    text: str

    def later_by(self, seconds: float) -> "Segment":
        return Segment(self.start + seconds, self.end + seconds, self.text)


@dataclass(frozen=True)
class Transcript:
    # The language is None where nothing was said.
    language: str | None
    segments: list[Segment]


class SpeechEngine(Session, Protocol):
    def transcribe(
        self,
        clips: Sequence[NDArray[np.float32]],
        languages: Sequence[str | None],
        listening: Listening,
    ) -> list[Transcript]:
        """Transcribe clips of up to 30 seconds. Where a language is None, it is detected."""
