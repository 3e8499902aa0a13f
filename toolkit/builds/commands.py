"""Running a program to its end, and stopping it together with its children."""

import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Finished:
    ok: bool
    lines: tuple[str, ...]


def run_command(
    arguments: Sequence[str | Path],
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Finished:
    """Run a program and keep the end of its output. An interruption here stops it too."""
    lines: deque[str] = deque(maxlen=200)
    with subprocess.Popen(
        arguments,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                if on_line:
                    on_line(lines[-1])
        except BaseException:
            kill_group(process)
            raise
    return Finished(process.returncode == 0, tuple(lines))


def kill_group(process: "subprocess.Popen[Any]") -> None:
    """End a process that was started in its own session, and all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
