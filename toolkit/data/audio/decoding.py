"""Decoding sound with PyAV, a block at a time, as one channel at a given sample rate."""

import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.data.text_files import open_binary
from toolkit.errors import InputError, Unsupported

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".wma"),
    *(".amr", ".caf", ".au", ".mp4", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".ts", ".flv"),
)
# FFmpeg's other formats include playlists, which would make it open further files and addresses.
_FORMATS = "wav,w64,flac,mp3,mov,aac,ogg,aiff,asf,amr,caf,au,matroska,avi,mpeg,mpegts,flv"
# The length that these state is exact. That of an MP3 file, say, may be a guess from its size.
_EXACT_FORMATS = ("flac", "mov")
_ARRAY_BLOCK = 1 << 16

Samples = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Waveform:
    """Sound in memory, as one channel."""

    samples: Samples
    sample_rate: int


# A file's path, its content, or its samples.
Sound = str | bytes | Waveform


@dataclass(frozen=True)
class Recording:
    blocks: Iterator[Samples]
    # The length that the file states, if it does.
    seconds: float | None


def name_of(sound: Sound) -> str:
    return sound if isinstance(sound, str) else "The audio"


@contextmanager
def open_sound(sound: Sound, sample_rate: int) -> Iterator[Recording]:
    try:
        import av
    except ModuleNotFoundError:
        raise Unsupported("This build cannot decode sound.", "Use another --backend.") from None
    if isinstance(sound, Waveform):
        frames = _frames_of(av, sound)
        yield Recording(_resampled(av, frames, sample_rate), len(sound.samples) / sound.sample_rate)
        return
    with ExitStack() as stack:
        file = io.BytesIO(sound) if isinstance(sound, bytes) else open_binary(Path(sound))
        stack.enter_context(file)
        try:
            container = av.open(
                file, "r", options={"format_whitelist": _FORMATS}, metadata_errors="replace"
            )
        except (av.FFmpegError, OSError):
            raise InputError(
                f"{name_of(sound)} cannot be read as sound. It may be cut off, or of another kind.",
                "Give a whole WAV, FLAC, MP3, M4A or Ogg file, or a video.",
            ) from None
        stack.enter_context(container)
        if not container.streams.audio:
            raise InputError(f"{name_of(sound)} has no sound track.", "Give a file that has one.")
        stream = container.streams.audio[0]
        seconds = float(stream.duration * (stream.time_base or 0)) if stream.duration else None
        frames = _decoded(av, container, name_of(sound), seconds)
        yield Recording(_resampled(av, frames, sample_rate), seconds)


def _frames_of(av: Any, sound: Waveform) -> Iterator[Any]:
    for start in range(0, len(sound.samples), _ARRAY_BLOCK):
        block = np.ascontiguousarray(sound.samples[None, start : start + _ARRAY_BLOCK])
        frame = av.AudioFrame.from_ndarray(block, "fltp", "mono")
        frame.sample_rate = sound.sample_rate
        yield frame


def _decoded(av: Any, container: Any, name: str, stated: float | None) -> Iterator[Any]:
    heard, is_damaged = 0.0, False
    try:
        for packet in container.demux(audio=0):
            is_damaged |= packet.is_corrupt
            for frame in packet.decode():
                heard += frame.samples / frame.sample_rate
                yield frame
    except av.FFmpegError:
        is_broken = True
    else:
        is_broken = False
    # An MP3 file's tags at its end can fail to decode, with nothing lost.
    is_short = stated is not None and heard < 0.98 * stated - 0.2
    is_exact = container.format.name.partition(",")[0] in _EXACT_FORMATS
    if (is_short and (is_exact or is_broken)) or (is_broken and stated is None):
        raise InputError(
            f"{name} is cut off or damaged after {heard:.1f} s.", "Copy or record it again."
        )
    if is_short or is_damaged:
        progress.warn(f"{name} may be cut off or damaged. Its {heard:.1f} s of sound are used.")


def _resampled(av: Any, frames: Iterable[Any], sample_rate: int) -> Iterator[Samples]:
    """Average the channels. A stream may change its rate or its channels on the way."""
    resampler, form = None, None
    for frame in chain(frames, [None]):
        own = frame and (frame.format.name, frame.layout.name, frame.sample_rate)
        if own != form:
            yield from map(_mono, resampler.resample(None) if resampler else ())
            resampler, form = av.AudioResampler("flt", rate=sample_rate), own
        if resampler and frame:
            frame.pts = None
            yield from map(_mono, resampler.resample(frame))


def _mono(frame: Any) -> Samples:
    channels: Samples = frame.to_ndarray().reshape(frame.samples, -1)
    return channels[:, 0] if channels.shape[1] == 1 else channels.mean(axis=1)
