"""Which CPUs share a core, a socket, a cache or a NUMA node, from sys/devices."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from toolkit.hardware.cpulist import parse_list, parse_mask
from toolkit.hardware.readers.text import whole_number
from toolkit.hardware.readers.trees import Tree

_CPU = "sys/devices/system/cpu"
_NODE = "sys/devices/system/node"
# Cores of one kind differ by a few percent in capacity, as their boost clocks do.
_SAME_KIND = 0.85

Cpus = frozenset[int]


@dataclass(frozen=True)
class Topology:
    """Sets of online CPUs. A list is empty where the tree does not describe it."""

    online: Cpus
    cores: list[Cpus]
    sockets: list[Cpus]
    l3_groups: list[Cpus]
    nodes: dict[int, Cpus]
    efficiency: Cpus


def read_topology(tree: Tree, *, intel_hybrid: bool) -> Topology:
    online = _online(tree)

    def siblings(*names: str) -> list[Cpus]:
        return _partition(online, lambda cpu: _cpu_set(tree, f"{_CPU}/cpu{cpu}/topology", names))

    # Sibling sets, not ids: core_id repeats within a socket on some machines.
    cores = siblings("thread_siblings_list", "core_cpus_list", "thread_siblings", "core_cpus")
    return Topology(
        online=online,
        cores=cores,
        sockets=_sockets(tree, online) or siblings("core_siblings_list", "core_siblings"),
        l3_groups=_partition(online, lambda cpu: _cache(tree, cpu, 3), partial=True),
        nodes=_nodes(tree, online),
        efficiency=_efficiency_cpus(tree, online, cores, intel_hybrid),
    )


def _numbered(tree: Tree, folder: str, prefix: str) -> list[int]:
    matches = (re.fullmatch(prefix + "([0-9]{1,4})", name) for name in tree.names(folder))
    return sorted(int(match[1]) for match in matches if match)


def _cpu_set(tree: Tree, folder: str, names: Iterable[str]) -> Cpus:
    for name in names:
        if text := tree.read(f"{folder}/{name}"):
            is_mask = name.endswith(("map", "siblings", "_cpus"))
            try:
                return parse_mask(text) if is_mask else parse_list(text)
            except ValueError as error:
                raise ValueError(f"in {folder}/{name}, {error}") from None
    return frozenset()


def _online(tree: Tree) -> Cpus:
    return _cpu_set(tree, _CPU, ["online"]) or frozenset(
        cpu for cpu in _numbered(tree, _CPU, "cpu") if tree.read(f"{_CPU}/cpu{cpu}/online") != "0"
    )


def _partition(online: Cpus, sharing: Callable[[int], Cpus], partial: bool = False) -> list[Cpus]:
    """Split CPUs into the sets that `sharing` gives, asking once for each set."""
    parts = []
    left = set(online)
    for cpu in sorted(online):
        if cpu not in left:
            continue
        if shared := sharing(cpu):
            parts.append(frozenset((shared | {cpu}) & left))
            left -= parts[-1]
        elif not partial:
            return []
    return parts


def _sockets(tree: Tree, online: Cpus) -> list[Cpus]:
    members: dict[int, set[int]] = {}
    for cpu in online:
        package = whole_number(tree.read(f"{_CPU}/cpu{cpu}/topology/physical_package_id"))
        if package is None:
            return []
        members.setdefault(package, set()).add(cpu)
    return list(map(frozenset, members.values()))


def _cache(tree: Tree, cpu: int, level: int) -> Cpus:
    folder = f"{_CPU}/cpu{cpu}/cache"
    for index in reversed(_numbered(tree, folder, "index")):
        if tree.read(f"{folder}/index{index}/level") == str(level):
            return _cpu_set(tree, f"{folder}/index{index}", ["shared_cpu_list", "shared_cpu_map"])
    return frozenset()


def _nodes(tree: Tree, online: Cpus) -> dict[int, Cpus]:
    numbers = _cpu_set(tree, _NODE, ["online"]) or _numbered(tree, _NODE, "node")
    return {
        node: _cpu_set(tree, f"{_NODE}/node{node}", ["cpulist", "cpumap"]) & online
        for node in sorted(numbers)
    }


def _efficiency_cpus(tree: Tree, online: Cpus, cores: list[Cpus], intel_hybrid: bool) -> Cpus:
    if tree.read("sys/devices/cpu_core/cpus"):
        return online - _cpu_set(tree, "sys/devices/cpu_core", ["cpus"])
    if atoms := _cpu_set(tree, "sys/devices/cpu_atom", ["cpus"]):
        return atoms & online
    capacities = {
        core: capacity
        for core in cores
        if (capacity := whole_number(tree.read(f"{_CPU}/cpu{min(core)}/cpu_capacity")))
    }
    low, high = min(capacities.values(), default=0), max(capacities.values(), default=0)
    if low < _SAME_KIND * high:
        small = [core for core, capacity in capacities.items() if capacity < (low + high) / 2]
    elif intel_hybrid:
        # Intel's small cores share an L2 cache, and each big core has its own.
        small = [core for core in cores if _cache(tree, min(core), 2) > core]
    else:
        small = []
    return frozenset().union(*small) if len(small) < len(cores) else frozenset()
