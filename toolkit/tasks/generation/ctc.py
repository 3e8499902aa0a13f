"""Reading the words, and their times, from a CTC model's classes."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from numpy.typing import NDArray

from toolkit.backends.engines.interface import Segment
from toolkit.bundle.generation import AudioSettings

# A segment ends at a pause of this many seconds, or once it is too long for a subtitle.
_PAUSE_SECONDS, _MAX_CHARACTERS = 0.5, 80


def ctc_segments(
    logits: NDArray[Any], letters: Sequence[str], settings: AudioSettings, seconds: float
) -> list[Segment]:
    """Take the likeliest class of each frame. Each segment's text starts with a space."""
    segments: list[Segment] = []
    for word in _words(logits, letters, settings, seconds / len(logits)):
        last = segments[-1] if segments else None
        if last and word.start - last.end < _PAUSE_SECONDS and len(last.text) < _MAX_CHARACTERS:
            segments[-1] = Segment(last.start, word.end, last.text + word.text)
        else:
            segments.append(word)
    return segments


def _words(
    logits: NDArray[Any], letters: Sequence[str], settings: AudioSettings, frame_seconds: float
) -> Iterator[Segment]:
    skipped = {settings.blank, *settings.unwritten}
    runs = groupby(enumerate(logits.argmax(axis=1).tolist()), lambda frame: frame[1])
    written = (
        (letters[index], [at for at, _ in frames]) for index, frames in runs if index not in skipped
    )
    for is_gap, group in groupby(written, lambda own: own[0] == settings.word_delimiter):
        if not is_gap:
            spelling, frames = zip(*group, strict=True)
            start, end = frames[0][0] * frame_seconds, (frames[-1][-1] + 1) * frame_seconds
            yield Segment(start, end, " " + "".join(spelling))
