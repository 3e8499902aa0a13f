"""The peak memory of `toolkit run` on an hour of speech, against five minutes of it.

DATA holds librispeech/.
"""

import argparse
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
from common.processes import measure_command
from common.ratios import print_heading, verdict

import toolkit
from toolkit.data.audio.decoding import open_sound

RATE, AT_MOST = 16_000, 1.1


def peak_for(minutes: int, speech: np.ndarray, model: Path, folder: Path) -> int:
    with wave.open(str(recording := folder / "talk.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.resize(speech, 60 * RATE * minutes).tobytes())
    command = [sys.executable, "-m", "toolkit", "run", model, recording]
    usage = measure_command([*command, "--output", folder / f"{minutes}.srt"])
    print(
        f"  {minutes} minutes: {usage.seconds:.0f} s, {usage.peak_bytes / 1e6:,.0f} MB", flush=True
    )
    return usage.peak_bytes


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="whisper-base")
    parser.add_argument("--engine", default="openvino-genai")
    given = parser.parse_args()
    blocks = []
    for clip in sorted((given.data / "librispeech/test").glob("*.flac")):
        with open_sound(str(clip), RATE) as recording:
            blocks += recording.blocks
    speech = (np.concatenate(blocks) * 32767).astype("<i2")
    model = toolkit.get(given.model, variant="int8", format=given.engine).bundle.path
    print_heading(f"{given.model} in int8 on {given.engine}")
    with tempfile.TemporaryDirectory() as folder:
        short, long = (peak_for(minutes, speech, model, Path(folder)) for minutes in (5, 60))
    print(
        f"  the ratio is {long / short:.2f}, at most {AT_MOST}: {verdict(long <= AT_MOST * short)}"
    )
    return long <= AT_MOST * short


if __name__ == "__main__":
    sys.exit(not main())
