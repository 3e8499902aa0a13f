"""One side of a speed benchmark, in its own process. The peers use none of toolkit's code.

    python contender.py KIND MODEL INPUTS.npz THREADS

For each line of seconds on stdin, it runs that long and prints the median seconds a call, over
passes through all the batches. For the line `answers`, it prints each batch's best class. For
`save PATH`, it writes every output of every batch there.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

Batches = list[dict[str, Any]]


def read_batches(path: str) -> Batches:
    batches: dict[str, dict[str, Any]] = {}
    for key, value in np.load(path).items():
        index, name = key.split("/", 1)
        batches.setdefault(index, {})[name] = value
    return list(batches.values())


def source_model(checkpoint: str, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    kind = "Image" if "pixel_values" in inputs else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(checkpoint)
    return model.eval(), {name: torch.from_numpy(value) for name, value in inputs.items()}


def write_plain_export(checkpoint: str, inputs: dict[str, Any], path: Path) -> None:
    """torch.onnx.export with its defaults, and free dimensions."""
    import torch

    model, tensors = source_model(checkpoint, {k: v.repeat(2, 0) for k, v in inputs.items()})
    free = {0: "batch"} if "pixel_values" in inputs else {0: "batch", 1: "length"}
    shapes = dict.fromkeys(tensors, free)
    torch.onnx.export(model, (), path, kwargs=tensors, dynamic_shapes=shapes, verbose=False)


def prepare(kind: str, model: str, first: dict[str, Any], threads: int) -> Callable[[Any], Any]:
    """A function from a batch to its outputs."""
    if kind == "toolkit":
        import toolkit

        loaded = toolkit.load(model, threads=threads)
        return lambda inputs: [*loaded.infer(inputs).values()]
    if kind == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(model, options)
        return lambda inputs: session.run(None, inputs)
    if kind == "openvino":
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        compiled = openvino.Core().compile_model(model, "CPU", settings)
        return lambda inputs: compiled(inputs).to_tuple()
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module, _ = source_model(model, first)
    return lambda inputs: [module(**{k: torch.from_numpy(v) for k, v in inputs.items()}).logits]


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    call()
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    # Thread pools spin for a while after a call, which would slow whoever is next.
    for _ in range(200):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            break
    return statistics.median(times)


def main(kind: str, model: str, inputs_file: str, last: str) -> None:
    batches = read_batches(inputs_file)
    if kind == "export":
        write_plain_export(model, batches[0], Path(last))
        return
    call = prepare(kind, model, batches[0], int(last))
    for line in sys.stdin:
        if line.strip() == "answers":
            print([int(call(batch)[0].argmax()) for batch in batches], flush=True)
        elif line.startswith("save "):
            outputs = [[np.array(own) for own in call(batch)] for batch in batches]
            np.savez(line[5:].strip(), *map(np.concatenate, zip(*outputs, strict=True)))
        else:
            seconds = median_seconds(lambda: list(map(call, batches)), float(line))
            print(seconds / len(batches), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
