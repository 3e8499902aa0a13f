"""A worker in a local process, in a build's environment."""

import json
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Generic, ParamSpec, Self, TypeVar

from toolkit import progress
from toolkit.builds.commands import kill_group
from toolkit.builds.environments import Environment
from toolkit.errors import SystemFault, from_exit_code
from toolkit.files import home, using_home
from toolkit.runners.protocol import Message, decode_value, encode_call, to_line

P = ParamSpec("P")
R = TypeVar("R")

_WORKER = Path(__file__).parents[1] / "worker.py"


class Reply(Generic[R]):
    """The answer to a call that is still running."""

    def __init__(self, worker: "Worker", function: Callable[..., R]) -> None:
        self._worker, self._function = worker, function

    def result(self, timeout: float | None = None) -> R:
        value: R = decode_value(self._function, "return", self._worker.receive(timeout))
        return value


class Worker:
    """A process that runs one call at a time. It ends with `close`, or when this process does."""

    def __init__(
        self,
        environment: Environment,
        threads: int,
        cpus: Sequence[int] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._name = environment.build.name
        self._buffer = bytearray()
        env = {
            **os.environ,
            **environment.build.env,
            "TOOLKIT_HOME": str(home()),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "RAYON_NUM_THREADS": str(threads),
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
            "TORCHINDUCTOR_CACHE_DIR": str(home() / "compiled"),
            # NumPy only prepares inputs here; its own pool would compete with the runtime's.
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [str(environment.python), "-I" if environment.folder else "-P", str(_WORKER)]
        command += [",".join(map(str, cpus))] if cpus else []
        with ExitStack() as stack:
            stack.enter_context(using_home())
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=pass_fds,
                # Ctrl-C then reaches only this process, which ends the worker in good order.
                start_new_session=True,
            )
            stack.enter_context(self._process)
            stack.callback(kill_group, self._process)
            assert self._process.stdin and self._process.stdout
            self._requests, self._replies = self._process.stdin, self._process.stdout
            self._ready = stack.enter_context(selectors.DefaultSelector())
            self._ready.register(self._replies, selectors.EVENT_READ)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def send(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> Reply[R]:
        if self._requests.closed:
            raise SystemFault(f"The {self._name} process has ended.", "Load the model again.")
        unsent = memoryview(to_line(encode_call(function, *args, **kwargs)))
        # If the worker has died, `receive` says how.
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[self._requests.write(unsent) :]
        return Reply(self, function)

    def receive(self, timeout: float | None) -> Any:
        """Wait for the running call's result, passing on its progress."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with progress.relayed() as relay:
            try:
                while "progress" in (message := self._read(deadline, timeout)):
                    relay(*message["progress"])
            except BaseException:
                # Its late answer would be taken for that of the next call.
                self.close()
                raise
        if "error" in message:
            error = from_exit_code(*message["error"])
            error.add_note(f"In the {self._name} process:\n{message['traceback']}")
            raise error
        return message["result"]

    def _read(self, deadline: float | None, timeout: float | None) -> Message:
        while (end := self._buffer.find(b"\n")) < 0:
            if not self._ready.select(None if deadline is None else deadline - time.monotonic()):
                raise SystemFault(
                    f"The {self._name} process gave no answer in {timeout:.0f} s and was stopped.",
                    "If the model is only slow, allow more with --timeout.",
                )
            chunk = self._replies.read(1 << 20)
            if not chunk:
                raise self._crash()
            self._buffer += chunk
        message: Message = json.loads(self._buffer[:end])
        del self._buffer[: end + 1]
        return message

    def _crash(self) -> SystemFault:
        code = self._process.wait()
        if code == -signal.SIGKILL:
            return SystemFault(
                f"The {self._name} process was killed, most likely for lack of memory.",
                "Use a smaller batch or fewer candidates, or allow more memory.",
            )
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        said = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return SystemFault(
            f"The {self._name} process crashed ({': '.join([str(how), *said])}).",
            "Try another --backend, or reinstall: `toolkit clean --builds`, then `toolkit setup`.",
        )
