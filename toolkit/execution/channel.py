"""Calling functions in a worker, whether it is a local process or a container."""

import json
import math
import selectors
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Generic, ParamSpec, Self, TypeVar

from toolkit import progress
from toolkit.builds.catalog import Build
from toolkit.errors import SystemFault, ToolkitError, rebuilt
from toolkit.execution.deadline import OutOfTime, seconds_left
from toolkit.execution.messages import Message, decode_value, encode_call, to_line
from toolkit.hardware import thread_settings

P = ParamSpec("P")
R = TypeVar("R")

# The system cannot wait for much longer in one call.
_MAX_WAIT = 86400.0


def worker_settings(build: Build, threads: int) -> dict[str, str]:
    """Return the environment variables that size a worker's thread pools and keep it offline."""
    # Where NumPy only prepares inputs, its own pool would compete with the runtime's.
    numpy = {"OPENBLAS_NUM_THREADS": str(threads if build.computes_in_numpy else 1)}
    return {**thread_settings(threads), **numpy, "HF_HUB_OFFLINE": "1"}


class Reply(Generic[R]):
    """The answer to a call that is still running."""

    def __init__(self, worker: "Worker", function: Callable[..., R]) -> None:
        self._worker, self._function = worker, function

    def result(self, timeout: float | None = None) -> R:
        value: R = decode_value(self._function, "return", self._worker.receive(timeout))
        return value


class Worker(ABC):
    """A process that runs one call at a time. It ends with `close`, or when this process does."""

    def __init__(self, name: str, replies: Any, resources: ExitStack) -> None:
        """Take ownership of `resources`. `replies` is the file or socket that the worker writes."""
        self._name = name
        self._buffer = bytearray()
        self._closed = False
        self._ready = resources.enter_context(selectors.DefaultSelector())
        self._ready.register(replies, selectors.EVENT_READ)
        self._resources = resources.pop_all()

    @abstractmethod
    def _write(self, data: bytes) -> None: ...

    @abstractmethod
    def _read(self) -> bytes | None:
        """Return the bytes that have arrived, if any, or None if the worker has ended."""

    @abstractmethod
    def _ending(self) -> ToolkitError:
        """Return the error that explains why the worker ended."""

    def inside(self, path: Path) -> Path:
        """Translate a path on this machine to the path at which the worker sees it."""
        return path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def send(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> Reply[R]:
        """Start a call of a module-level function in the worker, without waiting for it."""
        if self._closed:
            raise SystemFault(f"The {self._name} has ended.", "Load the model again.")
        # If the worker has died, `receive` says how.
        with suppress(ConnectionError):
            self._write(to_line(encode_call(function, *args, **kwargs)))
        return Reply(self, function)

    def receive(self, timeout: float | None) -> Any:
        """Wait for the running call's result, passing on its progress."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with progress.relayed() as relay:
            try:
                while "progress" in (message := self._next_message(deadline, timeout)):
                    relay(*message["progress"])
            except BaseException:
                # A late answer would be mistaken for the answer to the next call.
                self.close()
                raise
        if "error" in message:
            error = rebuilt(*message["error"])
            error.add_note(f"In the {self._name}:\n{message['traceback']}")
            raise error
        return message["result"]

    def _next_message(self, deadline: float, timeout: float | None) -> Message:
        while (end := self._buffer.find(b"\n")) < 0:
            wait = min(deadline - time.monotonic(), seconds_left())
            is_ready = self._ready.select(None if wait == math.inf else min(wait, _MAX_WAIT))
            if seconds_left() <= 0:
                raise OutOfTime
            if not is_ready and wait > _MAX_WAIT:
                continue
            if not is_ready:
                raise SystemFault(
                    f"The {self._name} gave no answer in {timeout:.0f} s and was stopped.",
                    "If the model is only slow, allow more with --timeout.",
                )
            chunk = self._read()
            if chunk is None:
                raise self._ending()
            self._buffer += chunk
        message: Message = self._decode(bytes(self._buffer[:end]))
        del self._buffer[: end + 1]
        return message

    def _decode(self, line: bytes) -> Any:
        return json.loads(line)

    def _crash(self, code: int, log: bytes) -> SystemFault:
        """Explain a crash. `code` is the exit code, or the negated number of the signal."""
        if code == -signal.SIGKILL:
            return SystemFault(
                f"The {self._name} was killed, most likely for lack of memory.",
                "Use a smaller batch or fewer candidates, or allow more memory.",
            )
        last_line = log[-300:].decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-code) if -signal.NSIG < code < 0 else f"exit code {code}"
        error = SystemFault(
            f"The {self._name} crashed ({': '.join([str(how), *last_line])}).",
            "Try another --backend, or reinstall: `toolkit clean --builds`, then `toolkit setup`.",
        )
        error.add_note(f"The end of its log:\n{log.decode(errors='replace')}")
        return error
