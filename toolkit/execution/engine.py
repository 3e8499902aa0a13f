"""Finding a Docker or Podman engine, and explaining its errors."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit import progress
from toolkit.errors import InputError, SystemFault, first_words

if TYPE_CHECKING:
    from docker import DockerClient
    from docker.models.images import Image

_DOCKER_SOCKET = Path("/var/run/docker.sock")
_ANSWER_SECONDS = 10
_WORK_SECONDS = 600


@dataclass(frozen=True)
class Engine:
    client: "DockerClient"
    # The engine's warnings that the user has been shown.
    warnings: set[str] = field(default_factory=set, compare=False)

    @cached_property
    def arch(self) -> str:
        """The engine's architecture, as images name it: amd64 or arm64."""
        return str(self.client.version()["Arch"])

    @cached_property
    def user(self) -> str:
        """The user to run containers as, so that the files they make belong to the caller."""
        security = self.client.info().get("SecurityOptions") or ()
        rootless = any("rootless" in option for option in security)
        return "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"

    @cached_property
    def uses_containerd(self) -> bool:
        """Whether Docker keeps its images in containerd, as it does by default from release 29."""
        status = self.client.info().get("DriverStatus") or ()
        return any("io.containerd.snapshotter" in value for _, value in status)

    @contextmanager
    def errors(self, action: str) -> Iterator[None]:
        """Turn the client's exceptions into an error that says which action failed."""
        from docker.errors import DockerException
        from requests import RequestException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (DockerException, RequestException, HTTPError) as error:
            cause = getattr(error, "explanation", None) or first_words(error)
            raise SystemFault(
                f"The container engine could not {action}: {cause}",
                "Check it with `docker info`. To run jobs, it must be on this machine.",
            ) from error

    def local_image(self, reference: str) -> "Image | None":
        from docker.errors import NotFound

        with self.errors(f"look up {reference}"):
            try:
                return self.client.images.get(reference)
            except NotFound:
                return None

    def pull(self, reference: str, platform: str | None, option: str) -> "Image":
        """Pull an image. `option` is the flag that named it, for the error message."""
        from docker.errors import APIError

        cause = ""
        with progress.step(f"Pulling {reference}") as advance, self.errors(f"pull {reference}"):
            try:
                pull = self.client.api.pull
                for event in pull(reference, platform=platform, stream=True, decode=True):
                    advance(0, event.get("status", ""))
                    cause = event.get("error", cause)
            except APIError as error:
                cause = str(error.explanation)
        if not cause and (image := self.local_image(reference)):
            return image
        is_absent = re.search("not found|unknown|denied|unauthorized|auth|no matching", cause)
        raise (InputError if is_absent else SystemFault)(
            f"The engine has no image {reference}{f' for {platform}' if platform else ''}, and "
            f"could not pull it: {cause[:300]}",
            f"Check {option}, the network and `docker login`; or load the image by hand.",
        )


@contextmanager
def connect() -> Iterator[Engine]:
    """Connect to the engine that DOCKER_HOST or the Docker context names, or else a local one."""
    import docker

    address = _find_address()
    try:
        if not os.environ.get("DOCKER_HOST") and address.startswith("unix://"):
            client = docker.DockerClient(address, timeout=_ANSWER_SECONDS)
        else:
            client = docker.from_env(timeout=_ANSWER_SECONDS)
    except (docker.errors.DockerException, ImportError) as error:
        raise _unreachable(address, error) from error
    with closing(client):
        client.api.timeout = _WORK_SECONDS
        yield Engine(client)


def _find_address() -> str:
    from docker.context import ContextAPI
    from docker.context.config import get_current_context_name

    if host := os.environ.get("DOCKER_HOST"):
        return host
    name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name()
    if name != "default":
        chosen = ContextAPI.get_context(name)
        if chosen is None:
            raise SystemFault(
                f"There is no Docker context named {name!r}.", "`docker context ls` lists them."
            )
        return str(chosen.Host)
    # The SDK knows only of Docker's own socket, and not those of rootless Docker or Podman.
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    others = (runtime / "docker.sock", runtime / "podman/podman.sock", "/run/podman/podman.sock")
    found = (path for path in (_DOCKER_SOCKET, *others) if os.path.exists(path))  # noqa: PTH110
    return f"unix://{next(found, _DOCKER_SOCKET)}"


def _unreachable(address: str, error: Exception) -> SystemFault:
    if "Permission denied" in str(error):
        return SystemFault(
            f"This user may not use the container engine at {address}.",
            "Join the group that owns that socket (usually `docker`) and log in again, or use "
            "rootless Docker or Podman.",
        )
    is_absent = re.search("No such file|Connection refused", str(error))
    cause = "." if is_absent else f": {first_words(error)}"
    return SystemFault(
        f"No container engine answers at {address}{cause}",
        "Start Docker, or Podman's socket (`systemctl --user start podman.socket`), or set "
        "DOCKER_HOST. `toolkit build --context DIR` writes the files for any other builder.",
    )
