"""Where a job runs: in a local process or in a container, within limits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from toolkit.backends import Backend
from toolkit.backends.checks.loading import check, is_checked
from toolkit.builds.catalog import Build
from toolkit.builds.environments import Environment
from toolkit.builds.settings import variables
from toolkit.bundle import Bundle
from toolkit.deploy.dockerfile import BACKEND_LABEL, ImageSpec, base_image_named
from toolkit.deploy.image import build_image, tag_image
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

_LOOK_SECONDS = 120


@dataclass(frozen=True)
class ExecutorOptions:
    """The options that say where to run."""

    container: bool = False
    image: str | None = None
    base_image: str | None = None
    cpus: float | None = None
    cpuset: str | None = None
    numa_node: int | None = None
    memory: str | int | None = None

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "ExecutorOptions":
        """Remove these options from a function's keyword arguments."""
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})


class Launcher(Protocol):
    """One backend, ready to run."""

    @property
    def machine(self) -> Machine: ...
    @property
    def versions(self) -> Mapping[str, str]: ...
    @property
    def image_id(self) -> str | None: ...

    def start(
        self, threads: int, folders: Sequence[Path], cpus: Sequence[int] | None = None, of: int = 1
    ) -> Worker:
        """A worker that can read `folders`. It is one `of` so many that share the limits."""

    def has_checked(self, bundle: Bundle) -> bool:
        """Whether the Bundle is known to have passed its replay here."""


@dataclass(frozen=True)
class ProcessLauncher:
    backend: Backend
    environment: Environment
    limits: Limits
    machine: Machine
    image_id: None = None

    @property
    def versions(self) -> Mapping[str, str]:
        return self.environment.versions

    def start(
        self, threads: int, folders: Sequence[Path], cpus: Sequence[int] | None = None, of: int = 1
    ) -> Worker:
        return ProcessWorker(self.environment, threads, cpus or self.limits.cpuset)

    def has_checked(self, bundle: Bundle) -> bool:
        return is_checked(bundle, self.backend, self.environment)


@dataclass(frozen=True)
class ContainerLauncher:
    build: Build
    engine: Engine
    image_id: str
    limits: Limits
    machine: Machine
    versions: Mapping[str, str]

    def start(
        self, threads: int, folders: Sequence[Path], cpus: Sequence[int] | None = None, of: int = 1
    ) -> Worker:
        limits = self.limits.shared_by(of)
        env = variables(self.build, detect()) | worker_settings(self.build, threads)
        return ContainerWorker(self.engine, self.image_id, limits, env, cpus, folders)

    def has_checked(self, bundle: Bundle) -> bool:
        return False


class Executor:
    """Makes each backend ready in the chosen kind of place, once."""

    def __init__(self, limits: Limits, engine: Engine | None, where: ExecutorOptions) -> None:
        self.name = "container" if engine else "process"
        self.limits, self.engine = limits, engine
        self._base_image = base_image_named(where.base_image) if engine else ""
        self.image = _given_image(engine, where.image) if engine and where.image else None
        self._places: dict[str, Launcher] = {}

    @property
    def machine(self) -> Machine:
        """As the jobs see it."""
        place = next(iter(self._places.values()), None)
        return place.machine if place else machine_within(self.limits)

    @property
    def image_backend(self) -> str | None:
        """The only backend there is, when an image was given."""
        return self.image.labels[BACKEND_LABEL] if self.image else None

    def launcher(self, backend: Backend) -> Launcher:
        if backend.name not in self._places:
            self._places[backend.name] = self._prepare(backend)
        return self._places[backend.name]

    def image_for(self, backend: Backend) -> str:
        assert self.engine
        if self.image is None:
            spec = ImageSpec(backend, detect(), self._base_image)
            image = build_image(self.engine, spec)
            tag_image(self.engine, image, spec.default_tag)
            return str(image.id)
        if self.image_backend != backend.name:
            raise InputError(
                f"The image holds {self.image_backend}, not {backend.name}.",
                "Leave out --backend, or use --container to have the images built.",
            )
        return str(self.image.id)

    def _prepare(self, backend: Backend) -> Launcher:
        if self.engine is None:
            environment = ready_environment(backend)
            return ProcessLauncher(backend, environment, self.limits, machine_within(self.limits))
        engine, image, build = self.engine, self.image_for(backend), backend.build
        packages = [pin.partition("==")[0] for pin in build.runtime()]

        def start(threads: int, env: Mapping[str, str]) -> Worker:
            settings = {**worker_settings(build, threads), **env}
            return ContainerWorker(engine, image, self.limits, settings, None, ())

        with start(1, {}) as worker:
            machine, versions = worker.send(look_around, packages).result(_LOOK_SECONDS)
        threads = default_threads(machine)
        settle_switch(backend, threads, partial(start, threads))
        return ContainerLauncher(build, engine, image, self.limits, machine, versions)


@contextmanager
def open_executor(where: ExecutorOptions) -> Iterator[Executor]:
    limits = parse_limits(where.cpus, where.cpuset, where.numa_node, where.memory)
    if where.image is not None:
        checked_reference(where.image, "--image")
    if where.container or where.image:
        with connect() as engine:
            yield Executor(limits, engine, where)
    elif where.memory or where.base_image:
        option = "--memory" if where.memory else "--base-image"
        raise InputError(f"{option} is for containers.", "Add --container.")
    else:
        yield Executor(limits, None, where)


def check_parity(
    place: Launcher, bundle: Bundle, backend: Backend, timeout: float | None = None
) -> None:
    """Refuse a Bundle that does not reproduce its reference outputs in `place`."""
    if not place.has_checked(bundle):
        with place.start(default_threads(place.machine), [bundle.path]) as worker:
            worker.send(check, bundle.at(worker.inside(bundle.path)), backend.name).result(timeout)


def look_around(packages: list[str]) -> tuple[Machine, dict[str, str]]:
    """Runs in a container, to learn what its limits leave of the machine."""
    return detect(), {name: metadata.version(name) for name in packages}


def _given_image(engine: Engine, reference: str) -> "Image":
    image = engine.local_image(reference) or engine.pull(reference, None, "--image")
    if BACKEND_LABEL not in image.labels:
        raise InputError(
            f"{reference} was not made by `toolkit build`.",
            "To build on it, use --container with --base-image.",
        )
    if image.attrs["Architecture"] != engine.arch:
        raise InputError(
            f"{reference} is for {image.attrs['Architecture']}, and this machine is {engine.arch}.",
            "Measure it on such a machine: under emulation, timings mean nothing.",
        )
    return image
