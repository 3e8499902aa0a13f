"""The CPU and memory limits of a process's control groups, versions 1 and 2."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from toolkit.hardware.cpulist import parse_list
from toolkit.hardware.readers.text import whole_number
from toolkit.hardware.readers.trees import Tree

# Version 1 writes "no limit" as a number near 2**63.
_UNLIMITED_BYTES = 2**62
_CPUSET_FILES = ("cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus")
# How /proc/self/cgroup names the version 2 hierarchy.
_UNIFIED = ""


@dataclass(frozen=True)
class Limits:
    cpuset: frozenset[int] | None
    cpu_quota: float | None
    memory_bytes: int | None


@dataclass(frozen=True)
class _Mount:
    point: str
    controllers: tuple[str, ...]
    root: str = "/"


_USUAL_MOUNTS = (
    _Mount("/sys/fs/cgroup", (_UNIFIED,)),
    _Mount("/sys/fs/cgroup/cpu", ("cpu",)),
    _Mount("/sys/fs/cgroup/cpu,cpuacct", ("cpu",)),
    _Mount("/sys/fs/cgroup/cpuset", ("cpuset",)),
    _Mount("/sys/fs/cgroup/memory", ("memory",)),
)


def read_limits(tree: Tree) -> Limits:
    folders = partial(_folders, tree)
    # The nearest cpuset counts alone: a version 2 partition takes its CPUs from its parent.
    cpusets = (tree.read(f"{f}/{name}") for f in folders("cpuset") for name in _CPUSET_FILES)
    quotas = (_quota(tree, folder) for folder in folders("cpu"))
    memory = (
        whole_number(tree.read(f"{folder}/{name}"))
        for folder in folders("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return Limits(
        cpuset=next((parse_list(text) for text in cpusets if text), None),
        cpu_quota=min(filter(None, quotas), default=None),
        memory_bytes=min((n for n in memory if n and n < _UNLIMITED_BYTES), default=None),
    )


def quota_folders(tree: Tree) -> list[str]:
    """Return the folders of this process's groups that have a CPU quota."""
    return [folder for folder in _folders(tree, "cpu") if _quota(tree, folder)]


def throttled_seconds(tree: Tree, folders: Sequence[str]) -> float:
    """Return how long the quotas in `folders` have paused their groups, summed over CPUs."""
    seconds = 0.0
    for folder in dict.fromkeys(folders):
        text = tree.read(f"{folder}/cpu.stat") or ""
        # Version 2 counts microseconds, and version 1 nanoseconds.
        if match := re.search(r"^throttled_(usec|time) ([0-9]+)$", text, re.MULTILINE):
            seconds += int(match[2]) / (1e6 if match[1] == "usec" else 1e9)
    return seconds


def _folders(tree: Tree, controller: str) -> Iterator[str]:
    mounts, groups = list(_mounts(tree)) or list(_USUAL_MOUNTS), _memberships(tree)
    for hierarchy in (controller, _UNIFIED):
        group = groups.get(hierarchy) or groups.get(controller, "/")
        for mount in mounts:
            if hierarchy in mount.controllers:
                yield from _group_and_ancestors(mount, group)


def _memberships(tree: Tree) -> dict[str, str]:
    groups = {"cpuset": tree.read("proc/self/cpuset") or "/"}
    for line in (tree.read("proc/self/cgroup") or "").splitlines():
        if match := re.fullmatch(r"[0-9]+:([^:]*):(.*)", line):
            groups |= dict.fromkeys(match[1].split(","), match[2])
    return groups


def _mounts(tree: Tree) -> Iterator[_Mount]:
    if table := tree.read("proc/self/mountinfo"):
        pattern = r"(?:\S+ ){3}(?P<root>\S+) (?P<point>\S+) .* - (?P<type>cgroup2?) \S* (?P<on>\S+)"
    else:
        table = tree.read("proc/mounts") or tree.read("proc/self/mounts") or ""
        pattern = r"\S+ (?P<root>)(?P<point>\S+) (?P<type>cgroup2?) (?P<on>\S+)"
    for line in table.splitlines():
        if match := re.match(pattern, line):
            controllers = [_UNIFIED] if match["type"] == "cgroup2" else match["on"].split(",")
            yield _Mount(
                _unescape(match["point"]), tuple(controllers), _unescape(match["root"]) or "/"
            )


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _group_and_ancestors(mount: _Mount, group: str) -> list[str]:
    """Return the folders of a group and of its visible ancestors, nearest first."""
    path = PurePosixPath(group)
    # A container may see its own group as the mount while /proc gives the host's path to it.
    if not path.is_relative_to(mount.root) or ".." in path.relative_to(mount.root).parts:
        return [mount.point]
    below = path.relative_to(mount.root)
    return [str(mount.point / folder) for folder in (below, *below.parents)]


def _quota(tree: Tree, folder: str) -> float | None:
    words = (tree.read(f"{folder}/cpu.max") or "").split() or [
        tree.read(f"{folder}/cpu.cfs_{name}_us") or "" for name in ("quota", "period")
    ]
    quota, period = whole_number(words[0]), whole_number(words[-1])
    return quota / period if quota and period and len(words) == 2 else None
