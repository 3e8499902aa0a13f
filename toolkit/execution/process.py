"""A worker in a local process, in a build's environment."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from toolkit import plugins
from toolkit.builds.commands import kill_group
from toolkit.builds.environments import Environment
from toolkit.builds.settings import variables
from toolkit.errors import SystemFault
from toolkit.execution.channel import Worker, worker_settings
from toolkit.files import PACKAGE, home, using_home
from toolkit.hardware import detect


def build_settings(environment: Environment) -> dict[str, str]:
    """Return the environment variables for a process that runs in a build's environment."""
    return {
        **variables(environment.build, detect()),
        "TOOLKIT_HOME": str(home()),
        "TORCHINDUCTOR_CACHE_DIR": str(home() / "compiled"),
    }


class ProcessWorker(Worker):
    def __init__(
        self,
        environment: Environment,
        threads: int,
        cpus: Sequence[int] | None = None,
        pass_fds: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        settings = build_settings(environment) | worker_settings(environment.build, threads)
        settings |= {**plugins.worker_variables(), **(env or {})}
        isolation = "-I" if environment.folder else "-P"
        command = [str(environment.python), isolation, str(PACKAGE / "worker.py")]
        command += [",".join(map(str, cpus))] if cpus else []
        with ExitStack() as stack:
            stack.enter_context(using_home())
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                env={**os.environ, **settings},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=pass_fds,
                # Ctrl-C then reaches only this process, which shuts the worker down cleanly.
                start_new_session=True,
            )
            stack.enter_context(self._process)
            stack.callback(kill_group, self._process)
            assert self._process.stdin and self._process.stdout
            self._requests, self._replies = self._process.stdin, self._process.stdout
            super().__init__(f"{environment.build.name} process", self._replies, stack)

    def kill(self) -> None:
        """Kill the process, from any thread. A call that is waiting for it then fails."""
        self._process.kill()

    def _write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[self._requests.write(unsent) :]

    def _read(self) -> bytes | None:
        return self._replies.read(1 << 20) or None

    def _ending(self) -> SystemFault:
        code = self._process.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
        return self._crash(code, self._log.read())
