"""The cases of `generation.py`: what is tuned, on which data, and against which peers."""

import json
import subprocess
import sys
import wave
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from common.generation_sides import GenerationSide, ntrex_rows, wikitext_prompts
from common.processes import measure_command
from common.ratios import PROGRAMS
from common.sides import THREADS, checkpoint_of, python_in_build

import toolkit
from toolkit.bundle import Bundle, open_bundle
from toolkit.data import Columns
from toolkit.data.audio.decoding import open_sound
from toolkit.data.audio.listing import read_recordings

_TUNING_ROWS, _RATE = 997, 16_000
_QUANTIZATIONS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_NL", "Q4_0")
_LAYOUTS = ((1, THREADS), (THREADS, 1))


@dataclass(frozen=True)
class GenerationCase:
    tuned: Bundle
    # The inputs of each round, and how often all the rounds are run.
    rounds: Sequence[list[str]]
    passes: int
    # The right answers to all the rounds' inputs. A language model is scored on `text` instead.
    expected: Sequence[str]
    max_drop: float
    # The peer's settings, of which the fastest is taken, and transformers.
    peers: dict[str, GenerationSide]
    transformers: GenerationSide
    at_least: float
    text: Path | None = None
    # Further sides, whose times are only reported.
    others: dict[str, GenerationSide] = field(default_factory=dict)


def _tuned(model: str, work: Path, *options: object) -> Bundle:
    if not (folder := work / f"{model}-tuned").exists():
        with (work / f"{model}.log").open("w") as log:
            command = [sys.executable, "-m", "toolkit", "tune", model, *options, "--output", folder]
            measure_command(command, log=log)
    return open_bundle(folder)


def _transformers(model: str, task: str, **settings: object) -> GenerationSide:
    given = {"threads": THREADS, "task": task, **settings}
    return GenerationSide("transformers", checkpoint_of(model), "torch", given)


def _on_ctranslate2(
    kind: str, model: str, settings: Sequence[tuple[int, int, int]]
) -> dict[str, GenerationSide]:
    path = toolkit.get(model, variant="int8", format="ctranslate2").bundle.path
    name = "faster-whisper" if kind == "faster_whisper" else "CTranslate2"
    return {
        f"{name} {instances}x{threads} b{batch}": GenerationSide(
            kind, path, "ctranslate2", {"instances": instances, "threads": threads, "batch": batch}
        )
        for instances, threads, batch in settings
    }


def _whisper(data: Path, work: Path, *, is_joined: bool) -> GenerationCase:
    # Without labels, the limit is on the words that change, most of which were wrong or stay so.
    options = "--data", data / "librispeech/calib", "--max-drop", 2.5, "--goal", "throughput"
    clips = read_recordings(data / "librispeech/test", Columns())
    (decoded := work / "decoded").mkdir(exist_ok=True)
    sounds = {}
    for path in clips.inputs:
        with open_sound(path, _RATE) as recording:
            sounds[Path(path).stem] = np.concatenate(list(recording.blocks))
    sounds["recording"] = np.concatenate(list(sounds.values()))
    for name, samples in sounds.items():
        np.save(decoded / name, samples)
    with wave.open(joined := str(work / "recording.wav"), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((sounds["recording"] * 32767).astype("<i2").tobytes())
    settings = [(1, THREADS, 8), (1, THREADS, 16)] if is_joined else [(*own, 1) for own in _LAYOUTS]
    return GenerationCase(
        _tuned("whisper-base", work, *options),
        rounds=[[joined]] if is_joined else _in_rounds(clips.inputs, 5),
        passes=3 if is_joined else 1,
        expected=[" ".join(clips.labels)] if is_joined else clips.labels,
        max_drop=0.5,
        peers=_on_ctranslate2("faster_whisper", "whisper-base", settings),
        transformers=_transformers(
            "whisper-base",
            "automatic-speech-recognition",
            batch=1 if is_joined else 8,
            decoded=str(decoded),
        ),
        at_least=1.2 if is_joined else 1.5,
    )


def _t5(data: Path, work: Path) -> GenerationCase:
    rows = ntrex_rows(data)
    (tuning := work / "ntrex.jsonl").write_text("\n".join(map(json.dumps, rows[:_TUNING_ROWS])))
    options = (
        "--data",
        tuning,
        "--max-drop",
        0.5,
        "--goal",
        "throughput",
        "--backend",
        "ctranslate2",
    )
    settings = [(1, THREADS, 32), *((THREADS, 1, batch) for batch in (16, 32, 64))]
    return GenerationCase(
        _tuned("t5-small", work, *options),
        rounds=_in_rounds([own["en"] for own in rows[_TUNING_ROWS:]], 2),
        passes=4,
        expected=[own["de"] for own in rows[_TUNING_ROWS:]],
        max_drop=0.5,
        peers=_on_ctranslate2("ctranslate2_t5", "t5-small", settings),
        transformers=_transformers("t5-small", "translation", batch=32),
        at_least=1.15,
    )


def _smollm2(data: Path, work: Path, *, to_quote: bool) -> GenerationCase:
    model = "smollm2-135m"
    tuned = _tuned(model, work, "--data", data / "wikitext/valid.txt", "--max-drop", 3)
    whole, peers = toolkit.get(model, format="gguf").bundle, {}
    for name in _QUANTIZATIONS:
        if not (file := work / f"{model}-{name}.gguf").exists():
            program = *python_in_build("llama.cpp"), PROGRAMS / "quantize_gguf.py"
            command = [*program, whole.model_path / "model.gguf", name, file]
            subprocess.run(command, stderr=subprocess.DEVNULL, check=True)
        settings = {"threads": THREADS, "file": str(file)}
        peers[f"llama.cpp {name}"] = GenerationSide("llama_cpp", whole.path, "llama.cpp", settings)
    drafting = {**peers["llama.cpp Q8_0"].settings, "drafts": 8}
    return GenerationCase(
        tuned,
        rounds=[[own] for own in wikitext_prompts(data, 12, to_quote=to_quote)],
        passes=1,
        expected=(),
        max_drop=3,
        peers=peers,
        transformers=_transformers(model, "text-generation"),
        at_least=1.5 if to_quote else 1.1,
        text=data / "wikitext/test.txt",
        others={
            "toolkit without lookup": GenerationSide(
                "toolkit", tuned.path, None, {"prompt_lookup_num_tokens": 0}
            ),
            "llama.cpp Q8_0 with lookup": GenerationSide(
                "llama_cpp", whole.path, "llama.cpp", drafting
            ),
        },
    )


def _in_rounds(inputs: Sequence[str], count: int) -> list[list[str]]:
    return [own.tolist() for own in np.array_split(np.array(inputs, object), count)]


CASES: dict[str, Callable[[Path, Path], GenerationCase]] = {
    "clips": lambda *folders: _whisper(*folders, is_joined=False),
    "recording": lambda *folders: _whisper(*folders, is_joined=True),
    "translation": _t5,
    "continuing": lambda *folders: _smollm2(*folders, to_quote=False),
    "quoting": lambda *folders: _smollm2(*folders, to_quote=True),
}
