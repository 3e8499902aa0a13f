"""Run Python scripts in processes that are forked from one that has done the slow imports.

Each script still has a process of its own, with its own arguments, environment, folder, output and
exit code. This file is also the server's program. It may run in a build's environment, so it
imports only the standard library.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

TIMEOUT_SECONDS = 1500
# Python and its libraries read variables that start like these only once, when they are loaded.
START_UP_VARIABLES = ("PYTHON", "LANG", "LC_", "LD_", "OMP_", "OPENBLAS_", "ORT_")


def run_process(command, env=None, **options):
    """Run a command in a new process. `env` adds to this process's variables."""
    return subprocess.run(
        list(map(str, command)),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        **options,
    )


def start_up_variables(env):
    return {name: value for name, value in env.items() if name.startswith(START_UP_VARIABLES)}


class ForkServer:
    """`python` is an interpreter with its flags, and `imports` is code that it runs ahead."""

    def __init__(self, python, imports):
        self._python, self._imports = python, imports
        self._variables = start_up_variables(os.environ)
        self._lock = threading.Lock()
        self._server = subprocess.Popen(
            [*python, __file__, imports], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def close(self):
        self._server.communicate()

    def run(self, script, *arguments, env=None, cwd=None):
        """Run `script` as `python -c` would, and return its CompletedProcess."""
        env = {name: str(value) for name, value in {**os.environ, **(env or {})}.items()}
        # On macOS, system libraries crash in a process that was forked without an exec.
        if sys.platform != "linux" or start_up_variables(env) != self._variables:
            return run_process([*self._python, "-c", script, *arguments], env, cwd=cwd)
        with self._lock, tempfile.TemporaryDirectory() as folder:
            Path(folder, "script.py").write_text(script)
            request = {
                "folder": folder,
                "arguments": list(map(str, arguments)),
                "env": env,
                "cwd": str(Path(cwd or ".").absolute()),
                "cpus": list(os.sched_getaffinity(0)),
            }
            print(json.dumps(request), file=self._server.stdin, flush=True)
            code = self._server.stdout.readline()
            assert code, f"The fork server has ended. It had to run: {self._imports}"
            out, err = (Path(folder, name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(arguments, int(code), out, err)


def serve(imports):
    """Fork for each request. Returns that request in the child, and None when there are no more."""
    with os.fdopen(os.dup(0)) as requests, os.fdopen(os.dup(1), "w") as replies:
        # What a library prints as it is imported must not be taken for a reply.
        os.dup2(2, 1)
        exec(imports, {})
        sys.stdout.flush()
        # A child's garbage collector would otherwise touch, and so copy, every page of the imports.
        gc.freeze()
        for line in requests:
            child = os.fork()
            if child == 0:
                return json.loads(line)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies, flush=True)
    return None


def run_request(request):
    folder = Path(request["folder"])
    streams = (Path(os.devnull), "r"), (folder / "stdout", "w"), (folder / "stderr", "w")
    for descriptor, (path, mode) in enumerate(streams):
        with path.open(mode) as stream:
            os.dup2(stream.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    os.sched_setaffinity(0, request["cpus"])
    signal.alarm(TIMEOUT_SECONDS)
    sys.argv[1:] = request["arguments"]
    runpy.run_path(str(folder / "script.py"), run_name="__main__")


if __name__ == "__main__" and (request := serve(sys.argv[1])):
    run_request(request)
