"""What a task may ask of an engine's session, beside `infer`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.errors import Unsupported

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
    # The most tokens to draft at a time from the text so far. It is 0 unless decoding is greedy.
    lookup_tokens: int = 0
    # Whether only the tokens of the model's shortlist and of the prompts are considered.
    uses_shortlist: bool = False

    def refuse(self, engine: str, *names: str) -> None:
        """Raise an error if any of these options, which the engine lacks, is not at its default."""
        for name in names:
            if getattr(self, name) != getattr(Decoding, name):
                raise Unsupported(f"{engine} does not take {name}.", "Use --backend ctranslate2.")


class Engine(ABC):
    """A session of an engine."""

    # Whether several inputs in one call share its steps, or else run one after another.
    has_batches = True
    # How many threads may call `side_by_side()` at once.
    parallel_calls = 1

    @abstractmethod
    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        """Run the model once, for scoring it or for a parity check."""

    def side_by_side(self) -> Self:
        """Return a session in which each call runs on one thread."""
        return self


class TextEngine(Engine):
    @abstractmethod
    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        """Return each prompt's new tokens, without the one that ended them.

        `on_token` may be called from another thread. It is None in a beam search.
        """


def answer_from(
    tokens: Iterable[int], decoding: Decoding, on_token: OnToken | None, index: int
) -> list[int]:
    """Take one answer from an engine that yields tokens for as long as they are asked for."""
    answer: list[int] = []
    for token in tokens:
        if token in decoding.end_ids:
            break
        answer.append(token)
        if (on_token and on_token(index, token)) or len(answer) == decoding.max_new_tokens:
            break
    return answer


def shared_length(prompts: Iterable[Sequence[int]]) -> int:
    """Return the number of tokens with which all the prompts start alike."""
    columns = zip(*prompts, strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


def room_for(tokens: int, context: int) -> int:
    """Return the length of KV cache to set aside, with room for a conversation to grow."""
    return min(max(1 << tokens.bit_length(), 512), context)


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


class SpeechEngine(Engine):
    @abstractmethod
    def transcribe(
        self,
        clips: Sequence[NDArray[np.float32]],
        languages: Sequence[str | None],
        listening: Listening,
    ) -> list[Transcript]:
        """Transcribe clips of up to 30 seconds. Where a language is None, it is detected."""
