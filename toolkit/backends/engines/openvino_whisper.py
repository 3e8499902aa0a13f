"""Whisper on OpenVINO GenAI."""

import json
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.engines.interface import Listening, Segment
from toolkit.backends.engines.openvino_genai import ENCODER_FILE, import_genai, properties_for
from toolkit.backends.engines.whisper import (
    DETECTOR_SAMPLES,
    RATE,
    WINDOW_SECONDS,
    Clip,
    Heard,
    Whisper,
)
from toolkit.backends.openvino import import_openvino

DETECTOR_FILE = "silero_vad.onnx"

# The detector reads each run of samples after this many of the run before, and has such a state.
_DETECTOR_CONTEXT, _DETECTOR_STATE = 64, (1, 1, 128)
_FRAMES_PER_SECOND = 100
# Whisper's own limit on the tokens for one clip.
_MAX_TOKENS = 224
# If this much sound follows the last timestamp, it is searched for speech.
_UNFINISHED_SECONDS = 1.0


class WhisperSession(Whisper):
    has_batches = False

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._genai, self._core = import_genai(), import_openvino().Core()
        self._folder, self._properties = folder, properties_for(folder, settings.threads)
        self.parallel_calls = settings.cores
        codes = json.loads((folder / "generation_config.json").read_bytes()).get("lang_to_id")
        self.languages = [own[2:-2] for own in codes or ["<|en|>"]]
        exact = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        self._detector = self._core.compile_model(
            folder / DETECTOR_FILE, "CPU", exact | {"ENABLE_CPU_PINNING": False}
        )
        # The pipelines that no thread is using, by the padding of their encoders' windows.
        self._idle: dict[float | None, list[Any]] = defaultdict(list)
        self._lock = threading.Lock()

    @cached_property
    def _on_each_core(self) -> Self:
        return type(self)(self._folder, Settings(1))

    def side_by_side(self) -> Self:
        return self._on_each_core

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        encoder = self._core.compile_model(self._folder / ENCODER_FILE, "CPU", self._properties)
        return {"last_hidden_state": encoder(inputs["input_features"])[0]}

    def speech_probabilities(self, samples: Clip) -> NDArray[np.float32]:
        padded = np.pad(samples, (_DETECTOR_CONTEXT, 0))
        runs = np.lib.stride_tricks.sliding_window_view(
            padded, _DETECTOR_CONTEXT + DETECTOR_SAMPLES
        )[::DETECTOR_SAMPLES]
        state = np.zeros(_DETECTOR_STATE, np.float32)
        with self._lock:
            return np.ravel(self._detector({"input": runs.copy(), "h": state, "c": state})[0])

    def hear(
        self, clips: Sequence[Clip], languages: Sequence[str | None], listening: Listening
    ) -> list[Heard]:
        with self._pipeline(listening.padding_seconds) as pipeline:
            pairs = zip(clips, languages, strict=True)
            return [self._heard(pipeline, clip, language, listening) for clip, language in pairs]

    def _heard(self, pipeline: Any, clip: Clip, language: str | None, asked: Listening) -> Heard:
        config, seconds = pipeline.get_generation_config(), len(clip) / RATE
        config.return_timestamps, config.num_beams = asked.has_timestamps, asked.num_beams
        config.max_new_tokens = asked.forced_tokens or _MAX_TOKENS
        if asked.forced_tokens:
            config.suppress_tokens = [*config.suppress_tokens, config.eos_token_id]
        if len(self.languages) > 1:
            config.language = language and f"<|{language}|>"
            config.task = "translate" if asked.translates else "transcribe"
        result = pipeline.generate(clip.tolist(), config)
        spoken = language or result.language.strip("<|>") or "en"
        if not asked.has_timestamps:
            return Heard(spoken, [Segment(0.0, seconds, result.texts[0])], False)
        segments = [
            # A segment that was cut off has a negative end.
            Segment(
                min(own.start_ts, seconds),
                own.end_ts if 0 <= own.end_ts < seconds else seconds,
                own.text,
            )
            for own in result.chunks or ()
        ]
        left = seconds - segments[-1].end if segments else 0
        return Heard(spoken, segments, left > _UNFINISHED_SECONDS)

    @contextmanager
    def _pipeline(self, padding: float | None) -> Iterator[Any]:
        """Lend a pipeline to this thread, and load another if all are in use."""
        with self._lock:
            pipeline = self._idle[padding].pop() if self._idle[padding] else self._load(padding)
        try:
            yield pipeline
        finally:
            self._idle[padding].append(pipeline)

    def _load(self, padding: float | None) -> Any:
        if padding is None:
            return self._genai.WhisperPipeline(self._folder, "CPU", **self._properties)
        # A pipeline takes its graphs only from a folder.
        with tempfile.TemporaryDirectory() as name:
            for file in self._folder.absolute().iterdir():
                if file.stem != Path(ENCODER_FILE).stem:
                    Path(name, file.name).symlink_to(file)
            encoder = _with_shorter_window(
                self._core.read_model(self._folder / ENCODER_FILE), padding
            )
            import_openvino().save_model(encoder, Path(name, ENCODER_FILE), compress_to_fp16=False)
            return self._genai.WhisperPipeline(name, "CPU", **self._properties)


def _with_shorter_window(encoder: Any, padding: float) -> Any:
    """Make an encoder cut its input as `window_seconds` does.

    The pipeline always fills 30 seconds, with frames that are all equal to the last one.
    """
    ops, (features,) = import_module("openvino.opset13"), encoder.get_parameters()
    readers, most = features.output(0).get_target_inputs(), WINDOW_SECONDS * _FRAMES_PER_SECOND

    def whole(*values: Any) -> NDArray[np.int64]:
        return np.array(values, np.int64)

    def first(node: Any, length: Any, axis: int) -> Any:
        return ops.slice(node, whole(0), length, whole(1), whole(axis))

    differs = ops.not_equal(
        features, ops.slice(features, whole(-1), whole(most), whole(1), whole(2))
    )
    numbers = ops.select(ops.reduce_logical_or(differs, whole(0, 1)), whole(*range(most)), whole(0))
    step = 2 * _FRAMES_PER_SECOND
    wanted = ops.add(
        ops.reduce_max(numbers, whole(0), keep_dims=True),
        whole(round(padding * _FRAMES_PER_SECOND) + step - 1),
    )
    frames = ops.minimum(ops.subtract(wanted, ops.mod(wanted, whole(step))), whole(most))
    cut = first(features, frames, 2)
    for reader in readers:
        reader.replace_source_output(cut.output(0))
    # The convolutions halve the frames, and the first sum of that length adds the positions.
    positions = next(
        node.input(1)
        for node in encoder.get_ordered_ops()
        if node.get_type_name() == "Add"
        and node.get_input_partial_shape(1).is_static
        and list(node.get_input_shape(1))[-2:-1] == [most // 2]
    )
    kept = first(positions.get_source_output(), ops.divide(frames, whole(2)), -2)
    positions.replace_source_output(kept.output(0))
    # The export wrote the length into each new shape, where 0 stands for the length that comes.
    for node in encoder.get_ordered_ops():
        if node.get_type_name() == "Reshape":
            batch, _, *widths = node.input_value(1).get_node().get_data()
            node.input(1).replace_source_output(ops.constant(whole(batch, 0, *widths)).output(0))
    encoder.validate_nodes_and_infer_types()
    return encoder
