"""Whisper on CTranslate2, with faster-whisper's spectrogram, tokens and detector of speech."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
from faster_whisper import WhisperModel
from faster_whisper.tokenizer import Tokenizer
from faster_whisper.transcribe import get_suppressed_tokens
from faster_whisper.vad import get_vad_model
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.engines.interface import Listening, Segment
from toolkit.backends.engines.whisper import RATE, Clip, Heard, Whisper, window_seconds

_TIMESTAMP_SECONDS = 0.02


class WhisperSession(Whisper):
    def __init__(self, folder: Path, settings: Settings, workers: int = 1) -> None:
        self._folder, self.parallel_calls = folder, settings.cores
        self._whisper = WhisperModel(
            str(folder), "cpu", cpu_threads=settings.threads, num_workers=workers
        )
        self.model, self.languages = self._whisper.model, self._whisper.supported_languages
        vocabulary = self._whisper.hf_tokenizer
        self._tokenizer_for = partial(Tokenizer, vocabulary, self.model.is_multilingual)
        self._tokens = self._tokenizer_for("transcribe", "en")
        self._suppressed = list(get_suppressed_tokens(self._tokens, [-1]))

    @cached_property
    def _on_each_core(self) -> Self:
        return type(self)(self._folder, Settings(1), self.parallel_calls)

    def side_by_side(self) -> Self:
        return self._on_each_core

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return {"last_hidden_state": np.array(self._whisper.encode(inputs["input_features"]))}

    def speech_probabilities(self, samples: Clip) -> NDArray[np.float32]:
        return np.ravel(get_vad_model()(samples))

    def hear(
        self, clips: Sequence[Clip], languages: Sequence[str | None], listening: Listening
    ) -> list[Heard]:
        encoded = self._whisper.encode(self._features(clips, window_seconds(clips[0], listening)))
        spoken = self._languages(encoded, languages)
        task = "translate" if listening.translates else "transcribe"
        last = [] if listening.has_timestamps else [self._tokens.no_timestamps]
        prompts = [[*self._tokenizer_for(task, own).sot_sequence, *last] for own in spoken]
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
            self._heard(language, result.sequences_ids[0], len(clip) / RATE)
            for clip, result, language in zip(clips, results, spoken, strict=True)
        ]

    def _features(self, clips: Sequence[Clip], seconds: int) -> NDArray[np.float32]:
        padded = (np.pad(clip, (0, seconds * RATE - len(clip))) for clip in clips)
        return np.stack([self._whisper.feature_extractor(own, padding=0) for own in padded])

    def _languages(self, encoded: Any, given: Sequence[str | None]) -> list[str]:
        if all(given) or not self.model.is_multilingual:
            return [own or "en" for own in given]
        # Each clip's languages come best first, as tokens such as <|en|>.
        detected = (own[0][0][2:-2] for own in self.model.detect_language(encoded))
        return [own or guess for own, guess in zip(given, detected, strict=True)]

    def _heard(self, language: str, tokens: list[int], seconds: float) -> Heard:
        first, start, segments = self._tokens.timestamp_begin, 0.0, list[Segment]()
        for is_time, group in groupby(tokens, lambda token: token >= first):
            run = list(group)
            if not is_time:
                segments.append(Segment(start, seconds, self._tokens.decode(run)))
                continue
            end, start = (min((run[at] - first) * _TIMESTAMP_SECONDS, seconds) for at in (0, -1))
            if segments:
                segments[-1] = replace(segments[-1], end=end)
        # With two timestamps at the end, Whisper says that it has left a sentence for later.
        return Heard(language, segments, min(tokens[-2:], default=0) >= first)
