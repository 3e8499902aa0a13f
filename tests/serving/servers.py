"""Calling a server, and models that make it slow or keep it from batching."""

import http.client
import json
import re
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import psutil

from tests import tiny

ANY_PORTS = {"http_port": 0, "grpc_port": 0}
NO_PORTS = {"http_port": None, "grpc_port": None}


def ask(url, path, body=None, headers=None, method=None, context=None):
    """The status, and the JSON if it is that. A dict is sent as JSON."""
    place = urlsplit(url).netloc
    link = (
        http.client.HTTPSConnection(place, context=context)
        if context
        else http.client.HTTPConnection(place, timeout=120)
    )
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    with closing(link):
        link.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        response = link.getresponse()
        content = response.read()
    is_json = response.headers["Content-Type"] == "application/json"
    return response.status, json.loads(content) if is_json else content


def request(**arrays):
    kinds = {"float32": "FP32", "int64": "INT64"}
    return {
        "inputs": [
            {
                "name": name,
                "datatype": kinds[own.dtype.name],
                "shape": own.shape,
                "data": own.tolist(),
            }
            for name, own in arrays.items()
        ]
    }


def slow_net(path):
    """It adds 1 to `x` as many times as `step_ids` says, so a request sets its own time."""
    one = tiny.onnx.numpy_helper.from_array(np.float32(1), "one")
    value = tiny.helper.make_tensor_value_info
    kinds = {"i": 7, "go": 9, "on": 9, "before": 1, "after": 1}
    i, go, on, before, after = (
        value(name, kind, None if kind == 1 else []) for name, kind in kinds.items()
    )
    steps = [
        tiny.node("Add", ["before", "one"], ["after"]),
        tiny.node("Identity", ["go"], ["on"]),
    ]
    body = tiny.helper.make_graph(steps, "step", [i, go, before], [on, after], [one])
    nodes = [
        tiny.node("ReduceMax", ["step_ids"], ["count"], keepdims=0),
        tiny.node("Loop", ["count", "", "x"], ["y"], body=body),
    ]
    shapes = {"x": ["batch", 2], "step_ids": ["batch", 1]}
    return tiny.save(tiny.build(nodes, shapes, {"y": ["batch", 2]}, {}), path)


def slowly(steps):
    return {"x": np.zeros((1, 2), np.float32), "step_ids": np.array([[steps]])}


def workers_of(process=None):
    found = []
    for own in psutil.Process(process).children():
        with suppress(psutil.NoSuchProcess):
            if "worker.py" in " ".join(own.cmdline()):
                found.append(own)
    return found


@contextmanager
def running(*arguments, **options):
    """The real command: its process, its address, and the line that it starts with."""
    command = [sys.executable, "-m", "toolkit", "serve", "--http-port=0", "--grpc-port=0"]
    with subprocess.Popen(
        [*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            line = next(own for own in process.stderr if own.startswith(("Serving", "Error")))
            assert line.startswith("Serving"), line
            yield process, re.search(r"https?://\S+", line)[0], line
        finally:
            process.kill()
