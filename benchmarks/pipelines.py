"""toolkit's pipelines against transformers', from texts to answers.

    python benchmarks/pipelines.py DATA WORK

DATA holds sst2/. WORK is the folder that tuned.py uses. The tuned DistilBERT is taken from there,
or made if it is missing.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.ratios import PROGRAMS, print_heading, print_medians, print_ratio
from common.sides import (
    THREADS,
    checkpoint_of,
    time_sides,
)
from common.tuned_cases import Case

from toolkit.backends import BACKENDS
from toolkit.data import read_texts
from toolkit.execution.ready import ready_environment

# transformers 5 has no question-answering pipeline, so these go before the torch build's packages.
TRANSFORMERS_4 = (
    "transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 requests urllib3 "
    "charset_normalizer certifi idna"
)
SHORT = "Ada Lovelace wrote a warm and funny letter in London."
CALLS: dict[str, tuple[str, dict[str, Any]]] = {
    "sentiment-analysis": ("distilbert-sst2", {"inputs": SHORT}),
    "question-answering": ("distilbert-squad", {"question": "Who wrote?", "context": SHORT}),
    "ner": ("bert-ner", {"inputs": SHORT}),
    "feature-extraction": ("minilm", {"inputs": SHORT}),
    "zero-shot-classification": (
        "bart-mnli",
        {"sequences": SHORT, "candidate_labels": ["history", "sport", "cooking"]},
    ),
}


@dataclass(frozen=True)
class PipelineSide:
    library: str
    task: str
    model: object
    options: dict[str, Any]
    path: tuple[Path, ...] = ()

    def command(self, call: Path) -> list[str]:
        is_ours = self.library == "toolkit"
        python = sys.executable if is_ours else ready_environment(BACKENDS["torch"]).python
        spec = json.dumps({**vars(self), "threads": THREADS}, default=str)
        return [str(python), str(PROGRAMS / "run_pipeline.py"), spec, str(call)]


def save_call(work: Path, call: dict[str, Any]) -> Path:
    (path := work / "call.json").write_text(json.dumps(call))
    return path


def install_transformers_4(work: Path) -> Path:
    if not (folder := work / "transformers-4").exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([*pip, *TRANSFORMERS_4.split()], check=True)
    return folder


def one_short_input(task: str, work: Path) -> bool:
    name, call = CALLS[task]
    print_heading(f"{task}, one short input, int8")
    path = (install_transformers_4(work),) if task == "question-answering" else ()
    ours = PipelineSide("toolkit", task, name, {"variant": "int8"})
    theirs = PipelineSide("transformers", task, checkpoint_of(name), {}, path)
    times = time_sides(
        {"toolkit": ours, "copy": ours, "transformers": theirs}, save_call(work, call), 12, 0.2
    )
    print_medians(times)
    passed = print_ratio(
        "against transformers", times["transformers"], times["toolkit"], at_least=3
    )
    print_ratio("control: against its own copy", times["copy"], times["toolkit"])
    return passed


def whole_data_set(data: Path, work: Path) -> bool:
    task, name = "sentiment-analysis", "distilbert-sst2"
    options = ["--calibration", data / "sst2/unlabelled.txt", "--budget", "30m"]
    tuned, _ = Case(name, data, work).tune(name, options)
    print_heading("SST-2 dev, end to end")
    texts = read_texts(data / "sst2/dev.tsv")
    peers = {
        f"batch {size}": PipelineSide(
            "transformers", task, checkpoint_of(name), {"batch_size": size}
        )
        for size in (1, 4, 8, 16, 32, 64)
    }
    trial = time_sides(peers, save_call(work, {"inputs": texts.sample(128).inputs}), 2, 0)
    print_medians(trial)
    best = min(trial, key=lambda size: min(trial[size]))
    ours = {v: PipelineSide("toolkit", task, name, {"variant": v}) for v in ("float", "int8")}
    ours |= {"tuned": PipelineSide("toolkit", task, tuned.path, {}), "copy": ours["int8"]}
    times = time_sides(
        {"transformers": peers[best], **ours}, save_call(work, {"inputs": texts.inputs}), 5, 0
    )
    rates = (f"{side} {len(texts) / statistics.median(t):.0f}" for side, t in times.items())
    print(f"  rows a second: {', '.join(rates)}")
    passed = [
        print_ratio(f"{side} against {best}", times["transformers"], times[side], at_least=bound)
        for side, bound in {"float": 1.3, "int8": 3, "tuned": 6}.items()
    ]
    print_ratio("control: int8 against its own copy", times["copy"], times["int8"])
    return all(passed)


def main(data: Path, work: Path, parts: list[str]) -> bool:
    work.mkdir(parents=True, exist_ok=True)
    passed = [
        whole_data_set(data, work) if part == "sst2" else one_short_input(part, work)
        for part in parts or ["sst2", *CALLS]
    ]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:]))
