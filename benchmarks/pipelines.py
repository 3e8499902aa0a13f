"""toolkit's pipelines against transformers', from texts to answers.

    python benchmarks/pipelines.py DATA WORK

DATA holds sst2/. WORK is tuned.py's: its tuned DistilBERT is used, or made if it is not there.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import heading, report
from sides import THREADS, checkpoint_of, print_medians, race
from tuned import Case

from toolkit.backends import BACKENDS
from toolkit.data import read_texts
from toolkit.execution.ready import ready_environment

# The last release that answers questions, in front of the torch build's.
OLDER = (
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
        return [str(python), str(Path(__file__).with_name("pipeline_side.py")), spec, str(call)]


def written(work: Path, call: dict[str, Any]) -> Path:
    (path := work / "call.json").write_text(json.dumps(call))
    return path


def older(work: Path) -> Path:
    if not (folder := work / "transformers-4").exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([*pip, *OLDER.split()], check=True)
    return folder


def one_short_input(task: str, work: Path) -> bool:
    name, call = CALLS[task]
    heading(f"{task}, one short input, int8")
    path = (older(work),) if task == "question-answering" else ()
    ours = PipelineSide("toolkit", task, name, {"variant": "int8"})
    theirs = PipelineSide("transformers", task, checkpoint_of(name), {}, path)
    times = race(
        {"toolkit": ours, "copy": ours, "transformers": theirs}, written(work, call), 12, 0.2
    )
    print_medians(times)
    met = report("against transformers", times["transformers"], times["toolkit"], at_least=3)
    report("control: against its own copy", times["copy"], times["toolkit"])
    return met


def whole_data_set(data: Path, work: Path) -> bool:
    task, name = "sentiment-analysis", "distilbert-sst2"
    tuned, _ = Case(name, data, work).tuned(1)
    heading("SST-2 dev, end to end")
    texts = read_texts(data / "sst2/dev.tsv")
    peers = {
        f"batch {size}": PipelineSide(
            "transformers", task, checkpoint_of(name), {"batch_size": size}
        )
        for size in (1, 4, 8, 16, 32, 64)
    }
    trial = race(peers, written(work, {"inputs": texts.sample(128).inputs}), 2, 0)
    print_medians(trial)
    best = min(trial, key=lambda size: min(trial[size]))
    ours = {v: PipelineSide("toolkit", task, name, {"variant": v}) for v in ("float", "int8")}
    ours |= {"tuned": PipelineSide("toolkit", task, tuned.path, {}), "copy": ours["int8"]}
    times = race(
        {"transformers": peers[best], **ours}, written(work, {"inputs": texts.inputs}), 5, 0
    )
    rates = (f"{side} {len(texts) / statistics.median(own):.0f}" for side, own in times.items())
    print(f"  rows a second: {', '.join(rates)}")
    met = [
        report(f"{side} against {best}", times["transformers"], times[side], at_least=target)
        for side, target in {"float": 1.3, "int8": 3, "tuned": 6}.items()
    ]
    report("control: int8 against its own copy", times["copy"], times["int8"])
    return all(met)


def main(data: Path, work: Path, parts: list[str]) -> bool:
    work.mkdir(parents=True, exist_ok=True)
    met = [
        whole_data_set(data, work) if part == "sst2" else one_short_input(part, work)
        for part in parts or ["sst2", *CALLS]
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(
        0 if main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:]) else 1
    )
