"""Starting toolkit's server and MLServer on loopback, each with one model named `m`."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from toolkit.bundle import Bundle
from toolkit.protocol.tensors import DATATYPES

_START_SECONDS = 300


@dataclass(frozen=True)
class Running:
    pid: int
    http: str
    grpc: str


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def started(command: list[object], http: int, grpc: int) -> Iterator[Running]:
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        list(map(str, command)), env=env, start_new_session=True, **quiet
    ) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(http):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"This did not start: {command}")
                time.sleep(0.2)
            yield Running(process.pid, f"127.0.0.1:{http}", f"127.0.0.1:{grpc}")
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        link = HTTPConnection("127.0.0.1", port, timeout=5)
        link.request("GET", "/v2/models/m/ready")
        return link.getresponse().status == 200
    return False


@contextmanager
def ours(bundle: Bundle, *options: str) -> Iterator[Running]:
    http, grpc = free_port(), free_port()
    ports = f"--http-port={http}", f"--grpc-port={grpc}"
    with started(
        [sys.executable, "-m", "toolkit", "serve", bundle.path, "--name=m", *ports, *options],
        http,
        grpc,
    ) as own:
        yield own


@contextmanager
def mlserver(
    python: Path, bundle: Bundle, workers: int, threads: int, batch: int = 0
) -> Iterator[Running]:
    """With no `workers`, the model is in the server's own process."""
    http, grpc = free_port(), free_port()
    settings = {"host": "127.0.0.1", "http_port": http, "grpc_port": grpc, "debug": False}
    settings |= {"parallel_workers": workers, "metrics_endpoint": None, "gzip_enabled": False}
    inputs = [
        {
            "name": s.name,
            "datatype": DATATYPES[s.dtype],
            "shape": [s.fixed(a) or -1 for a in range(len(s.shape))],
        }
        for s in bundle.info.inputs
    ]
    model = {"name": "m", "implementation": "mlserver_runtime.Runtime", "inputs": inputs}
    model["parameters"] = {"uri": str(bundle.model_path), "extra": {"threads": threads}}
    model |= {"max_batch_size": batch, "max_batch_time": 0.005} if batch else {}
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"metrics_dir": f"{folder}/metrics", "environments_dir": f"{folder}/envs"}
        Path(folder, "settings.json").write_text(json.dumps(settings))
        Path(folder, "model-settings.json").write_text(json.dumps(model))
        with started([python.with_name("mlserver"), "start", folder], http, grpc) as own:
            yield own
