"""int8 against ONNX Runtime float and torch eager, and `infer` against a bare session.

    python benchmarks/speed.py

All sides run at batch 1 with the same number of threads. Run it on an otherwise idle machine.
"""

import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from common.ratios import print_heading, print_medians, print_ratio
from common.sides import (
    THREADS,
    ModelSide,
    checkpoint_of,
    plain_export,
    save_batches,
    time_sides,
)

import toolkit
from toolkit.backends import Tensors
from toolkit.benchmark.timing import timing_inputs
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.tasks import task_of

SHORT_SENTENCE = "It is a lovely film with a big heart."


def compare(
    title: str, bundle: Bundle, inputs: Tensors, folder: Path, bounds: Mapping[str, float]
) -> list[bool]:
    name, saved = bundle.info.name, save_batches(folder / "inputs.npz", [inputs])
    plain, checkpoint = plain_export(name, saved, folder), checkpoint_of(name)
    print_heading(f"{title}, {THREADS} threads")
    ours = ModelSide("toolkit", bundle.path)
    peers = {
        "ONNX Runtime float": ModelSide("onnxruntime", plain),
        "torch eager": ModelSide("torch", checkpoint),
    }
    times = time_sides({"int8": ours, "copy": ours, **peers}, saved, rounds=50, seconds=0.2)
    print_medians(times)
    passed = [
        print_ratio(f"speed against {peer}", times[peer], times["int8"], at_least=bounds.get(peer))
        for peer in peers
    ]
    print_ratio("control: against its own copy", times["copy"], times["int8"])
    if "overhead" in bounds:
        bare = ModelSide("onnxruntime", bundle.model_path)
        sides = {"infer": ours, "bare": bare, "copy": bare}
        # Memory layout makes one process faster than another by as much as the overhead, for as
        # long as it runs. So each run starts new processes, and the interval is over the runs.
        runs = [time_sides(sides, saved, rounds=20, seconds=0.04) for _ in range(12)]
        times = {name: [statistics.geometric_mean(run[name]) for run in runs] for name in sides}
        print_medians(times)
        label = "time of infer against a bare session"
        passed.append(print_ratio(label, times["infer"], times["bare"], at_most=bounds["overhead"]))
        print_ratio("control: a bare session against its copy", times["copy"], times["bare"])
    return passed


def main() -> bool:
    resnet, bert = (toolkit.get(n, variant="int8").bundle for n in ("resnet50", "distilbert-sst2"))
    short = task_of(bert).processor.batch(Examples(Path(), (SHORT_SENTENCE,)))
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
        passed = [compare(*case[:3], Path(folder), case[3]) for case in cases]
    return all(map(all, passed))


if __name__ == "__main__":
    sys.exit(not main())
