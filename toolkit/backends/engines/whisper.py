"""Whisper on CTranslate2, with faster-whisper's spectrogram, tokens and detector of speech."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.engines.interface import Listening, Segment, Transcript
from toolkit.errors import InputError, suggest

_RATE, _WINDOW_SECONDS, _TIMESTAMP_SECONDS = 16_000, 30, 0.02
# Speech is looked for so many samples at a time, so that the search ends soon where there is some.
_SEARCH_SAMPLES = 2 * _RATE
_SPEECH_PROBABILITY = 0.3
# The detector can miss the quiet start of a word, so this much is kept before what it finds.
_LEAD_SAMPLES = _RATE // 2
# Whisper's own limit on how well a text may compress before it counts as stuck in a loop.
_MAX_COMPRESSION = 2.4

_Clip = NDArray[np.float32]


class WhisperSession:
    def __init__(self, folder: Path, settings: Settings) -> None:
        from faster_whisper import WhisperModel
        from faster_whisper.tokenizer import Tokenizer
        from faster_whisper.transcribe import get_suppressed_tokens

        self._whisper = WhisperModel(str(folder), "cpu", cpu_threads=settings.threads)
        self.model, vocabulary = self._whisper.model, self._whisper.hf_tokenizer
        self._tokenizer_for = partial(Tokenizer, vocabulary, self.model.is_multilingual)
        self._tokens = self._tokenizer_for("transcribe", "en")
        self._suppressed = list(get_suppressed_tokens(self._tokens, [-1]))

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return {"last_hidden_state": np.array(self._whisper.encode(inputs["input_features"]))}

    def transcribe(
        self, clips: Sequence[_Clip], languages: Sequence[str | None], listening: Listening
    ) -> list[Transcript]:
        self._check(languages, listening)
        found = [Transcript(None, [])] * len(clips)
        # Whisper makes up words for silence and for noise.
        starts = [0 if listening.forced_tokens else _start_of_speech(own) for own in clips]
        # Its first timestamp is always within a second of the start, so silence there is left out.
        skipped = [(own or 0) * listening.has_timestamps for own in starts]
        clips = [clip[count:] for clip, count in zip(clips, skipped, strict=True)]
        heard = [at for at, own in enumerate(starts) if own is not None]
        windows = {at: _window_seconds(clips[at], listening) for at in heard}
        # Only windows of one length share a batch, so that no clip changes another's words.
        for seconds in set(windows.values()):
            rows = [at for at in heard if windows[at] == seconds]
            own = [clips[at] for at in rows], [languages[at] for at in rows]
            for at, transcript in zip(rows, self._transcribe(*own, listening), strict=True):
                segments = [part.later_by(skipped[at] / _RATE) for part in transcript.segments]
                found[at] = Transcript(transcript.language, segments)
        return found

    def _check(self, languages: Sequence[str | None], listening: Listening) -> None:
        known = self._whisper.supported_languages
        if unknown := next((own for own in languages if own and own not in known), None):
            raise InputError(
                f"The model knows no language {unknown[:40]!r}.",
                f"Give a code such as en. {suggest(unknown[:40], known)}",
            )
        if listening.translates and not self.model.is_multilingual:
            raise InputError("The model knows only English.", "Use a multilingual one.")

    def _transcribe(
        self, clips: Sequence[_Clip], given: Sequence[str | None], listening: Listening
    ) -> list[Transcript]:
        encoded = self._whisper.encode(self._features(clips, _window_seconds(clips[0], listening)))
        languages = self._languages(encoded, given)
        task = "translate" if listening.translates else "transcribe"
        last = [] if listening.has_timestamps else [self._tokens.no_timestamps]
        prompts = [[*self._tokenizer_for(task, own).sot_sequence, *last] for own in languages]
        forced = listening.forced_tokens
        results = self.model.generate(
            encoded,
            prompts,
            beam_size=listening.num_beams,
            # The engine decodes at most half of this many tokens.
            max_length=2 * forced if forced else self._whisper.max_length,
            suppress_tokens=[*self._suppressed, *([self._tokens.eot] if forced else [])],
        )
        return [
            Transcript(language, self._finished(clip, result.sequences_ids[0], language, listening))
            for clip, result, language in zip(clips, results, languages, strict=True)
        ]

    def _features(self, clips: Sequence[_Clip], seconds: int) -> NDArray[np.float32]:
        padded = (np.pad(clip, (0, seconds * _RATE - len(clip))) for clip in clips)
        return np.stack([self._whisper.feature_extractor(own, padding=0) for own in padded])

    def _languages(self, encoded: Any, given: Sequence[str | None]) -> list[str]:
        if all(given) or not self.model.is_multilingual:
            return [own or "en" for own in given]
        # Each clip's languages come best first, as tokens such as <|en|>.
        detected = (own[0][0][2:-2] for own in self.model.detect_language(encoded))
        return [own or guess for own, guess in zip(given, detected, strict=True)]

    def _finished(
        self, clip: _Clip, tokens: list[int], language: str, listening: Listening
    ) -> list[Segment]:
        """Return a clip's segments, and run again whatever part of it needs that."""
        segments = self._segments(tokens, len(clip) / _RATE)
        if listening.forced_tokens:
            return segments
        text = "".join(own.text for own in segments).encode()
        is_stuck = len(text) > _MAX_COMPRESSION * len(zlib.compress(text))
        if listening.padding_seconds is not None and (is_stuck or not text):
            whole = replace(listening, padding_seconds=None)
            return self._transcribe([clip], [language], whole)[0].segments
        # With two timestamps at the end, Whisper says that it has left a sentence for later.
        is_unfinished = min(tokens[-2:], default=0) >= self._tokens.timestamp_begin
        if is_unfinished and segments and (done := segments[-1].end) > 0:
            (rest,) = self.transcribe([clip[round(done * _RATE) :]], [language], listening)
            segments += (own.later_by(done) for own in rest.segments)
        return segments

    def _segments(self, tokens: list[int], seconds: float) -> list[Segment]:
        first, start, segments = self._tokens.timestamp_begin, 0.0, list[Segment]()
        for is_time, group in groupby(tokens, lambda token: token >= first):
            run = list(group)
            if not is_time:
                segments.append(Segment(start, seconds, self._tokens.decode(run)))
                continue
            end, start = (min((run[at] - first) * _TIMESTAMP_SECONDS, seconds) for at in (0, -1))
            if segments:
                segments[-1] = replace(segments[-1], end=end)
        return [own for own in segments if own.text.strip()]


def _window_seconds(clip: _Clip, listening: Listening) -> int:
    padding = _WINDOW_SECONDS if listening.padding_seconds is None else listening.padding_seconds
    return min(2 * math.ceil((len(clip) / _RATE + padding) / 2), _WINDOW_SECONDS)


def _start_of_speech(clip: _Clip) -> int | None:
    """Return the index of a sample shortly before the first speech, or None if there is none."""
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    options = VadOptions(threshold=_SPEECH_PROBABILITY)
    for start in range(0, len(clip), _SEARCH_SAMPLES):
        part = clip[start : start + _SEARCH_SAMPLES]
        # Scaling lets it hear a very quiet recording, and it does not take loud noise for speech.
        if part.any() and (found := get_speech_timestamps(part / np.abs(part).max(), options)):
            return max(start + int(found[0]["start"]) - _LEAD_SAMPLES, 0)
    return None
