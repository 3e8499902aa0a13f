"""The peak memory of `eval`, with ten times as many rows.

    python benchmarks/eval_memory.py [ROUNDS]

The model is tiny, so that it hides nothing. The figure is the sum over toolkit and its workers.
"""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from common.processes import measure_command
from common.ratios import interleave, print_heading, print_medians, print_ratio
from tokenizers import Tokenizer, models, pre_tokenizers

import toolkit

FEW, MANY = 100_000, 1_000_000
WORDS = [f"word{index}" for index in range(100)]
GRAPH = """<ir_version: 8, opset_import: ["": 17]>
    g (int64[n, length] input_ids) => (float[n, 2] logits) {
        scores = Gather(table, input_ids)
        logits = ReduceMean<axes=[1], keepdims=0>(scores)
    }"""


def make_model(folder: Path) -> Path:
    model = onnx.parser.parse_model(GRAPH)
    table = np.random.default_rng(0).normal(size=(len(WORDS), 2)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, folder / "words.onnx")
    tokenizer = Tokenizer(models.WordLevel({w: at for at, w in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"task": "text-classification", "preprocess": folder / "tokenizer.json"}
    return toolkit.get(folder / "words.onnx", **options).path


def write_rows(path: Path, count: int) -> Path:
    draw = random.Random(0)
    with path.open("w") as stream:
        stream.write("text,label\n")
        for _ in range(count):
            stream.write(f"{' '.join(draw.choices(WORDS, k=8))},{draw.randrange(2)}\n")
    return path


def peak_bytes(model: Path, data: Path) -> float:
    command = [sys.executable, "-m", "toolkit", "eval", model, "--data", data, "--json"]
    return measure_command(command).peak_bytes


def main(rounds: int) -> bool:
    print_heading("Peak memory to evaluate a text classifier")
    with tempfile.TemporaryDirectory() as scratch:
        folder, sizes = Path(scratch), {"few": FEW, "copy": FEW, "many": MANY}
        model = make_model(folder)
        # The first run also tests the backend, in a worker of its own.
        peak_bytes(model, write_rows(folder / "first.csv", 10))
        files = {name: write_rows(folder / f"{name}.csv", rows) for name, rows in sizes.items()}
        peaks = interleave({n: partial(peak_bytes, model, f) for n, f in files.items()}, rounds)
    print_medians(peaks, "MB", 1e-6)
    passed = print_ratio(f"{MANY:,} rows against {FEW:,}", peaks["many"], peaks["few"], at_most=1.5)
    print_ratio(f"control: {FEW:,} against {FEW:,}", peaks["copy"], peaks["few"])
    return passed


if __name__ == "__main__":
    sys.exit(not main(max(int(sys.argv[1]), 2) if sys.argv[1:] else 3))
