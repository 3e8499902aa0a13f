"""Speech recognition, with Whisper on an engine or a CTC model such as wav2vec2 in ONNX."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict

import numpy as np
from pydantic import Field

from toolkit.backends.engines.interface import Listening, Segment, SpeechEngine, Transcript
from toolkit.bundle.generation import ModelKind
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Examples
from toolkit.data.audio.decoding import Waveform
from toolkit.data.labels import given_labels
from toolkit.data.tables import in_chunks
from toolkit.errors import InputError
from toolkit.processors.audio import CLIP_SECONDS, AudioProcessor, Clip, made_up_sound
from toolkit.processors.base import IN_MEMORY
from toolkit.processors.runner import BatchRunner
from toolkit.tasks.common.call_forms import CallForms, Keywords
from toolkit.tasks.common.heads import Head, float_outputs
from toolkit.tasks.common.task import Answer, LabelMap, Options, Prediction, SampleScores, Task
from toolkit.tasks.generation import text_metrics
from toolkit.tasks.generation.ctc import ctc_segments
from toolkit.tasks.generation.side_by_side import run_batches

# About what is said in 30 seconds.
_TIMED_TOKENS = 96
_TIMED_CTC_SECONDS = 10

# Some clips, and the language of each if it is known.
_Batch = tuple[list[Clip], list[str | None]]


class SpeechOptions(Options):
    # A code such as "en". By default Whisper detects it.
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    return_timestamps: bool = False
    num_beams: int = Field(1, ge=1, le=32)
    # For timing Whisper on made-up sound: it decodes just this many tokens for each clip.
    forced_tokens: int | None = Field(None, ge=1, le=224)


class TimedText(TypedDict):
    start: float
    end: float
    text: str


class Transcribed(TypedDict, total=False):
    text: str
    language: str
    # The recording's length in seconds.
    duration: float
    segments: list[TimedText]


class _Head(Head):
    loader = "AutoModelForCTC"
    architectures = ("ForCTC", "WhisperForConditionalGeneration")
    # It is used only in training.
    optional_weights = ("masked_spec_embed",)

    def engine_kind(self, config: Mapping[str, Any]) -> ModelKind | None:
        return "whisper" if config.get("model_type") == "whisper" else None

    def describe(self, checkpoint: Path, folder: Path, config: Any) -> dict[str, Any]:
        return {"outputs": float_outputs(logits=("batch", "frames", config.vocab_size))}


class _CallForms(CallForms):
    default_model = "whisper-base"
    # Any recording is cut at its pauses, so these change nothing.
    own_options = ("chunk_length_s", "stride_length_s")

    def task_options(self, options: Keywords) -> Keywords:
        asked = super().task_options(options)
        return {**(asked.pop("generate_kwargs", None) or {}), **asked}

    def result(self, given: Any, prediction: dict[str, Any], options: Keywords) -> Any:
        if "segments" not in prediction:
            return {"text": prediction["text"]}
        timed = prediction["segments"]
        chunks = [{"timestamp": (own["start"], own["end"]), "text": own["text"]} for own in timed]
        return {"text": prediction["text"], "chunks": chunks}


class SpeechRecognition(Task):
    name = "automatic-speech-recognition"
    processor_type = AudioProcessor
    processor: AudioProcessor
    options = SpeechOptions
    output = Transcribed
    metrics = ("wer", "cer")
    head, call_forms = _Head(), _CallForms()
    text_key, text_suffixes = "text", (".txt", ".srt", ".vtt")
    batch_size = 4
    packages: ClassVar = ("av>=14", *text_metrics.ERROR_RATE_PACKAGES)

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        asked, rate = SpeechOptions.of(examples.options), self.processor.settings.sample_rate
        languages = [asked.language] * len(examples)
        segments: list[list[Segment]] = [[] for _ in examples.inputs]
        seconds, stopped = [0.0] * len(examples), set[int]()
        clips = (own for own in self.processor.clips(examples) if own.index not in stopped)
        for clip, transcript in self._transcripts(runner, clips, languages, asked):
            at = clip.index
            languages[at] = languages[at] or transcript.language
            segments[at] += (own.later_by(clip.start) for own in transcript.segments)
            seconds[at] += len(clip.samples) / rate
            runner.advance(clip.share)
            text = "".join(own.text for own in transcript.segments)
            if runner.on_text and runner.on_text(at, text):
                stopped.add(at)
        parts = zip(segments, languages, seconds, strict=True)
        return [_prediction(*own, asked.return_timestamps) for own in parts]

    def _transcripts(
        self,
        runner: BatchRunner,
        clips: Iterable[Clip],
        languages: list[str | None],
        asked: SpeechOptions,
    ) -> Iterator[tuple[Clip, Transcript]]:
        """Transcribe clips in order. `languages` has each recording's, as far as that is known."""
        if not self.info.generation:
            yield from ((own, Transcript(None, self._spelled(runner, own, asked))) for own in clips)
            return
        engine: SpeechEngine = runner.engine
        listening = Listening(
            translates=asked.task == "translate",
            has_timestamps=asked.return_timestamps,
            num_beams=asked.num_beams,
            padding_seconds=self.info.generation.padding_seconds,
            forced_tokens=asked.forced_tokens,
        )

        def transcribe(session: SpeechEngine, batch: _Batch) -> list[Transcript]:
            return session.transcribe([own.samples for own in batch[0]], batch[1], listening)

        size = runner.max_rows or runner.tuned_batch or self.batch_size
        chunks = in_chunks(clips, size if engine.has_batches else 1)
        batches = ((own, [languages[clip.index] for clip in own]) for own in chunks)
        with runner.stage("inference"):
            for (batch, _), found in run_batches(engine, transcribe, batches):
                yield from zip(batch, found, strict=True)

    def _spelled(self, runner: BatchRunner, clip: Clip, asked: SpeechOptions) -> list[Segment]:
        if asked.task == "translate" or asked.num_beams > 1:
            raise InputError(
                f"{self.info.name} neither translates nor searches with beams.", "Use Whisper."
            )
        settings, batch = self.processor.settings, ([0], self.processor.tensors(clip.samples))
        ((_, outputs),) = runner.run([batch], 1, 0)
        if np.isnan(logits := outputs[self.info.main_output.name][0]).any():
            raise self.processor.nan_error(f"second {clip.start:.0f}")
        if not np.ptp(clip.samples):
            return []
        return ctc_segments(
            logits, self._letters, settings, len(clip.samples) / settings.sample_rate
        )

    @cached_property
    def _letters(self) -> tuple[str, ...]:
        return self.bundle.labels() or ()

    @classmethod
    def describe(cls, prediction: Prediction) -> Iterator[str]:
        for own in prediction.get("segments", ()):
            yield f"{own['start']:7.2f} to {own['end']:7.2f}  {own['text'].strip()}"
        if not prediction.get("segments"):
            yield prediction["text"] or "(no speech)"

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return list(examples.labels or given_labels(examples))

    def answers(self, runner: BatchRunner, examples: Examples) -> list[Answer]:
        return [own["text"] for own in self.predict(runner, examples)]

    @classmethod
    def score(
        cls, answers: Sequence[Answer], expected: Sequence[Answer]
    ) -> dict[str, SampleScores]:
        return text_metrics.error_rates(zip(answers, expected, strict=True))

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> SampleScores:
        return text_metrics.word_agreement(zip(answers, others, strict=True))

    def check_baseline(self, answers: Sequence[Answer]) -> None:
        if not any(answers):
            raise InputError(
                "The baseline hears no speech in this data, so there is nothing to compare.",
                "Give recordings of speech.",
            )

    def decoded_outputs(self) -> dict[str, Kind]:
        return {self.info.main_output.name: "values" if self.info.generation else "classes"}

    def made_up_call(self, batch: int, length: int | None, new_tokens: int | None) -> Examples:
        rate, is_whisper = self.processor.settings.sample_rate, self.info.generation is not None
        seconds = CLIP_SECONDS if is_whisper else _TIMED_CTC_SECONDS
        forced = {"language": "en", "forced_tokens": new_tokens or _TIMED_TOKENS}
        sounds = (Waveform(made_up_sound(seconds, rate), rate),) * batch
        return Examples(IN_MEMORY, sounds, options=forced if is_whisper else {})


def _prediction(
    segments: list[Segment], language: str | None, seconds: float, has_timestamps: bool
) -> Prediction:
    text = "".join(own.text for own in segments).strip()
    found: Prediction = {"text": text, "language": language, "duration": round(seconds, 3)}
    timed = [{"start": round(s.start, 2), "end": round(s.end, 2), "text": s.text} for s in segments]
    return found | {"segments": timed} if has_timestamps else found
