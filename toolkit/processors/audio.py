"""The processor for sound."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends import Tensors
from toolkit.bundle import TensorSpec, write_labels
from toolkit.bundle.generation import AudioSettings
from toolkit.data import Columns, Examples, Feed
from toolkit.data.audio.decoding import Samples, Sound, Waveform, name_of, open_sound
from toolkit.data.audio.listing import read_recordings
from toolkit.data.bad_rows import Faults
from toolkit.data.examples import concatenate
from toolkit.data.tables import Fault, in_chunks
from toolkit.errors import InputError
from toolkit.files import file_digest
from toolkit.processors.base import FIRST_CHUNK, IN_MEMORY, Processor

# A longer recording is cut into clips, each at the quietest moment of its last seconds.
CLIP_SECONDS, _SEARCHED_SECONDS, _PAUSE_SECONDS = 30, 10, 0.3
# The convolutions at the start of a CTC model need some samples to give even one frame.
_MIN_SECONDS = 0.1
_RATES = range(1000, 400_001)


@dataclass(frozen=True, eq=False)
class Clip:
    """Up to 30 seconds of one of the examples."""

    index: int
    start: float
    samples: Samples
    # Its share of its recording, for the progress.
    share: float


class AudioProcessor(Processor):
    calibration_hint = "a folder of some dozens of typical recordings"
    max_calibration_samples = 64
    batch_sizes = (1,)
    runs_batches_in_parallel = takes_sequences = False
    defines_inputs = takes_files = True

    @property
    def settings(self) -> AudioSettings:
        if self.info.audio is None:
            raise InputError(
                f"It is not known how to prepare sound for {self.info.name}.",
                "Give the Hugging Face model that it was exported from.",
            )
        return self.info.audio

    def check(self) -> None:
        _ = self.settings

    @property
    def can_batch(self) -> bool:
        return False

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return _opened_once(read_recordings(path, columns), columns)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        return Feed.of(concatenate(cls.read(Path(own), columns) for own in arguments))

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        chunks = in_chunks(map(_as_sound, source), FIRST_CHUNK)
        count = len(source) if isinstance(source, Sequence) else None
        return Feed((Examples(IN_MEMORY, tuple(chunk)) for chunk in chunks), count)

    @classmethod
    def is_one_input(cls, given: Any) -> bool:
        return isinstance(given, np.ndarray | Mapping) or super().is_one_input(given)

    def faults(self, examples: Examples) -> Faults:
        found = {}
        for index in range(len(examples)):
            try:
                for _ in self.clips(examples.take([index])):
                    pass
            except InputError as error:
                found[index] = Fault(name_of(examples.inputs[index]), error.message)
        return found

    def digests(self, examples: Examples) -> list[str]:
        return [file_digest(Path(own)) for own in examples.inputs]

    def with_paths(self, examples: Examples, convert: Callable[[Path], Path]) -> Examples:
        return replace(examples, inputs=tuple(str(convert(Path(own))) for own in examples.inputs))

    def clips(self, examples: Examples) -> Iterator[Clip]:
        """Decode the recordings in turn, holding little more than one clip of them at a time."""
        rate = self.settings.sample_rate
        for index, sound in enumerate(examples.inputs):
            with open_sound(sound, rate) as recording:
                start, left = 0.0, 1.0
                for samples in _cut_at_pauses(recording.blocks, rate):
                    if not np.isfinite(samples).all():
                        raise InputError(f"{name_of(sound)} has NaN samples.", "Save it again.")
                    share = min(len(samples) / rate / (recording.seconds or 1), left)
                    yield Clip(index, start, samples, share)
                    start, left = start + len(samples) / rate, left - share

    def tensors(self, samples: Samples) -> Tensors:
        """Return a CTC model's input for one clip."""
        if self.settings.normalize:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        missing = max(int(_MIN_SECONDS * self.settings.sample_rate) - len(samples), 0)
        return {self.info.main_input.name: np.pad(samples, (0, missing)).astype(np.float32)[None]}

    def batch(self, examples: Examples) -> Tensors:
        """Return the start of each recording, cut to one length, as padding has no mask."""
        firsts = (next(self.clips(examples.take([at])), None) for at in range(len(examples)))
        rows = [self.tensors(own.samples if own else np.zeros(1, np.float32)) for own in firsts]
        name = self.info.main_input.name
        length = min(row[name].shape[1] for row in rows)
        return {name: np.concatenate([row[name][:, :length] for row in rows])}

    def reference_inputs(self) -> list[Tensors]:
        name, rate = self.info.main_input.name, self.settings.sample_rate
        one, two = (self.tensors(made_up_sound(own, rate))[name] for own in (2.0, 0.7))
        return [{name: one}, {name: np.concatenate([two, two[:, ::-1], -two])}]

    @classmethod
    def from_checkpoint(cls, checkpoint: Path, folder: Path, model: Any) -> dict[str, Any]:
        from transformers import AutoFeatureExtractor, AutoTokenizer

        local = {"local_files_only": True, "trust_remote_code": False}
        extractor = AutoFeatureExtractor.from_pretrained(checkpoint, **local)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, **local)
        if model.main_input_name != "input_values":
            raise ValueError("it takes spectrograms, and only CTC models of raw sound are read.")
        letters = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
        is_lower = getattr(tokenizer, "do_lower_case", False)
        write_labels(folder, tuple(own.lower() if is_lower else own for own in letters))
        delimiter = getattr(tokenizer, "word_delimiter_token", None) or "|"
        settings = AudioSettings(
            sample_rate=extractor.sampling_rate,
            normalize=extractor.do_normalize,
            blank=tokenizer.pad_token_id,
            word_delimiter=delimiter,
            unwritten=tuple(
                own for own in tokenizer.all_special_ids if letters[own:][:1] != [delimiter]
            ),
        )
        samples = TensorSpec(name="input_values", dtype="float32", shape=("batch", "samples"))
        return {"audio": settings, "inputs": (samples,)}


