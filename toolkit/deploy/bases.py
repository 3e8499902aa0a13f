"""Finding out which Python and C library a base image has, which decides the wheels it needs."""

import re
import tarfile
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from toolkit.deploy.contents import ImageSpec
from toolkit.deploy.dockerfile import PYTHONS
from toolkit.deploy.references import name_and_tag
from toolkit.errors import InputError, SystemFault
from toolkit.execution.container import ContainerSpec, create_container, run_container
from toolkit.execution.engine import Engine, connect

if TYPE_CHECKING:
    from docker.models.containers import Container


@dataclass(frozen=True)
class Base:
    python: str
    # The minor version of glibc 2.
    glibc: int
    # Whether the Dockerfile may have to install Python, a compiler or libgomp.
    needs_network: bool = True
    # Whether the builder can run the base's programs. If it cannot, the path of Python is needed.
    can_run: bool = True
    python_path: str = ""


# The Python that the Dockerfile installs on each release of a distribution, and its glibc.
_RELEASES = {
    ("debian", "12"): Base("3.11", 36),
    ("debian", "13"): Base("3.13", 41),
    ("ubuntu", "22"): Base("3.11", 35),
    ("ubuntu", "24"): Base("3.12", 39),
    ("rhel", "8"): Base("3.12", 28),
    ("rhel", "9"): Base("3.12", 34),
    ("rhel", "10"): Base("3.12", 39),
}
_CODE_NAMES = {"bookworm": "12", "trixie": "13", "jammy": "22", "noble": "24"}
# The glibc of the releases that the official Python images are built on.
_PYTHON_IMAGES = {"buster": 28, "bullseye": 31, "bookworm": 36, "trixie": 41}
_RHEL_FAMILY = r"rhel|ubi|rocky|alma|centos|oracle"
_OLDEST_GLIBC = 28

# Prints NAME=VALUE lines, in the manner of /etc/os-release.
_INSPECTION_SCRIPT = f"""
cat /etc/os-release
echo "GLIBC=$(getconf GNU_LIBC_VERSION)"
echo "COMPILER=$(command -v g++)"
echo "LIBGOMP=$(PATH="$PATH:/sbin" ldconfig -p | grep -c "libgomp.so.1 ")"
for name in {" ".join(PYTHONS)}; do
    "$name" -c 'import sys, venv
if sys.version_info < (3, 11): sys.exit(1)
print("PYTHON=3.%d" % sys.version_info[1])' 2>/dev/null && break
done
exit 0
"""


def describe_base(spec: ImageSpec) -> Base:
    """Describe the base image by its name, and turn to an engine only if that does not tell."""
    if base := base_from_name(spec.base_image):
        return base
    with connect() as engine:
        # The context may go to a builder that can run the platform, even if this engine cannot.
        return replace(inspect_base(engine, spec)[1], can_run=True)


def inspect_base(engine: Engine, spec: ImageSpec) -> tuple[str, Base]:
    """Pull the base image if need be, and return its id and what it holds."""
    image_id = _local_base(engine, spec)
    if image_id is None:
        engine.pull(spec.base_image, spec.platform, "--base-image")
        image_id = _local_base(engine, spec)
    if image_id is None:
        raise InputError(
            f"The base image {spec.base_image} is not for {spec.platform}.",
            "Choose another --base-image.",
        )
    inspection = ContainerSpec(
        image_id, ["-c", _INSPECTION_SCRIPT], entrypoint="/bin/sh", platform=spec.platform
    )
    if spec.arch == engine.arch:
        return image_id, _base_from_facts(_facts(run_container(engine, inspection)[1]), spec)
    # Without an emulator, some engines refuse to start it, and in others it ends at once.
    with suppress(SystemFault):
        if "GLIBC" in (facts := _facts(run_container(engine, inspection)[1])):
            return image_id, _base_from_facts(facts, spec)
    with create_container(engine, inspection) as container, engine.errors("read the base image"):
        return image_id, _base_from_files(container, spec)


def _local_base(engine: Engine, spec: ImageSpec) -> str | None:
    """Return the base image's id, if the engine has it for the image's platform."""
    image = engine.local_image(spec.base_image)
    if image is None:
        return None
    if image.attrs.get("Architecture") == spec.arch:
        return str(image.id)
    if not engine.uses_containerd:
        return None
    # That store keeps several platforms under one id, and describes only the engine's own.
    trial = ContainerSpec(str(image.id), ["true"], platform=spec.platform)
    with suppress(SystemFault), create_container(engine, trial):
        return str(image.id)
    return None


