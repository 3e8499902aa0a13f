"""The other end of `common/running.py`.

Each line on standard input is JSON with `calls` to time, each a list of inputs, or with `inputs`
whose answers it is to `save`. The reply is a line with the seconds.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import wait_until_idle

Call = Callable[[list[str]], Any]


def answer_requests(predict: Call, answers: Call) -> None:
    for request in map(json.loads, sys.stdin):
        began = time.perf_counter()
        if "save" in request:
            Path(request["save"]).write_text(json.dumps(answers(request["inputs"])))
        for inputs in request.get("calls", ()):
            predict(inputs)
        seconds = time.perf_counter() - began
        wait_until_idle()
        print(seconds, flush=True)
