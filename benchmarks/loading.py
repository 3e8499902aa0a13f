"""The loader against bare `tokenizers`, and its time and memory at ten times the rows of a file.

    python benchmarks/loading.py DATA

DATA holds sst2/train.tsv, whose rows are repeated to size. It needs pandas.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas
from harness import heading, interleave, report
from memory import peak_of
from tokenizers import Tokenizer

import toolkit
from toolkit.data import read_texts
from toolkit.processors.vocabulary import whitespace_tokenizer

ROWS, RUN_ROWS = 50_000, 2500
ACIDS = list("ACDEFGHIKLMNPQRSTVWY")
LOAD = "import sys, toolkit\nfor _ in toolkit.batches(sys.argv[1], tokenizer=sys.argv[2]): pass"


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def against_bare(title: str, frame: pandas.DataFrame, tokenizer: Tokenizer, **how: object) -> bool:
    heading(f"{len(frame):,} DataFrame rows of {title}")
    texts = frame.iloc[:, 0].tolist()
    ours = partial(seconds, lambda: list(toolkit.batches(frame, **how)))
    bare = partial(seconds, lambda: tokenizer.encode_batch(texts))
    times = interleave({"toolkit": ours, "copy": ours, "bare": bare}, rounds=10)
    print("  " + ", ".join(f"{name} {statistics.median(t):.2f} s" for name, t in times.items()))
    met = report("against encode_batch", times["toolkit"], times["bare"], at_most=1.5)
    report("control: against its own copy", times["copy"], times["toolkit"])
    return met


def tenfold(title: str, rows: Callable[[int], pandas.DataFrame], count: int, command: list) -> bool:
    """`command` has None where the file goes."""
    heading(f"{title}: {10 * count:,} rows against {count:,}")
    with tempfile.TemporaryDirectory() as folder:
        peaks: dict[str, list[float]] = {"few": [], "copy": [], "many": []}

        def measure(name: str) -> float:
            whole = [Path(folder, f"{name}.csv") if part is None else part for part in command]
            return seconds(lambda: peaks[name].append(peak_of(whole, every=0.05, cwd=folder)))

        for name in peaks:
            rows(count * (10 if name == "many" else 1)).to_csv(Path(folder, f"{name}.csv"))
        times = interleave({name: partial(measure, name) for name in peaks}, rounds=3)
    for name in peaks:
        taken, peak = (statistics.median(found[name]) for found in (times, peaks))
        print(f"  {name}: {taken:.1f} s, {peak / 1e6:.0f} MB")
    met = []
    for label, found, limit in (("time", times, 11), ("memory", peaks, 1.5)):
        met.append(report(label, found["many"], found["few"], at_most=limit))
        report(f"control: {label} against its own copy", found["copy"], found["few"])
    return all(met)


def main(data: Path) -> bool:
    texts = np.array(read_texts(data / "sst2/train.tsv").inputs, object)
    model = toolkit.load("distilbert-sst2", variant="int8")
    file = model.bundle.path / "tokenizer.json"

    def rows(count: int) -> pandas.DataFrame:
        return pandas.DataFrame({"text": np.resize(texts, count), "label": 1})

    random = np.random.default_rng(0)
    proteins = [" ".join(random.choice(ACIDS, size)) for size in random.integers(10, 60, ROWS)]
    run = ["-m", "toolkit", "run", model.bundle.path, None, "--output", "out.parquet"]
    return all(
        [
            against_bare("English", rows(ROWS), Tokenizer.from_file(str(file)), model=model),
            against_bare(
                "amino acids",
                pandas.DataFrame({"sequence": proteins}),
                whitespace_tokenizer(ACIDS),
                vocabulary=ACIDS,
            ),
            tenfold("toolkit.batches", rows, ROWS, [sys.executable, "-c", LOAD, None, file]),
            tenfold("toolkit run to Parquet", rows, RUN_ROWS, [sys.executable, *run]),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
