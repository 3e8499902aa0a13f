"""Running a command or a worker in a container that has no network and is removed afterwards."""

import json
import os
import re
import secrets
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from toolkit import progress
from toolkit.errors import SystemFault, ToolkitError
from toolkit.execution.channel import Worker
from toolkit.execution.engine import Engine
from toolkit.execution.interrupts import deferring_interrupts
from toolkit.execution.limits import Limits
from toolkit.files import PACKAGE
from toolkit.hardware.cpulist import format_list

if TYPE_CHECKING:
    from docker.models.containers import Container

STDOUT, STDERR = 1, 2

_OWNER_LABEL = "toolkit.owner"
# A worker sees this machine's folders under here, where they cannot hide any of the image's.
_HOST = Path("/mnt/host")
_CPU_PERIOD = 100_000
# These do not concern a container that has no network and whose platform was chosen.
_HARMLESS_WARNINGS = re.compile("IPv4 forwarding|image's platform")


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    read_only: bool = True


@dataclass(frozen=True)
class ContainerSpec:
    image: str
    command: Sequence[str]
    limits: Limits = field(default_factory=Limits)
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: Path | None = None
    # None keeps the image's own.
    entrypoint: str | None = None
    platform: str | None = None
    # Whether it runs as the image's own user, and not as the caller.
    keeps_user: bool = False


@dataclass(frozen=True)
class RunningContainer:
    """A started container, and the socket that carries its stdin, stdout and stderr."""

    engine: Engine
    container: "Container"
    stream: socket.socket
    limits: Limits

    def output(self) -> Iterator[tuple[int, bytes]]:
        """Yield each chunk that the container writes, with STDOUT or STDERR, until it ends."""
        from docker.utils.socket import frames_iter

        with suppress(ConnectionError):
            yield from frames_iter(self.stream, tty=False)  # type: ignore[no-untyped-call]

    def exit_code(self) -> int:
        """Wait for the container to end. Raise an error if it ran out of memory."""
        with self.engine.errors("wait for the container"):
            code = int(self.container.wait()["StatusCode"])
            self.container.reload()
        limit = self.limits.memory_bytes
        # The engine can set its flag late, so being killed under a memory limit counts too.
        was_killed = limit and code == 128 + signal.SIGKILL
        if code and (self.container.attrs["State"].get("OOMKilled") or was_killed):
            at_limit = f" at its limit of {limit >> 20} MiB" if limit else ""
            raise SystemFault(
                f"The container ran out of memory{at_limit}.",
                "Raise --memory, or use a smaller batch.",
            )
        return code


@contextmanager
def create_container(engine: Engine, spec: ContainerSpec) -> Iterator["Container"]:
    """Create a container without starting it, and remove it afterwards."""
    from docker import types

    # The name is chosen first, so that even an interrupted creation can be undone.
    name, limits = f"toolkit-{secrets.token_hex(6)}", spec.limits
    mounts = [types.Mount(str(m.target), str(m.source), "bind", m.read_only) for m in spec.mounts]
    try:
        with engine.errors("create a container"):
            _remove_orphans(engine)
            is_root = engine.user == "0:0"
            host_config = engine.client.api.create_host_config(
                group_add=[] if is_root or spec.keeps_user else list(map(str, os.getgroups())),
                network_mode="none",
                mounts=mounts,
                # With SELinux, the only other way to read a mount is to relabel the user's files.
                security_opt=["no-new-privileges", "label=disable"],
                cpu_period=_CPU_PERIOD if limits.cpus else None,
                cpu_quota=max(round(limits.cpus * _CPU_PERIOD), 1000) if limits.cpus else None,
                cpuset_cpus=format_list(limits.cpuset) if limits.cpuset else None,
                cpuset_mems=None if limits.numa_node is None else str(limits.numa_node),
                mem_limit=limits.memory_bytes,
                memswap_limit=limits.memory_bytes,
            )
            # The SDK's `containers.create` would drop the warnings.
            created = engine.client.api.create_container(
                spec.image,
                list(spec.command),
                entrypoint=[spec.entrypoint] if spec.entrypoint else None,
                name=name,
                labels={_OWNER_LABEL: f"{socket.gethostname()} {os.getpid()}"},
                user=None if spec.keeps_user else engine.user,
                environment=dict(spec.env),
                use_config_proxy=False,
                working_dir=str(spec.workdir) if spec.workdir else None,
                stdin_open=True,
                # A health check would take CPU time from what is being measured.
                healthcheck={"Test": ["NONE"]},
                host_config=host_config,
                platform=None if spec.platform == f"linux/{engine.arch}" else spec.platform,
            )
            container = engine.client.containers.get(created["Id"])
        _check_limits(engine, limits, container.attrs["HostConfig"], created.get("Warnings") or ())
        yield container
    finally:
        with deferring_interrupts():
            _remove(engine, name)


