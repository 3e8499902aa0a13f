"""Finding out which Python and C library a base image has, which decides the wheels it needs."""

import re
from dataclasses import dataclass

from toolkit.deploy.dockerfile import PYTHONS, ImageSpec
from toolkit.deploy.references import name_and_tag
from toolkit.errors import InputError
from toolkit.execution.container import STDOUT, ContainerSpec, start_container
from toolkit.execution.engine import Engine, connect


@dataclass(frozen=True)
class Base:
    python: str
    # The minor version of glibc 2.
    glibc: int
    # Whether the Dockerfile may have to install Python or a compiler.
    needs_network: bool = True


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
_RHEL_FAMILY = r"rhel|ubi|rocky|alma|centos|oracle"
_OLDEST_GLIBC = 28

# Prints NAME=VALUE lines, in the manner of /etc/os-release.
_INSPECTION_SCRIPT = f"""
cat /etc/os-release
echo "GLIBC=$(getconf GNU_LIBC_VERSION)"
echo "COMPILER=$(command -v g++)"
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
        return inspect_base(engine, spec)[1]


def inspect_base(engine: Engine, spec: ImageSpec) -> tuple[str, Base]:
    """Pull the base image if need be, and return its id and what it holds."""
    image = engine.local_image(spec.base_image)
    if image is None or image.attrs["Architecture"] != spec.arch:
        image = engine.pull(spec.base_image, spec.platform, "--base-image")
    if image.attrs["Architecture"] != spec.arch:
        raise InputError(
            f"The base image {spec.base_image} is not for {spec.platform}.",
            "Choose another --base-image.",
        )
    # An image for another architecture runs only under emulation, so its name is tried first.
    base = None if spec.arch == engine.arch else base_from_name(spec.base_image)
    return str(image.id), base or _base_from_image(engine, str(image.id), spec)


def base_from_name(reference: str) -> Base | None:
    name, tag = name_and_tag(reference)
    if name.split("/")[-1] == "python":
        version = re.match(r"3\.(1[1-9])\b", tag)
        return Base(version[0], _OLDEST_GLIBC) if version and "alpine" not in tag else None
    # Only a distribution's own image counts, since one built on it may have another Python.
    text = " ".join([*name.split("/")[-2:], tag])
    family = rf"\b(debian|ubuntu|{_RHEL_FAMILY})(?:linux)? ?(?:stream)?"
    if found := re.search(rf"{family}({'|'.join(_CODE_NAMES)}|\d+)", text):
        return _release(found[1], _CODE_NAMES.get(found[2], found[2]))
    return None


def _base_from_image(engine: Engine, image_id: str, spec: ImageSpec) -> Base:
    inspection = ContainerSpec(image_id, ["-c", _INSPECTION_SCRIPT], entrypoint="/bin/sh")
    with start_container(engine, inspection) as container:
        printed = b"".join(data for source, data in container.output() if source == STDOUT)
    facts = dict(re.findall(r'^(\w+)="?([^"\n]*)', printed.decode(errors="replace"), re.MULTILINE))
    glibc = re.match(r"glibc 2\.(\d+)", facts.get("GLIBC", ""))
    if glibc and int(glibc[1]) >= _OLDEST_GLIBC:
        if "PYTHON" in facts:
            lacks_compiler = spec.backend.compiles is not None and not facts["COMPILER"]
            return Base(facts["PYTHON"], int(glibc[1]), lacks_compiler)
        major = facts.get("VERSION_ID", "").split(".")[0]
        if release := _release(facts.get("ID", "").replace("ol", "oracle"), major):
            return release
    raise InputError(
        f"The base image {spec.base_image} is {facts.get('PRETTY_NAME', 'of an unknown kind')}, "
        "so it is not known which wheels suit it.",
        "Use python:3.12-slim, Debian 12 or 13, Ubuntu 22.04 or 24.04, the RHEL family from 8, or "
        "any image with glibc 2.28 and Python 3.11 or later.",
    )


def _release(family: str, major: str) -> Base | None:
    return _RELEASES.get(("rhel" if re.match(_RHEL_FAMILY, family) else family, major))
