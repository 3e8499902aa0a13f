"""One side of a pipeline benchmark, in its own process. transformers uses none of toolkit's code.

    python run_pipeline.py SPEC CALL.json

SPEC is JSON: the library, the task, the model and the options. For each line of seconds on stdin,
it repeats the call for that long and prints its median seconds. For 0, it makes the call once.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

from timing import median_seconds


def main(spec: dict, call_file: str) -> None:
    sys.path[:0] = spec["path"]
    if spec["library"] == "transformers":
        os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
        import_module("torch").set_num_threads(spec["threads"])
    pipeline = import_module(spec["library"]).pipeline(
        spec["task"], spec["model"], **spec["options"]
    )
    options = json.loads(Path(call_file).read_text())
    inputs = [options.pop("inputs")] if "inputs" in options else []
    for line in sys.stdin:
        if seconds := float(line):
            print(median_seconds(lambda: pipeline(*inputs, **options), seconds), flush=True)
        else:
            began = time.perf_counter()
            pipeline(*inputs, **options)
            taken = time.perf_counter() - began
            # Let its threads stop spinning before the next side starts.
            time.sleep(0.3)
            print(taken, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
