"""`toolkit exec`, which runs any command with a backend's build, its settings and a model."""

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
from toolkit.deploy.dockerfile import ROOT
from toolkit.deploy.executors import (
    ContainerExecutor,
    Launcher,
    ProcessLauncher,
    RuntimeSpec,
    check_parity,
    open_executor,
)
from toolkit.errors import InputError
from toolkit.execution.container import STDOUT, ContainerSpec, Mount, start_container
from toolkit.execution.process import build_settings
from toolkit.files import PACKAGE, home, using_home, value_digest
from toolkit.hardware import default_threads, detect, pin, thread_settings
from toolkit.models.prepare import prepare_for
from toolkit.models.recipes import recipes_from
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec

_MODEL_MOUNT = Path("/mnt/model")
# Mounting one of this machine's folders over these would break the image.
_SYSTEM_FOLDERS = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr", ROOT)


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
    runtime = RuntimeSpec.taken_from(options, [backend] if backend else [])
    recipe = recipes_from(options, [variant], detect())[variant]
    spec = ModelSpec(model=model, **options)
    if model is None and variant:
        raise InputError("--variant needs a model.", "Add --model, such as --model resnet50.")
    origin = None if model is None else resolve(spec)
    with open_executor(runtime) as executor:
        name = backend or executor.image_backend
        chosen = origin.backend(name, [variant]) if origin else backend_or_default(name)
        bundle = prepare_for(origin, recipe, chosen) if origin else None
        if bundle:
            # The command may open the model file itself, so this cannot be left to `load`.
            check_parity(executor.launcher(chosen), bundle, chosen)
        if isinstance(executor, ContainerExecutor):
            return _run_in_container(executor, chosen, bundle, command)
        return _run_locally(executor.launcher(chosen), bundle, command)


def _model_settings(bundle: Bundle | None) -> dict[str, str]:
    if bundle is None:
        return {}
    return {"TOOLKIT_MODEL": str(bundle.path), "TOOLKIT_MODEL_FILE": str(bundle.model_path)}


def _run_locally(launcher: Launcher, bundle: Bundle | None, command: Sequence[str]) -> int:
    assert isinstance(launcher, ProcessLauncher)
    env = {
        **thread_settings(default_threads(launcher.machine)),
        **build_settings(launcher.environment),
        **os.environ,
        **_model_settings(bundle),
        "TOOLKIT_BACKEND": launcher.backend.name,
        "PATH": _prepend_to_path(launcher.environment.python.parent, "PATH"),
    }
    if launcher.environment.python != Path(sys.executable):
        env["PYTHONPATH"] = _prepend_to_path(_link_package(), "PYTHONPATH")
    if not shutil.which(command[0], path=env["PATH"]):
        raise InputError(
            f"{command[0]} is not a program that can be run.",
            "For a Python script, write `toolkit exec -- python SCRIPT`.",
        )
    if launcher.limits.cpuset:
        pin(launcher.limits.cpuset)
    return _wait_for(command, env)


def _prepend_to_path(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _link_package() -> Path:
    """Return a folder from which another environment can import toolkit, and nothing else."""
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


def _run_in_container(
    executor: ContainerExecutor, backend: Backend, bundle: Bundle | None, command: Sequence[str]
) -> int:
    here = Path.cwd()
    workdir = here if _can_mount_at(here) else Path("/mnt/work")
    mounts = [Mount(here, workdir, read_only=False)]
    # The os.path functions never raise, whatever text an argument holds.
    paths = [word for word in command if os.path.isdir(word) or os.path.isfile(word)]  # noqa: PTH112, PTH113
    for path in sorted(Path(os.path.abspath(word)) for word in paths):  # noqa: PTH100
        if _can_mount_at(path) and not any(path.is_relative_to(m.target) for m in mounts):
            mounts.append(Mount(path, path))
    if bundle:
        mounts.append(Mount(bundle.path, _MODEL_MOUNT))
    env = _model_settings(bundle and bundle.at(_MODEL_MOUNT))
    spec = ContainerSpec(executor.image_id(backend), command, executor.limits, mounts, env, workdir)
    with start_container(executor.engine, spec) as container:
        threading.Thread(target=_forward_stdin, args=(container.stream,), daemon=True).start()
        for source, data in container.output():
            stream = sys.stdout.buffer if source == STDOUT else sys.stderr.buffer
            stream.write(data)
            stream.flush()
        return container.exit_code()


def _can_mount_at(path: Path) -> bool:
    folders = map(Path, _SYSTEM_FOLDERS)
    return not any(path.is_relative_to(folder) or folder.is_relative_to(path) for folder in folders)


def _forward_stdin(stream: socket.socket) -> None:
    with suppress(OSError):
        try:
            while data := os.read(0, 1 << 16):
                stream.sendall(data)
        finally:
            stream.shutdown(socket.SHUT_WR)
