"""Executors, which run a job's workers in local processes or in containers, within limits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from toolkit.backends import BACKENDS, Backend
from toolkit.backends.checks.loading import check, is_checked
from toolkit.builds.environments import Environment
from toolkit.builds.settings import variables
from toolkit.bundle import Bundle
from toolkit.deploy.contents import ImageSpec
from toolkit.deploy.dockerfile import BACKEND_LABEL, base_image_named
from toolkit.deploy.image import build_image, find_built_image, tag_image
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError
from toolkit.execution.channel import Worker, worker_settings
from toolkit.execution.container import ContainerWorker
from toolkit.execution.engine import Engine, connect
from toolkit.execution.limits import Limits, machine_within, parse_limits
from toolkit.execution.process import ProcessWorker
from toolkit.execution.ready import ready_environment, settle_switch
from toolkit.hardware import Machine, default_threads, detect

if TYPE_CHECKING:
    from docker.models.images import Image

_INSPECTION_SECONDS = 120


@dataclass(frozen=True)
class RuntimeSpec:
    """Where a command runs its models: on which backends, in which executor, within what limits."""

    # With no names, each model runs on its default backend.
    backends: Sequence[str] = ()
    container: bool = False
    image: str | None = None
    base_image: str | None = None
    cpus: float | None = None
    cpuset: str | None = None
    numa_node: int | None = None
    memory: str | int | None = None

    @classmethod
    def taken_from(cls, arguments: dict[str, Any], backends: Sequence[str]) -> Self:
        """Remove the executor's options from a function's keyword arguments."""
        names = [own.name for own in fields(cls)[1:] if own.name in arguments]
        return cls(backends, **{name: arguments.pop(name) for name in names})


@dataclass(frozen=True)
class Launcher(ABC):
    """Starts the workers of one backend, once its environment or its image is ready."""

    backend: Backend
    limits: Limits
    # The machine as the workers see it, and the versions of their packages.
    machine: Machine
    versions: Mapping[str, str]
    image_id: str | None

    @abstractmethod
    def start(
        self, threads: int, folders: Sequence[Path], cpus: Sequence[int] | None = None, of: int = 1
    ) -> Worker:
        """Start a worker that can read `folders`. It is one `of` so many that share the limits."""

    def has_checked(self, bundle: Bundle) -> bool:
        """Return whether the Bundle is known to have passed its parity check here."""
        return False


@dataclass(frozen=True)
class ProcessLauncher(Launcher):
    environment: Environment

    def start(
        self, threads: int, folders: Sequence[Path], cpus: Sequence[int] | None = None, of: int = 1
    ) -> Worker:
        return ProcessWorker(self.environment, threads, cpus or self.limits.cpuset)

    def has_checked(self, bundle: Bundle) -> bool:
        return is_checked(bundle, self.backend, self.environment)


@dataclass(frozen=True)
class ContainerLauncher(Launcher):
    image_id: str
    engine: Engine

    def start(
        self, threads: int, folders: Sequence[Path], cpus: Sequence[int] | None = None, of: int = 1
    ) -> Worker:
        build, limits = self.backend.build, self.limits.shared_by(of)
        env = variables(build, detect()) | worker_settings(build, threads)
        return ContainerWorker(self.engine, self.image_id, limits, env, cpus, folders)


class Executor(ABC):
    """Gets each backend ready to run, the first time that a job asks for it."""

    name: str
    # The image that the user named with --image, if any.
    image: "Image | None" = None

    def __init__(self, limits: Limits, backends: Sequence[str] = ()) -> None:
        self.limits, self._named = limits, backends
        self._launchers: dict[str, Launcher] = {}

    @property
    def machine(self) -> Machine:
        """The machine as the workers see it."""
        launcher = next(iter(self._launchers.values()), None)
        return launcher.machine if launcher else machine_within(self.limits)

    @property
    def image_backend(self) -> str | None:
        """The backend in the image that the user named, if it holds only one."""
        names = self.image.labels[BACKEND_LABEL].split() if self.image else []
        return names[0] if len(names) == 1 else None

    @property
    def backends(self) -> list[Backend]:
        """The backends that the user named, or else the one in their image, if any."""
        return [BACKENDS[name] for name in self._named or filter(None, [self.image_backend])]

    def launcher(self, backend: Backend) -> Launcher:
        if backend.name not in self._launchers:
            self._launchers[backend.name] = self._prepare(backend)
        return self._launchers[backend.name]

    @abstractmethod
    def _prepare(self, backend: Backend) -> Launcher: ...


class ProcessExecutor(Executor):
    name = "process"

    def _prepare(self, backend: Backend) -> Launcher:
        environment, limits = ready_environment(backend), self.limits
        machine = machine_within(limits)
        return ProcessLauncher(backend, limits, machine, environment.versions, None, environment)


class ContainerExecutor(Executor):
    name = "container"

    def __init__(self, limits: Limits, engine: Engine, runtime: RuntimeSpec) -> None:
        super().__init__(limits, runtime.backends)
        self.engine = engine
        self._base_image = base_image_named(runtime.base_image)
        self.image = find_built_image(engine, runtime.image) if runtime.image else None

    def image_id(self, backend: Backend) -> str:
        """Return the id of the image that runs `backend`, building one if none was named."""
        if launcher := self._launchers.get(backend.name):
            return str(launcher.image_id)
        if self.image is None:
            spec = ImageSpec.bare(backend, [detect()], self._base_image)
            image = build_image(self.engine, spec)
            tag_image(self.engine, image, spec.default_tag)
            return str(image.id)
        if backend.name not in (held := self.image.labels[BACKEND_LABEL].split()):
            raise InputError(
                f"The image holds {' and '.join(held)}, not {backend.name}.",
                "Leave out --backend, or use --container to have the images built.",
            )
        return str(self.image.id)

    def _prepare(self, backend: Backend) -> Launcher:
        image_id = self.image_id(backend)
        packages = [pin.partition("==")[0] for pin in backend.build.runtime()]

        def start(threads: int, env: Mapping[str, str]) -> Worker:
            settings = {**worker_settings(backend.build, threads), **env}
            return ContainerWorker(self.engine, image_id, self.limits, settings)

        with start(1, {}) as worker:
            machine, versions = worker.send(inspect_container, packages).result(_INSPECTION_SECONDS)
        threads = default_threads(machine)
        settle_switch(backend, threads, partial(start, threads))
        return ContainerLauncher(backend, self.limits, machine, versions, image_id, self.engine)


@contextmanager
def open_executor(runtime: RuntimeSpec) -> Iterator[Executor]:
    limits = parse_limits(runtime.cpus, runtime.cpuset, runtime.numa_node, runtime.memory)
    if runtime.image is not None:
        checked_reference(runtime.image, "--image")
    if runtime.container or runtime.image:
        with connect() as engine:
            yield ContainerExecutor(limits, engine, runtime)
    elif runtime.memory or runtime.base_image:
        option = "--memory" if runtime.memory else "--base-image"
        raise InputError(f"{option} is for containers.", "Add --container.")
    else:
        yield ProcessExecutor(limits, runtime.backends)


def check_parity(
    launcher: Launcher, bundle: Bundle, backend: Backend, timeout: float | None = None
) -> None:
    """Refuse a Bundle that does not reproduce its reference outputs in this launcher's workers."""
    if not launcher.has_checked(bundle):
        with launcher.start(default_threads(launcher.machine), [bundle.path]) as worker:
            worker.send(check, bundle.at(worker.inside(bundle.path)), backend.name).result(timeout)


def inspect_container(packages: list[str]) -> tuple[Machine, dict[str, str]]:
    """Return the machine and the packages' versions, as a worker in a container finds them."""
    return detect(), {name: metadata.version(name) for name in packages}
