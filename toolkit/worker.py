"""A worker's main program. It is run by its path in a build's environment, and never imported.

python worker.py [CPU,CPU,...]
"""

import importlib.util
import json
import os
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import Any, BinaryIO


def _import_own_package() -> None:
    """Load the copy of toolkit that holds this file, without the libraries that lie beside it."""
    spec = importlib.util.spec_from_file_location(
        "toolkit", Path(__file__).with_name("__init__.py")
    )
    assert spec and spec.loader
    sys.modules["toolkit"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


class _Channel:
    """Sends messages to the parent process. It is also this process's progress Reporter."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def send(self, message: dict[str, Any]) -> None:
        from toolkit.execution.messages import to_line

        self._stream.write(to_line(message))
        self._stream.flush()

    def note(self, text: str, warning: bool) -> None:
        self.send({"progress": ["note", text, warning]})

    def begin(self, step: int, title: str, total: float | None) -> None:
        self.send({"progress": ["begin", step, title, total]})

    def update(self, step: int, advance: float, detail: str) -> None:
        self.send({"progress": ["update", step, advance, detail]})

    def end(self, step: int, ok: bool) -> None:
        self.send({"progress": ["end", step, ok]})


def _read_requests(stream: BinaryIO, requests: "queue.Queue[bytes]") -> None:
    for line in stream:
        requests.put(line)
    # The parent has ended. End this process too, with any compiler that it has started.
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _run_call(line: bytes) -> dict[str, Any]:
    from toolkit.errors import full_traceback, unexpected
    from toolkit.execution.messages import decode_call, encode_value

    try:
        function, arguments = decode_call(json.loads(line))
        return {"result": encode_value(function, "return", function(**arguments))}
    except Exception as error:
        known = unexpected(error)
        return {
            "error": [type(known).__name__, known.message, known.hint],
            "traceback": full_traceback(error),
        }


def main() -> None:
    # Libraries print to stdout, and their children inherit stdin. Move the channel off both.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    _import_own_package()
    from toolkit import hardware, plugins, progress

    plugins.inherit_from_parent()

    # Pin before a framework starts threads or loads weights, so that both stay on these cores.
    if len(sys.argv) > 1:
        hardware.pin([int(cpu) for cpu in sys.argv[1].split(",")])

    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read_requests, args=(incoming, requests), daemon=True).start()
    channel = _Channel(outgoing)
    with progress.reporting_to(channel):
        while True:
            channel.send(_run_call(requests.get()))


if __name__ == "__main__":
    main()
