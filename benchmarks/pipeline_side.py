"""One side of a pipeline benchmark, in its own process. transformers uses none of toolkit's code.

    python pipeline_side.py SPEC CALL.json

SPEC is JSON: the library, the task, the model and the options. For each line of seconds on stdin,
it makes the call for that long and prints its median seconds; for 0, once.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

from contender import median_seconds


def main(spec: dict, call_file: str) -> None:
    sys.path[:0] = spec["path"]
    if spec["library"] == "transformers":
        os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
        import_module("torch").set_num_threads(spec["threads"])
    made = import_module(spec["library"]).pipeline(spec["task"], spec["model"], **spec["options"])
    named = json.loads(Path(call_file).read_text())
    inputs = [named.pop("inputs")] if "inputs" in named else []
    for line in sys.stdin:
        if seconds := float(line):
            print(median_seconds(lambda: made(*inputs, **named), seconds), flush=True)
        else:
            began = time.perf_counter()
            made(*inputs, **named)
            taken = time.perf_counter() - began
            # For its threads to stop spinning.
            time.sleep(0.3)
            print(taken, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
