"""What Whisper needs on any engine: leaving out silence, and the length of the encoder's window."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.engines.interface import Listening, Segment, SpeechEngine, Transcript
from toolkit.errors import InputError, suggest

RATE, WINDOW_SECONDS = 16_000, 30
# Silero's detector gives a probability of speech for each run of this many samples.
DETECTOR_SAMPLES = 512
# Speech is looked for so many samples at a time, so that the search ends soon where there is some.
_SEARCH_SAMPLES = 64 * DETECTOR_SAMPLES
_SPEECH_PROBABILITY = 0.5
# The detector can miss the quiet start of a word, so this much is kept before what it finds.
_LEAD_SAMPLES = round(0.9 * RATE)
# Whisper's own limit on how well a text may compress before it counts as stuck in a loop.
_MAX_COMPRESSION = 2.4

Clip = NDArray[np.float32]


@dataclass(frozen=True)
class Heard:
    """What one pass over a clip gave."""

    language: str
    segments: list[Segment]
    # Whether Whisper has left what follows its last segment for another pass.
    is_unfinished: bool


class Whisper(SpeechEngine):
    # The codes of the languages that the model knows.
    languages: Sequence[str]

    @abstractmethod
    def speech_probabilities(self, samples: Clip) -> NDArray[np.float32]:
        """Run Silero's detector on a multiple of DETECTOR_SAMPLES."""

    @abstractmethod
    def hear(
        self, clips: Sequence[Clip], languages: Sequence[str | None], listening: Listening
    ) -> list[Heard]:
        """Make one pass over clips that have windows of one length."""

    def transcribe(
        self, clips: Sequence[Clip], languages: Sequence[str | None], listening: Listening
    ) -> list[Transcript]:
        self._check(languages, listening)
        found = [Transcript(None, [])] * len(clips)
        # Whisper makes up words for silence and for noise.
        starts = [0 if listening.forced_tokens else self._start_of_speech(own) for own in clips]
        # Its first timestamp is always within a second of the start, so silence there is left out.
        skipped = [(own or 0) * listening.has_timestamps for own in starts]
        clips = [clip[count:] for clip, count in zip(clips, skipped, strict=True)]
        spoken = [at for at, own in enumerate(starts) if own is not None]
        windows = {at: window_seconds(clips[at], listening) for at in spoken}
        # Only windows of one length share a batch, so that no clip changes another's words.
        for seconds in set(windows.values()):
            rows = [at for at in spoken if windows[at] == seconds]
            own = [clips[at] for at in rows], [languages[at] for at in rows]
            for at, heard in zip(rows, self.hear(*own, listening), strict=True):
                parts = self._finished(clips[at], heard, listening)
                segments = [part.later_by(skipped[at] / RATE) for part in parts]
                found[at] = Transcript(heard.language, segments)
        return found

    def _check(self, languages: Sequence[str | None], listening: Listening) -> None:
        if unknown := next((own for own in languages if own and own not in self.languages), None):
            raise InputError(
                f"The model knows no language {unknown[:40]!r}.",
                f"Give a code such as en. {suggest(unknown[:40], self.languages)}",
            )
        if listening.translates and len(self.languages) == 1:
            raise InputError("The model knows only English.", "Use a multilingual one.")

    def _finished(self, clip: Clip, heard: Heard, listening: Listening) -> list[Segment]:
        """Return a clip's segments, and run again whatever part of it needs that."""
        segments, languages = [own for own in heard.segments if own.text.strip()], [heard.language]
        if listening.forced_tokens:
            return segments
        text = "".join(own.text for own in segments).encode()
        is_stuck = len(text) > _MAX_COMPRESSION * len(zlib.compress(text))
        if window_seconds(clip, listening) < WINDOW_SECONDS and (is_stuck or not text):
            whole = replace(listening, padding_seconds=None)
            return self._finished(clip, self.hear([clip], languages, whole)[0], whole)
        if heard.is_unfinished and segments and (done := segments[-1].end) > 0:
            (rest,) = self.transcribe([clip[round(done * RATE) :]], languages, listening)
            segments += (own.later_by(done) for own in rest.segments)
        return segments

    def _start_of_speech(self, clip: Clip) -> int | None:
        """Return a sample's index shortly before the first speech, or None if there is none."""
        for start in range(0, len(clip), _SEARCH_SAMPLES):
            if not (part := clip[start : start + _SEARCH_SAMPLES]).any():
                continue
            # Scaling lets it hear a very quiet recording, and it takes no loud noise for speech.
            scaled = np.pad(part / np.abs(part).max(), (0, -len(part) % DETECTOR_SAMPLES))
            found = np.flatnonzero(self.speech_probabilities(scaled) >= _SPEECH_PROBABILITY)
            if len(found):
                return max(start + int(found[0]) * DETECTOR_SAMPLES - _LEAD_SAMPLES, 0)
        return None


def window_seconds(clip: Clip, listening: Listening) -> int:
    padding = WINDOW_SECONDS if listening.padding_seconds is None else listening.padding_seconds
    return min(2 * math.ceil((len(clip) / RATE + padding) / 2), WINDOW_SECONDS)