@contextmanager
def start_container(engine: Engine, spec: ContainerSpec) -> Iterator[RunningContainer]:
    """Start a container with its standard streams attached, and remove it afterwards."""
    with create_container(engine, spec) as container, ExitStack() as stack:
        with engine.errors("start a container"):
            streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
            # The SDK returns a read-only wrapper, and leaves the HTTP response for us to close.
            wrapper: Any = container.attach_socket(params=streams)
            stack.callback(wrapper._response.close)
            stream = stack.enter_context(getattr(wrapper, "_sock", wrapper))
            stream.settimeout(None)
            container.start()
        yield RunningContainer(engine, container, stream, spec.limits)


def run_container(engine: Engine, spec: ContainerSpec) -> tuple[int, str, str]:
    """Run a container to its end, and return its exit code, its stdout and its stderr."""
    streams = {STDOUT: bytearray(), STDERR: bytearray()}
    with start_container(engine, spec) as container:
        for source, data in container.output():
            streams[source] += data
        code = container.exit_code()
    return code, streams[STDOUT].decode(errors="replace"), streams[STDERR].decode(errors="replace")


def _check_limits(
    engine: Engine, limits: Limits, applied: Mapping[str, Any], warnings: Sequence[str]
) -> None:
    """Refuse a container that lacks one of its limits, and pass on the engine's other warnings.

    An engine removes a limit that the kernel cannot enforce, warns, and creates the container.
    """
    warnings = [own for own in warnings if not _HARMLESS_WARNINGS.search(own)]
    asked = [
        ("--cpus", limits.cpus, "CpuQuota"),
        ("--numa-node", limits.numa_node, "CpusetMems"),
        ("--cpuset", limits.cpuset if limits.numa_node is None else None, "CpusetCpus"),
        ("--memory", limits.memory_bytes, "Memory"),
    ]
    if lost := [flag for flag, value, key in asked if value is not None and not applied.get(key)]:
        raise SystemFault(
            " ".join([f"The container engine cannot apply {' or '.join(lost)}.", *warnings]),
            "Leave that out, or enable its cgroup controller. `docker info` lists what is missing.",
        )
    for warning in warnings:
        if warning not in engine.warnings:
            engine.warnings.add(warning)
            progress.warn(f"The container engine says: {warning}")


def _remove(engine: Engine, container: str) -> None:
    with suppress(ToolkitError), engine.errors("remove a container"):
        engine.client.api.remove_container(container, v=True, force=True)


def _remove_orphans(engine: Engine) -> None:
    """Remove the containers of toolkit processes that were killed before they could do so."""
    for container in engine.client.api.containers(all=True, filters={"label": _OWNER_LABEL}):
        host, _, pid = container["Labels"][_OWNER_LABEL].rpartition(" ")
        if host == socket.gethostname() and pid.isdigit() and not psutil.pid_exists(int(pid)):
            _remove(engine, container["Id"])


class ContainerWorker(Worker):
    """A worker in a container. This toolkit's code is mounted, so an older image works too."""

    def __init__(
        self,
        engine: Engine,
        image: str,
        limits: Limits,
        env: Mapping[str, str],
        cpus: Sequence[int] | None = None,
        folders: Sequence[Path] = (),
    ) -> None:
        self._log = b""
        sources = {path.resolve() for path in (PACKAGE, *folders)}
        outermost = [path for path in sorted(sources) if sources.isdisjoint(path.parents)]
        mounts = [Mount(path, self.inside(path)) for path in outermost]
        command = ["python", "-I", str(self.inside(PACKAGE) / "worker.py")]
        command += [",".join(map(str, cpus))] if cpus else []
        spec = ContainerSpec(image, command, limits, mounts, env)
        with ExitStack() as stack:
            self._container = stack.enter_context(start_container(engine, spec))
            self._output = self._container.output()
            super().__init__("container", self._container.stream, stack)

    def inside(self, path: Path) -> Path:
        return _HOST / path.resolve().relative_to("/")

    def _write(self, data: bytes) -> None:
        self._container.stream.sendall(data)

    def _read(self) -> bytes | None:
        source, data = next(self._output, (None, b""))
        if source == STDERR:
            self._log = (self._log + data)[-2000:]
            return b""
        return data or None

    def _decode(self, line: bytes) -> Any:
        # An error should name the user's own paths, and not where they are mounted.
        is_error = line.startswith(b'{"error"')
        return json.loads(line.replace(bytes(_HOST), b"") if is_error else line)

    def _ending(self) -> ToolkitError:
        code = self._container.exit_code()
        # The image's entry point prints an error and exits if the CPU does not suit it.
        _, has_error, reason = self._log.decode(errors="replace").rpartition("Error: ")
        if code == SystemFault.exit_code and has_error:
            return SystemFault(*reason.strip().split("\n", 1))
        return self._crash(128 - code if code > 128 else code, self._log)
