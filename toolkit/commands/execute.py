"""`toolkit exec`: any command, with a build, its settings and a model at hand."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit.backends import Backend, backend_or_default
from toolkit.bundle import Bundle
from toolkit.deploy.executors import (
    Executor,
    ExecutorOptions,
    ProcessLauncher,
    check_parity,
    open_executor,
)
from toolkit.errors import InputError
from toolkit.execution.container import STDOUT, Attached, ContainerSettings, Mount, attached
from toolkit.execution.process import build_settings
from toolkit.files import PACKAGE, home, using_home, value_digest
from toolkit.hardware import default_threads, detect, pin, thread_settings
from toolkit.models.resolve import ModelName, ModelOptions, resolve
from toolkit.models.variants import VariantOptions

_MODEL_FOLDER = Path("/mnt/model")
# Mounting one of this machine's folders over these would break the image.
_IMAGES_OWN = (
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/opt/toolkit",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
)


@using_home()
def execute(
    command: Sequence[str],
    *,
    model: ModelName | None = None,
    variant: str | None = None,
    backend: str | None = None,
    **options: Any,
) -> int:
    """Run `command` on this process's stdin, stdout and stderr, and return its exit code."""
    where = ExecutorOptions.taken_from(options)
    making = VariantOptions.taken_from(options, [variant], detect())
    origin = None if model is None else resolve(model, ModelOptions(**options))
    if origin is None and variant:
        raise InputError("--variant needs a model.", "Add --model, such as --model resnet50.")
    with open_executor(where) as runner:
        name = backend or runner.image_backend
        runtime = origin.backend(name, [variant]) if origin else backend_or_default(name)
        bundle = None
        if origin:
            bundle = origin.on(runtime, variant, making)
            # The script may open the model file itself, so this cannot be left to `load`.
            check_parity(runner.launcher(runtime), bundle, runtime)
        run = _in_container if runner.engine else _locally
        return run(runner, runtime, bundle, command)


def _model_settings(bundle: Bundle | None) -> dict[str, str]:
    if bundle is None:
        return {}
    return {"TOOLKIT_MODEL": str(bundle.path), "TOOLKIT_MODEL_FILE": str(bundle.model_path)}


def _locally(
    runner: Executor, backend: Backend, bundle: Bundle | None, command: Sequence[str]
) -> int:
    place = runner.launcher(backend)
    assert isinstance(place, ProcessLauncher)
    env = {
        **thread_settings(default_threads(place.machine)),
        **build_settings(place.environment),
        **os.environ,
        **_model_settings(bundle),
        "TOOLKIT_BACKEND": backend.name,
        "PATH": _prepended(place.environment.python.parent, "PATH"),
    }
    if place.environment.folder:
        env["PYTHONPATH"] = _prepended(_importable_copy(), "PYTHONPATH")
    if not shutil.which(command[0], path=env["PATH"]):
        raise InputError(
            f"{command[0]} is not a program that can be run.",
            "For a Python script, write `toolkit exec -- python SCRIPT`.",
        )
    if runner.limits.cpuset:
        pin(runner.limits.cpuset)
    return _wait_for(command, env)


def _prepended(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _importable_copy() -> Path:
    """A folder that offers this toolkit to another environment, without the libraries beside it."""
    folder = home() / "envs" / f"link-{value_digest(str(PACKAGE))[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / "toolkit").symlink_to(PACKAGE)
    return folder


def _wait_for(command: Sequence[str], env: Mapping[str, str]) -> int:
    with subprocess.Popen(command, env=env) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                # The terminal sent it to the command too, which decides what it means.
                continue
            except SystemExit:
                process.send_signal(signal.SIGTERM)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _in_container(
    runner: Executor, backend: Backend, bundle: Bundle | None, command: Sequence[str]
) -> int:
    assert runner.engine
    here = Path.cwd()
    workdir = here if _can_mount_at(here) else Path("/mnt/work")
    mounts = [Mount(here, workdir, read_only=False)]
    named = {Path(os.path.abspath(word)) for word in command if os.path.exists(word)}  # noqa: PTH100, PTH110
    for path in sorted(named):
        is_data = path.is_dir() or path.is_file()
        if (
            is_data
            and _can_mount_at(path)
            and not any(path.is_relative_to(m.target) for m in mounts)
        ):
            mounts.append(Mount(path, path))
    if bundle:
        mounts.append(Mount(bundle.path, _MODEL_FOLDER))
    env = _model_settings(bundle and bundle.at(_MODEL_FOLDER))
    settings = ContainerSettings(runner.limits, mounts, env, workdir)
    with attached(runner.engine, runner.image_for(backend), command, settings) as container:
        threading.Thread(target=_feed, args=(container,), daemon=True).start()
        for kind, data in iter(container.next_frame, None):
            stream = sys.stdout.buffer if kind == STDOUT else sys.stderr.buffer
            stream.write(data)
            stream.flush()
        return container.exit_code()


def _can_mount_at(path: Path) -> bool:
    return not any(
        path.is_relative_to(own) or Path(own).is_relative_to(path) for own in _IMAGES_OWN
    )


def _feed(container: Attached) -> None:
    with suppress(OSError):
        try:
            while data := os.read(0, 1 << 16):
                container.stream.sendall(data)
        finally:
            container.stream.shutdown(socket.SHUT_WR)
