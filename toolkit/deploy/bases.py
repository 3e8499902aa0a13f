"""Which Python and C library a base image will have, which decides the wheels that it needs."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolkit.deploy.dockerfile import PYTHONS, ImageSpec
from toolkit.deploy.references import name_and_tag
from toolkit.errors import InputError
from toolkit.execution.container import output_of
from toolkit.execution.engine import Engine

if TYPE_CHECKING:
    from docker.models.images import Image


@dataclass(frozen=True)
class Base:
    python: str
    # The minor version of glibc 2.
    glibc: int
    # Whether the Dockerfile must install Python or a compiler.
    needs_network: bool = True


# A release's own Python from 3.11 up (the one that the Dockerfile installs), and its glibc.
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

_PROBE = f"""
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


def base_from_name(reference: str) -> Base | None:
    name, tag = name_and_tag(reference)
    if name.split("/")[-1] == "python":
        version = re.match(r"3\.(1[1-9])\b", tag)
        return Base(version[0], _OLDEST_GLIBC) if version and "alpine" not in tag else None
    # Only a distribution's own image: one that was built on it may have another Python.
    text = " ".join([*name.split("/")[-2:], tag])
    family = rf"\b(debian|ubuntu|{_RHEL_FAMILY})(?:linux)? ?(?:stream)?"
    if found := re.search(rf"{family}({'|'.join(_CODE_NAMES)}|\d+)", text):
        return _release(found[1], _CODE_NAMES.get(found[2], found[2]))
    return None


def base_from_image(engine: Engine, image: "Image", spec: ImageSpec) -> Base:
    printed = output_of(engine, str(image.id), ["/bin/sh", "-c", _PROBE])
    facts = dict(re.findall(r'^(\w+)="?([^"\n]*)', printed, re.MULTILINE))
    glibc = re.match(r"glibc 2\.(\d+)", facts.get("GLIBC", ""))
    if glibc and int(glibc[1]) >= _OLDEST_GLIBC:
        if "PYTHON" in facts:
            lacks_compiler = spec.backend.compiles is not None and not facts["COMPILER"]
            return Base(facts["PYTHON"], int(glibc[1]), lacks_compiler)
        major = facts.get("VERSION_ID", "").split(".")[0]
        if release := _release(facts.get("ID", "").replace("ol", "oracle"), major):
            return release
    raise unsupported(spec.base_image, facts.get("PRETTY_NAME", "of an unknown kind"))


def unsupported(reference: str, what: str) -> InputError:
    return InputError(
        f"The base image {reference} is {what}, so it is not known which wheels suit it.",
        "Use python:3.12-slim, Debian 12 or 13, Ubuntu 22.04 or 24.04, the RHEL family from 8, or "
        "any image with glibc 2.28 and Python 3.11 or later.",
    )


def _release(family: str, major: str) -> Base | None:
    return _RELEASES.get(("rhel" if re.match(_RHEL_FAMILY, family) else family, major))
