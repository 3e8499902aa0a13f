"""One side of a speed benchmark, in its own process. The peers use none of toolkit's code.

    python run_model.py KIND MODEL INPUTS.npz THREADS
    python run_model.py export CHECKPOINT INPUTS.npz OUTPUT.onnx

For each line of seconds on standard input, it runs through all the batches for that long, and
prints the median seconds for one batch. For the line `answers`, it prints each batch's best class.
For `save PATH`, it writes every output of every batch there. For `slice I N`, it runs the I-th of N
slices of the batches once, and prints each one's seconds and best class.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from timing import median_seconds, read_batches, wait_until_idle

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def source_model(checkpoint: str, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    kind = "Image" if "pixel_values" in inputs else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(checkpoint)
    return model.eval(), {name: torch.from_numpy(value) for name, value in inputs.items()}


def write_plain_export(checkpoint: str, inputs: dict[str, Any], path: Path) -> None:
    """Export with the defaults of `torch.onnx.export`, and with free dimensions."""
    import torch

    model, tensors = source_model(checkpoint, {k: v.repeat(2, 0) for k, v in inputs.items()})
    free = {0: "batch"} if "pixel_values" in inputs else {0: "batch", 1: "length"}
    shapes = dict.fromkeys(tensors, free)
    torch.onnx.export(model, (), path, kwargs=tensors, dynamic_shapes=shapes, verbose=False)


def load(kind: str, model: str, first: dict[str, Any], threads: int) -> Callable[[Any], Any]:
    """Load a model, and return a function from a batch to its outputs."""
    if kind == "toolkit":
        import toolkit

        loaded = toolkit.load(model, threads=threads)
        return lambda inputs: [*loaded.infer(inputs).values()]
    if kind == "zero-shot":
        import toolkit

        classify, labels = toolkit.pipeline(model=model, threads=threads), first["labels"].tolist()
        return lambda row: [np.equal(labels, classify(str(row["text"]), labels)["labels"][0])]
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


def time_each(call: Callable[[Any], Any], batches: list[Any]) -> tuple[list[float], list[int]]:
    # Another side's weights fill the caches, and this one's threads are asleep.
    for batch in batches[-3:]:
        call(batch)
    seconds, classes = [], []
    for batch in batches:
        began = time.perf_counter()
        outputs = call(batch)
        seconds.append(time.perf_counter() - began)
        classes.append(int(outputs[0].argmax()))
    wait_until_idle()
    return seconds, classes


def main(kind: str, model: str, inputs_file: str, last: str) -> None:
    batches = read_batches(inputs_file)
    if kind == "export":
        write_plain_export(model, batches[0], Path(last))
        return
    call = load(kind, model, batches[0], int(last))
    for line in sys.stdin:
        if line.strip() == "answers":
            print([int(call(batch)[0].argmax()) for batch in batches], flush=True)
        elif line.startswith("slice "):
            index, count = map(int, line.split()[1:])
            own = batches[index * len(batches) // count : (index + 1) * len(batches) // count]
            print(json.dumps(time_each(call, own)), flush=True)
        elif line.startswith("save "):
            outputs = [[np.array(output) for output in call(batch)] for batch in batches]
            np.savez(line[5:].strip(), *map(np.concatenate, zip(*outputs, strict=True)))
        else:
            seconds = median_seconds(lambda: list(map(call, batches)), float(line))
            print(seconds / len(batches), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
