"""The loader against bare `tokenizers`, and its time and memory on a file with ten times the rows.

    python benchmarks/loading.py DATA

DATA holds sst2/train.tsv, whose rows are repeated to size. It needs pandas.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas
from common.processes import measure_command
from common.ratios import interleave, print_heading, print_medians, print_ratio
from programs.timing import seconds_of
from tokenizers import Tokenizer

import toolkit
from toolkit.data import read_texts
from toolkit.processors.vocabulary import whitespace_tokenizer

ROWS, RUN_ROWS = 50_000, 2500
ACIDS = list("ACDEFGHIKLMNPQRSTVWY")
LOAD = "import sys, toolkit\nfor _ in toolkit.batches(sys.argv[1], tokenizer=sys.argv[2]): pass"


def against_bare(
    title: str, frame: pandas.DataFrame, tokenizer: Tokenizer, **options: object
) -> bool:
    print_heading(f"{len(frame):,} DataFrame rows of {title}")
    texts = frame.iloc[:, 0].tolist()
    ours = partial(seconds_of, lambda: list(toolkit.batches(frame, **options)))
    bare = partial(seconds_of, lambda: tokenizer.encode_batch(texts))
    times = interleave({"toolkit": ours, "copy": ours, "bare": bare}, rounds=10)
    print_medians(times)
    passed = print_ratio("against encode_batch", times["toolkit"], times["bare"], at_most=1.5)
    print_ratio("control: against its own copy", times["copy"], times["toolkit"])
    return passed


def at_ten_times_the_rows(
    title: str, rows: Callable[[int], pandas.DataFrame], count: int, command: list
) -> bool:
    """Run a command on a short file and a long one. `command` has None in place of the file."""
    print_heading(f"{title}: {10 * count:,} rows against {count:,}")
    with tempfile.TemporaryDirectory() as folder:
        peaks: dict[str, list[float]] = {"few": [], "copy": [], "many": []}

        def measure(name: str) -> float:
            whole = [Path(folder, f"{name}.csv") if part is None else part for part in command]
            usage = measure_command(whole, cwd=Path(folder))
            peaks[name].append(usage.peak_bytes)
            return usage.seconds

        for name in peaks:
            rows(count * (10 if name == "many" else 1)).to_csv(Path(folder, f"{name}.csv"))
        times = interleave({name: partial(measure, name) for name in peaks}, rounds=3)
    print_medians(times, "s", 1)
    print_medians(peaks, "MB", 1e-6)
    passed = []
    for label, found, limit in (("time", times, 11), ("memory", peaks, 1.5)):
        passed.append(print_ratio(label, found["many"], found["few"], at_most=limit))
        print_ratio(f"control: {label} against its own copy", found["copy"], found["few"])
    return all(passed)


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
            at_ten_times_the_rows(
                "toolkit.batches", rows, ROWS, [sys.executable, "-c", LOAD, None, file]
            ),
            at_ten_times_the_rows("toolkit run to Parquet", rows, RUN_ROWS, [sys.executable, *run]),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