def made_up_sound(seconds: float, rate: int) -> Samples:
    """Return a tone that rises and falls, with its overtones."""
    times = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (140 * times + 4 * np.sin(5 * times))
    tone = sum(np.sin(number * phase) / number for number in range(1, 12))
    return np.asarray(0.1 * tone * np.sin(7 * times) ** 2, np.float32)


def _opened_once(examples: Examples, columns: Columns) -> Examples:
    """Open each file, so that one which holds no sound is reported before a model is loaded."""
    for sound in () if columns.skip_bad_rows else examples.inputs:
        with open_sound(sound, AudioSettings().sample_rate):
            pass
    return examples


def _cut_at_pauses(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    limit, searched, pause = (
        CLIP_SECONDS * rate,
        _SEARCHED_SECONDS * rate,
        int(_PAUSE_SECONDS * rate),
    )
    held: list[Samples] = []
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count > limit:
            samples = np.concatenate(held)
            energy = np.cumsum(np.square(samples[limit - searched : limit], dtype=np.float64))
            cut = limit - searched + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
            yield samples[:cut]
            held, count = [samples[cut:]], count - cut
    if count:
        yield np.concatenate(held)


def _as_sound(given: Any) -> Sound:
    """Take the forms that transformers' pipeline does. A bare array is taken to be at 16 kHz."""
    if isinstance(given, str | os.PathLike):
        return str(Path(given).absolute())
    if isinstance(given, bytes):
        return given
    record = given if isinstance(given, Mapping) else {"raw": given, "sampling_rate": 16_000}
    samples, rate = np.asarray(record.get("raw", record.get("array"))), record.get("sampling_rate")
    if samples.dtype.kind not in "fi" or samples.ndim not in (1, 2) or rate not in _RATES:
        raise InputError(
            "The input is not sound.",
            'Give a path, bytes, an array of samples, or {"raw": array, "sampling_rate": N}.',
        )
    if samples.dtype.kind == "i":
        samples = samples / (np.iinfo(samples.dtype).max + 1.0)
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return Waveform(samples.astype(np.float32, copy=False), int(rate or 0))