def base_from_name(reference: str) -> Base | None:
    name, tag = name_and_tag(reference)
    if name.split("/")[-1] == "python":
        version = re.match(r"3\.(1[1-9])\b(\.[0-3]\b)?", tag)
        if version is None or "alpine" in tag:
            return None
        # A tag that names no release has been on bookworm or a later one since Python 3.11.4.
        unnamed = "bullseye" if version[0].startswith("3.11.") else "bookworm"
        release = next((own for own in _PYTHON_IMAGES if own in tag), unnamed)
        return Base(f"3.{version[1]}", _PYTHON_IMAGES[release])
    # Only a distribution's own image counts, since one built on it may have another Python.
    text = " ".join([*name.split("/")[-2:], tag])
    family = rf"\b(debian|ubuntu|{_RHEL_FAMILY})(?:linux)? ?(?:stream)?"
    if found := re.search(rf"{family}({'|'.join(_CODE_NAMES)}|\d+)", text):
        return _release(found[1], _CODE_NAMES.get(found[2], found[2]))
    return None


def _facts(text: str) -> dict[str, str]:
    return dict(re.findall(r'^(\w+)="?([^"\n]*)', text, re.MULTILINE))


def _base_from_facts(facts: dict[str, str], spec: ImageSpec) -> Base:
    glibc = re.match(r"glibc 2\.(\d+)", facts.get("GLIBC", ""))
    if glibc and int(glibc[1]) >= _OLDEST_GLIBC:
        if "PYTHON" in facts:
            lacks_compiler = spec.needs_compiler and not facts["COMPILER"]
            lacks_libgomp = spec.build.needs_libgomp and facts["LIBGOMP"] == "0"
            return Base(facts["PYTHON"], int(glibc[1]), lacks_compiler or lacks_libgomp)
        if release := _release_in(facts):
            return release
    raise InputError(
        f"The base image {spec.base_image} is {facts.get('PRETTY_NAME', 'of an unknown kind')}, "
        "so it is not known which wheels suit it.",
        "Use python:3.12-slim, Debian 12 or 13, Ubuntu 22.04 or 24.04, the RHEL family from 8, or "
        "any image with glibc 2.28 and Python 3.11 or later.",
    )


def _base_from_files(container: "Container", spec: ImageSpec) -> Base:
    """Describe a base that the engine cannot run. Nothing can be installed in it by apt or dnf."""
    folders = ("/usr/local/bin", "/usr/bin")
    paths = (_real_path(container, f"{own}/{name}") for name in PYTHONS for own in folders)
    python = next(filter(None, (re.fullmatch(r".*python(3\.1[1-9])", own) for own in paths)), None)
    libraries = (f"/usr/lib/{spec.targets[0].arch}-linux-gnu", "/usr/lib64")
    lacks = {
        "Python 3.11 or later": python is None,
        "a C++ compiler": spec.needs_compiler and not _real_path(container, "/usr/bin/g++"),
        "libgomp": spec.build.needs_libgomp
        and not any(_real_path(container, f"{own}/libgomp.so.1") for own in libraries),
    }
    if python is None or any(lacks.values()):
        raise SystemFault(
            f"The base image {spec.base_image} lacks {' and '.join(filter(lacks.get, lacks))}, and "
            f"the engine cannot run {spec.platform} to install that.",
            "Choose a --base-image that has it, give the engine QEMU, or build on such a machine.",
        )
    facts = _facts(_read(container, "/etc/os-release"))
    if facts.get("ID") == "alpine":
        return _base_from_facts(facts, spec)
    known = _release_in(facts) or base_from_name(spec.base_image) or Base("", _OLDEST_GLIBC)
    found = replace(known, python=python[1], python_path=python[0])
    return replace(found, needs_network=False, can_run=False)


def _real_path(container: "Container", path: str) -> str:
    """Return the file that a path in a container leads to, or "" if there is none."""
    from docker.errors import NotFound

    try:
        chunks, status = container.get_archive(path)
    except NotFound:
        return ""
    # The connection is free again only once the answer has been read.
    for _ in chunks:
        pass
    target = (status or {}).get("linkTarget") or ""
    return str(PurePosixPath(path).parent / target) if target else path


def _read(container: "Container", path: str) -> str:
    if not (found := _real_path(container, path)):
        return ""
    with tarfile.open(fileobj=BytesIO(b"".join(container.get_archive(found)[0]))) as archive:
        file = archive.extractfile(archive.getmembers()[0])
        return file.read().decode(errors="replace") if file else ""


def _release_in(facts: dict[str, str]) -> Base | None:
    major = facts.get("VERSION_ID", "").split(".")[0]
    return _release(facts.get("ID", "").replace("ol", "oracle"), major)


def _release(family: str, major: str) -> Base | None:
    return _RELEASES.get(("rhel" if re.match(_RHEL_FAMILY, family) else family, major))
