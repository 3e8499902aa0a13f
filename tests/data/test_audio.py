"""Decoding sound files, and listing recordings with their transcripts."""

import wave

import numpy as np
import pytest

from tests.sounds import tone, write_silent_film, write_sound
from toolkit import progress
from toolkit.data import Columns
from toolkit.data.audio.decoding import Waveform, open_sound
from toolkit.data.audio.listing import read_recordings
from toolkit.errors import InputError


def decoded(sound):
    with open_sound(sound if isinstance(sound, bytes | Waveform) else str(sound), 16_000) as own:
        return np.concatenate([np.zeros(0, "f4"), *own.blocks])


def assert_is_the_tone(samples, seconds, loudness=0.3):
    assert len(samples) / 16_000 == pytest.approx(seconds, abs=0.1)
    middle = samples[4000:20_000]
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() * np.sqrt(2) == pytest.approx(loudness, rel=0.1)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels"),
    [
        ("a.wav", "pcm_s16le", 8000, 1),
        ("a.wav", "pcm_s24le", 96_000, 6),
        ("a.wav", "pcm_u8", 22_050, 2),
        ("a.flac", "flac", 44_100, 2),
        ("a.mp3", "mp3", 44_100, 2),
        ("a.m4a", "aac", 48_000, 1),
        ("a.ogg", "libopus", 48_000, 2),
        ("a.mp4", "aac", 44_100, 2),
    ],
)
def test_every_format_gives_the_same_sound(tmp_path, name, codec, rate, channels):
    samples = np.tile(tone(2, rate), (channels, 1))
    path = write_sound(tmp_path / name, samples, rate, codec, with_video=name.endswith("mp4"))
    assert_is_the_tone(decoded(path), 2)
    assert np.array_equal(decoded(path.read_bytes()), decoded(path))


def test_samples_are_exact_and_channels_are_averaged(tmp_path):
    left = (tone(2) * 32768).astype("<i2")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.column_stack([left, 0 * left]).tobytes())
    assert np.array_equal(decoded(tmp_path / "a.wav"), left / 65536)


def test_an_array_is_resampled():
    assert_is_the_tone(decoded(Waveform(tone(3, 44_100), 44_100)), 3)


@pytest.mark.parametrize("name", ["a.flac", "a.m4a", "a.mp3", "a.wav"])
def test_a_cut_off_file_is_never_taken_for_a_whole_one(tmp_path, name):
    noise = np.random.default_rng(0).normal(0, 0.1, 160_000).astype("f4")
    content = write_sound(tmp_path / name, noise).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with progress.reporting_to(keeper := progress.WarningKeeper()):
        try:
            decoded(tmp_path / name)
        except InputError as error:
            keeper.kept.append(error.message)
    (message,) = keeper.kept
    assert name in message and "cut off" in message


def test_a_file_with_no_sound_is_named(tmp_path):
    with pytest.raises(InputError, match=r"film\.mp4 has no sound track"):
        decoded(write_silent_film(tmp_path / "film.mp4"))
    for content in (b"", b"not a sound"):
        (tmp_path / "a.wav").write_bytes(content)
        with pytest.raises(InputError, match=r"a\.wav cannot be read as sound"):
            decoded(tmp_path / "a.wav")


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    write_sound(tmp_path / "private.wav", tone(1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="cannot be read as sound"):
        decoded(b"ffconcat version 1.0\nfile private.wav\n")


def test_a_folder_has_its_transcripts_in_a_table(tmp_path):
    for name in ("b.wav", "a.wav", "._a.wav"):
        (tmp_path / name).touch()
    found = read_recordings(tmp_path, Columns())
    assert (found.inputs, found.labels) == ((f"{tmp_path}/a.wav", f"{tmp_path}/b.wav"), None)
    (tmp_path / "metadata.csv").write_text('file_name,transcription\nb.wav,"yes, no"\na.wav,\n')
    found = read_recordings(tmp_path, Columns())
    assert found.inputs == (f"{tmp_path}/b.wav", f"{tmp_path}/a.wav")
    assert found.labels == ("yes, no", "")


def test_a_missing_recording_is_named_or_skipped(tmp_path):
    (tmp_path / "a.wav").touch()
    rows = '{"audio_filepath": "a.wav", "text": "one"}\n{"audio_filepath": "b.wav", "text": "two"}'
    (table := tmp_path / "manifest.jsonl").write_text(rows)
    with pytest.raises(InputError, match=r"2, names a recording that does not exist: .*b\.wav"):
        read_recordings(table, Columns())
    assert read_recordings(table, Columns(skip_bad_rows=True)).labels == ("one",)
