"""int8 against ONNX Runtime float and torch eager, and `infer` against a bare session.

    python benchmarks/speed.py

Batch 1, the same threads on all sides. Run it on an otherwise idle machine.
"""

import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from harness import heading, report
from sides import THREADS, Side, checkpoint_of, plain_export, print_medians, race, save_batches

import toolkit
from toolkit.backends import Tensors
from toolkit.benchmark.timing import timing_inputs
from toolkit.bundle import Bundle
from toolkit.tasks.text_classification import TextClassification

SHORT_SENTENCE = "It is a lovely film with a big heart."


def compare(
    title: str, bundle: Bundle, inputs: Tensors, folder: Path, targets: Mapping[str, float]
) -> list[bool]:
    name, saved = bundle.info.name, save_batches(folder / "inputs.npz", [inputs])
    plain, checkpoint = plain_export(name, saved, folder), checkpoint_of(name)
    heading(f"{title}, {THREADS} threads")
    ours = Side("toolkit", bundle.path)
    peers = {
        "ONNX Runtime float": Side("onnxruntime", plain),
        "torch eager": Side("torch", checkpoint),
    }
    times = race({"int8": ours, "copy": ours, **peers}, saved, rounds=50, seconds=0.2)
    print_medians(times)
    met = [
        report(f"speed against {peer}", times[peer], times["int8"], at_least=targets.get(peer))
        for peer in peers
    ]
    report("control: against its own copy", times["copy"], times["int8"])
    if "overhead" in targets:
        bare = Side("onnxruntime", bundle.model_path)
        sides = {"infer": ours, "bare": bare, "copy": bare}
        # A process keeps its luck for life, and that is as large as the effect sought. So each
        # heat has new ones, and the interval is over the heats.
        heats = [race(sides, saved, rounds=20, seconds=0.04) for _ in range(12)]
        times = {name: [statistics.geometric_mean(h[name]) for h in heats] for name in sides}
        print_medians(times)
        label = "time of infer against a bare session"
        met.append(report(label, times["infer"], times["bare"], at_most=targets["overhead"]))
        report("control: a bare session against its copy", times["copy"], times["bare"])
    return met


def main() -> bool:
    resnet, bert = (toolkit.get(n, variant="int8").bundle for n in ("resnet50", "distilbert-sst2"))
    short = TextClassification(bert).processor.prepare([SHORT_SENTENCE])
    cases = [
        (
            "resnet50",
            resnet,
            timing_inputs(resnet, 1, None),
            {"ONNX Runtime float": 1.6, "torch eager": 3, "overhead": 1.03},
        ),
        (
            "distilbert-sst2, 128 tokens",
            bert,
            timing_inputs(bert, 1, 128),
            {"ONNX Runtime float": 1.6},
        ),
        (
            f"distilbert-sst2, a sentence of {short['input_ids'].size} tokens",
            bert,
            short,
            {"torch eager": 5, "overhead": 1.03},
        ),
    ]
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(*case[:3], Path(folder), case[3]) for case in cases]
    return all(map(all, met))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
