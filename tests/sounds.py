"""Writing sound files for the tests."""

import av
import numpy as np


def tone(seconds, rate=16_000, pitch=440):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype("f4")


def write_sound(path, samples, rate=16_000, codec=None, with_video=False):
    """`samples` has a row for each channel, or is one channel."""
    samples = np.atleast_2d(samples)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(str(path), "w") as container:
        video = _add_video(container) if with_video else None
        stream = container.add_stream(codec or container.default_audio_codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
        if video:
            _write_picture(container, video)
    return path


def write_silent_film(path):
    with av.open(str(path), "w") as container:
        _write_picture(container, _add_video(container))
    return path


def _add_video(container):
    return container.add_stream("mpeg4", 1, width=32, height=32)


def _write_picture(container, stream):
    picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")
    container.mux([*stream.encode(picture), *stream.encode(None)])
