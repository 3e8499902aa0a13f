"""One side of `against_commit.py`. It imports whichever toolkit PYTHONPATH names.

    python run_commit.py JOB ARGUMENTS_AS_JSON

Only toolkit's public functions are called here, so that every commit can run this file.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from timing import Call, repeat, seconds_of, wait_until_idle

import toolkit


def get(model: str, **options: Any) -> None:
    """Make a Bundle, and print its folder and its model file."""
    made = toolkit.get(model, **options)
    print(json.dumps([str(made.path), str(made.model_file)]))


def save_outputs(model: str, inputs: str, output: str, rows: int) -> None:
    """Run the arrays in a file through a model, so many rows at a time, and save the outputs."""
    ((name, array),) = np.load(inputs).items()
    with toolkit.load(model) as loaded:
        batches = [
            {key: np.array(value) for key, value in loaded.infer({name: batch}).items()}
            for batch in np.split(array, len(array) // rows)
        ]
    with Path(output).open("wb") as stream:
        np.savez(stream, **{key: np.concatenate([b[key] for b in batches]) for key in batches[0]})


def infer(model: str, backend: str, shape: list[int]) -> Call:
    """Return a call of `infer` on made-up inputs. `shape` gives the sizes of their free axes."""
    loaded = toolkit.load(model, backend=backend, trust_pickle=True)
    random, inputs = np.random.default_rng(0), {}
    for spec in loaded.inputs:
        sizes = [size if isinstance(size, int) else shape[i] for i, size in enumerate(spec.shape)]
        if "float" in spec.dtype:
            values = random.normal(size=sizes)
        elif spec.name == "input_ids":
            values = random.integers(1000, 20_000, sizes)
        else:
            values = np.full(sizes, "mask" in spec.name)
        inputs[spec.name] = values.astype(spec.dtype)
    return lambda: loaded.infer(inputs)


def pipeline(model: str, task: str, inputs: list[Any], options: dict[str, Any]) -> Call:
    loaded = toolkit.pipeline(task, model)
    return lambda: loaded(*inputs, **options)


def batches(table: str, **options: Any) -> Call:
    """Return a call that turns a DataFrame, read from a CSV file, into batches of tokens."""
    import pandas

    frame = pandas.read_csv(table)
    return lambda: list(toolkit.batches(frame, **options))


def time_on_request(call: Call) -> None:
    """Warm up and say so, then answer each line of seconds with the median seconds of a call."""
    call()
    has_worker = bool(psutil.Process().children())
    wait_until_idle()
    print("ready", flush=True)
    for seconds in map(float, sys.stdin):
        # The first call refills the caches. One that outlasts the turn is too slow to discard.
        first = seconds_of(call)
        times = [first] if first > seconds else repeat(call, seconds, at_least=1)
        wait_until_idle()
        if has_worker:
            # A backend in another process has spinning threads too.
            time.sleep(0.05)
        print(statistics.median(times), flush=True)


JOBS = {job.__name__: job for job in (get, save_outputs, infer, pipeline, batches)}

if __name__ == "__main__":
    if timed_call := JOBS[sys.argv[1]](**json.loads(sys.argv[2])):
        time_on_request(timed_call)
