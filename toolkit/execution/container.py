"""Containers with no network, which are gone afterwards; and a worker in one."""

import json
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from toolkit.errors import SystemFault, ToolkitError
from toolkit.execution.channel import Worker
from toolkit.execution.engine import Engine
from toolkit.execution.limits import Limits
from toolkit.files import PACKAGE
from toolkit.hardware.cpulist import format_list

STDOUT, STDERR = 1, 2

_OWNER_LABEL = "toolkit.owner"
# A worker sees this machine's folders under here, where they cannot hide any of the image's.
_HOST = Path("/mnt/host")
_CPU_PERIOD = 100_000


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    read_only: bool = True


@dataclass(frozen=True)
class ContainerSettings:
    limits: Limits = field(default_factory=Limits)
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: Path | None = None
    # Run the command alone, without the image's entry point.
    bare: bool = False


@dataclass(frozen=True)
class Attached:
    """A running container, and the socket that carries its stdin, stdout and stderr."""

    engine: Engine
    name: str
    stream: socket.socket
    limits: Limits

    def next_frame(self) -> tuple[int, bytes] | None:
        """STDOUT or STDERR, and some bytes; None at the end."""
        header = self._exactly(8)
        if len(header) < 8:
            return None
        return header[0], self._exactly(int.from_bytes(header[4:], "big"))

    def exit_code(self) -> int:
        """Wait for the end. Running out of memory is raised as that."""
        api = self.engine.client.api
        with self.engine.errors("wait for the container"):
            code = int(api.wait(self.name)["StatusCode"])
            flagged = api.inspect_container(self.name)["State"].get("OOMKilled")
        limit = self.limits.memory_bytes
        # The engine's flag can come late, so a kill under a limit counts too.
        if code and (flagged or (limit and code == 128 + signal.SIGKILL)):
            where = f" at its limit of {limit >> 20} MiB" if limit else ""
            raise SystemFault(
                f"The container ran out of memory{where}.",
                "Raise --memory, or use a smaller batch.",
            )
        return code

    def _exactly(self, size: int) -> bytes:
        data = b""
        with suppress(ConnectionError):
            while len(data) < size and (chunk := self.stream.recv(size - len(data))):
                data += chunk
        return data


@contextmanager
def created(
    engine: Engine, image: str, command: Sequence[str], settings: ContainerSettings
) -> Iterator[str]:
    """A container's name. It is chosen first, so that even an interrupted creation is undone."""
    api, name = engine.client.api, f"toolkit-{secrets.token_hex(6)}"
    try:
        with engine.errors("create a container"):
            _remove_orphans(engine)
            api.create_container(
                image,
                list(command[1:] if settings.bare else command),
                entrypoint=[command[0]] if settings.bare else None,
                name=name,
                user=engine.caller,
                environment=dict(settings.env),
                working_dir=str(settings.workdir) if settings.workdir else None,
                stdin_open=True,
                # It would take the cores from what is being timed.
                healthcheck={"Test": ["NONE"]},
                labels={_OWNER_LABEL: f"{socket.gethostname()} {os.getpid()}"},
                host_config=_host_config(engine, settings),
                use_config_proxy=False,
            )
        yield name
    finally:
        with undisturbed(), suppress(ToolkitError), engine.errors("remove the container"):
            api.remove_container(name, v=True, force=True)


@contextmanager
def attached(
    engine: Engine, image: str, command: Sequence[str], settings: ContainerSettings
) -> Iterator[Attached]:
    api = engine.client.api
    with created(engine, image, command, settings) as name, ExitStack() as stack:
        with engine.errors("start a container"):
            streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
            raw: Any = api.attach_socket(name, streams)
            stack.callback(raw._response.close)
            stream = stack.enter_context(getattr(raw, "_sock", raw))
            stream.settimeout(None)
            api.start(name)
        yield Attached(engine, name, stream, settings.limits)


def output_of(engine: Engine, image: str, command: Sequence[str]) -> str:
    with attached(engine, image, command, ContainerSettings(bare=True)) as container:
        frames = iter(container.next_frame, None)
        return b"".join(data for kind, data in frames if kind == STDOUT).decode(errors="replace")


def _host_config(engine: Engine, settings: ContainerSettings) -> Any:
    from docker import types

    limits = settings.limits
    mounts = [
        types.Mount(str(mount.target), str(mount.source), "bind", mount.read_only)
        for mount in settings.mounts
    ]
    return engine.client.api.create_host_config(
        network_mode="none",
        mounts=mounts,
        # With SELinux, the other way to read a mount is to relabel the user's files.
        security_opt=["no-new-privileges", "label=disable"],
        group_add=[] if engine.caller == "0:0" else list(map(str, os.getgroups())),
        cpu_period=_CPU_PERIOD if limits.cpus else None,
        cpu_quota=max(round(limits.cpus * _CPU_PERIOD), 1000) if limits.cpus else None,
        cpuset_cpus=format_list(limits.cpuset) if limits.cpuset else None,
        cpuset_mems=None if limits.numa_node is None else str(limits.numa_node),
        mem_limit=limits.memory_bytes,
        memswap_limit=limits.memory_bytes,
    )


def _remove_orphans(engine: Engine) -> None:
    """A toolkit that was killed outright could not remove its containers."""
    from docker.errors import APIError

    api = engine.client.api
    for container in api.containers(all=True, filters={"label": _OWNER_LABEL}):
        host, _, pid = container["Labels"][_OWNER_LABEL].rpartition(" ")
        if host == socket.gethostname() and pid.isdigit() and not psutil.pid_exists(int(pid)):
            with suppress(APIError):
                api.remove_container(container["Id"], v=True, force=True)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back a second Ctrl-C until the clean-up is done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)


class ContainerWorker(Worker):
    """It runs this copy's own worker, mounted, so that it suits an image of any age."""

    def __init__(
        self,
        engine: Engine,
        image: str,
        limits: Limits,
        env: Mapping[str, str],
        cpus: Sequence[int] | None,
        folders: Sequence[Path],
    ) -> None:
        self._log = b""
        sources = {path.resolve() for path in (PACKAGE, *folders)}
        outermost = [p for p in sorted(sources) if not sources.intersection(p.parents)]
        mounts = [Mount(path, self.inside(path)) for path in outermost]
        command = ["python", "-I", str(self.inside(PACKAGE) / "worker.py")]
        command += [",".join(map(str, cpus))] if cpus else []
        settings = ContainerSettings(limits, mounts, env)
        with ExitStack() as stack:
            self._container = stack.enter_context(attached(engine, image, command, settings))
            super().__init__("container", self._container.stream, stack)

    def inside(self, path: Path) -> Path:
        return _HOST / path.resolve().relative_to("/")

    def _write(self, data: bytes) -> None:
        self._container.stream.sendall(data)

    def _read(self) -> bytes | None:
        frame = self._container.next_frame()
        if frame and frame[0] == STDERR:
            self._log = (self._log + frame[1])[-2000:]
            return b""
        return frame and frame[1]

    def _decode(self, line: bytes) -> Any:
        # Errors then name the user's own paths.
        is_error = line.startswith(b'{"error"')
        return json.loads(line.replace(bytes(_HOST), b"") if is_error else line)

    def _ending(self) -> ToolkitError:
        code = self._container.exit_code()
        _, refused, reason = self._log.decode(errors="replace").rpartition("Error: ")
        if code == SystemFault.exit_code and refused:
            return SystemFault(*reason.strip().split("\n", 1))
        return self._crash(128 - code if code > 128 else code, self._log)
