"""Starting toolkit's server and its peers on loopback, each with one model named `m`."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from common.ratios import PROGRAMS

from toolkit.bundle import Bundle
from toolkit.protocol.tensors import DATATYPES

_START_SECONDS = 300


@dataclass(frozen=True)
class RunningServer:
    pid: int
    # Each address is HOST:PORT.
    http: str
    grpc: str


@dataclass(frozen=True)
class MLServerSettings:
    # With no workers, the model runs in the server's own process.
    workers: int
    threads: int
    # The most requests that it joins into a batch, or 0 for no batching.
    max_batch: int = 0


@contextmanager
def toolkit_server(
    model: Path, *options: str, env: Mapping[str, str] = os.environ
) -> Iterator[RunningServer]:
    """Run `toolkit serve`. The PYTHONPATH in `env` can name another checkout."""
    http, grpc = _free_port(), _free_port()
    serve = [sys.executable, "-P", "-m", "toolkit", "serve", model, "--name=m", *options]
    ports = [f"--http-port={http}", f"--grpc-port={grpc}"]
    with _running([*serve, *ports], env, http, grpc) as server:
        yield server


@contextmanager
def mlserver(python: Path, bundle: Bundle, chosen: MLServerSettings) -> Iterator[RunningServer]:
    """Run MLServer on a Bundle's model file, from the environment that `python` belongs to."""
    http, grpc = _free_port(), _free_port()
    model = {
        "name": "m",
        "implementation": "mlserver_runtime.Runtime",
        "inputs": [
            {
                "name": spec.name,
                "datatype": DATATYPES[spec.dtype],
                "shape": [spec.fixed(axis) or -1 for axis in range(len(spec.shape))],
            }
            for spec in bundle.info.inputs
        ],
        "parameters": {"uri": str(bundle.model_path), "extra": {"threads": chosen.threads}},
    }
    if chosen.max_batch:
        model |= {"max_batch_size": chosen.max_batch, "max_batch_time": 0.005}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "host": "127.0.0.1",
            "http_port": http,
            "grpc_port": grpc,
            "debug": False,
            "parallel_workers": chosen.workers,
            "gzip_enabled": False,
            "metrics_endpoint": None,
            "metrics_dir": f"{folder}/metrics",
            "environments_dir": f"{folder}/envs",
        }
        Path(folder, "settings.json").write_text(json.dumps(settings))
        Path(folder, "model-settings.json").write_text(json.dumps(model))
        env = {**os.environ, "PYTHONPATH": str(PROGRAMS)}
        with _running([python.with_name("mlserver"), "start", folder], env, http, grpc) as server:
            yield server


@contextmanager
def infinity(python: Path, model: Path, batch: int) -> Iterator[RunningServer]:
    """Run Infinity on the int8 ONNX file in a folder of sentence-transformers."""
    http = _free_port()
    command = [python.with_name("infinity_emb"), "v2", "--model-id=.", "--served-model-name=m"]
    command += ["--engine=optimum", "--device=cpu", f"--batch-size={batch}", "--no-model-warmup"]
    command += ["--host=127.0.0.1", f"--port={http}", "--url-prefix=/v1", "--log-level=warning"]
    env = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}
    env |= dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "INFINITY_HOME"), f"{model}-infinity")
    with _running(command, os.environ | env, http, 0, "/health", model) as server:
        yield server


@contextmanager
def instant_server(values: int) -> Iterator[RunningServer]:
    """Run a server that answers every request at once, with so many `logits`."""
    http = _free_port()
    command = [sys.executable, PROGRAMS / "instant_server.py", http, values]
    with _running(command, os.environ, http, 0) as server:
        yield server


@contextmanager
def _running(
    command: Sequence[object],
    env: Mapping[str, str],
    http: int,
    grpc: int,
    ready_path: str = "/v2/models/m/ready",
    folder: Path | None = None,
) -> Iterator[RunningServer]:
    """Start a server and wait until its model is ready. It is killed afterwards."""
    arguments = list(map(str, command))
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            arguments, env=env, cwd=folder, start_new_session=True, stdout=log, stderr=log
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(http, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise subprocess.CalledProcessError(1, arguments, stderr=log.read())
                time.sleep(0.05)
            yield RunningServer(process.pid, f"127.0.0.1:{http}", f"127.0.0.1:{grpc}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_ready(port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False
