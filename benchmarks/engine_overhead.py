"""What toolkit's pipeline adds to each engine's own time, for single inputs in int8.

DATA holds librispeech/, wikitext/ and ntrex/, and WORK gets the logs.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from common.generation_sides import GenerationSide, ntrex_rows, timed, wikitext_prompts
from common.processes import peak_bytes
from common.ratios import interleave, print_heading, print_medians, print_ratio
from common.sides import THREADS

import toolkit

AT_MOST = 1.03
# For each model, the engines and the programs that call them directly.
_DIRECT = {
    "smollm2-135m": {
        "onnxruntime-genai": "onnxruntime_genai",
        "llama.cpp": "llama_cpp",
        "openvino-genai": "openvino_genai",
        "ctranslate2": "ctranslate2",
    },
    "t5-small": {"ctranslate2": "ctranslate2_t5", "llama.cpp": "llama_cpp_t5"},
    "whisper-base": {"ctranslate2": "faster_whisper", "openvino-genai": "openvino_whisper"},
}


def inputs_for(model: str, data: Path, count: int) -> Sequence[str]:
    if model == "whisper-base":
        return sorted(map(str, (data / "librispeech/test").glob("*.flac")))[:count]
    if model == "t5-small":
        return [own["en"] for own in ntrex_rows(data)[-count:]]
    return wikitext_prompts(data, count)


def compare(model: str, engine: str, inputs: Sequence[str], work: Path) -> bool:
    bundle = toolkit.get(model, variant="int8", format=_format_of(engine)).bundle
    direct = GenerationSide(_DIRECT[model][engine], bundle.path, engine, {"threads": THREADS})
    sides = {"toolkit": GenerationSide("toolkit", bundle.path), engine: direct, "copy": direct}
    print_heading(f"{model} on {engine}, {THREADS} threads")
    with ExitStack() as stack:
        started = {name: stack.enter_context(own.running(work)) for name, own in sides.items()}

        def seconds(name: str, remaining: Iterator[str]) -> float:
            return timed(started[name], [next(remaining)], work)[0]

        # Each round has a new input, so that no prompt is reused. The first is not counted.
        measures = {name: partial(seconds, name, iter(inputs)) for name in sides}
        times = {name: own[1:] for name, own in interleave(measures, len(inputs)).items()}
        held = {name: [peak_bytes(own.process.pid)] for name, own in started.items()}
    print_medians(times)
    print_medians(held, "MB", 1e-6)
    print_ratio("control: the engine against its copy", times["copy"], times[engine])
    return print_ratio("toolkit's time over it", times["toolkit"], times[engine], at_most=AT_MOST)


def _format_of(engine: str) -> str:
    return "gguf" if engine == "llama.cpp" else engine


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", help="Default: all.")
    parser.add_argument("--rounds", type=int, default=12)
    given = parser.parse_args()
    (work := given.work.resolve()).mkdir(parents=True, exist_ok=True)
    passed = [
        compare(model, engine, inputs_for(model, given.data.resolve(), given.rounds + 1), work)
        for model in given.models or _DIRECT
        for engine in _DIRECT[model]
    ]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
