"""Put a Machine together from a tree that holds `proc/` and `sys/`."""

import re
from collections.abc import Iterable
from dataclasses import replace

from toolkit.hardware.cpulist import parse_list
from toolkit.hardware.machine import CoreGroup, Machine
from toolkit.hardware.readers.cgroups import read_limits
from toolkit.hardware.readers.proc_cpuinfo import may_be_intel_hybrid, read_cpuinfo
from toolkit.hardware.readers.sysfs import Cpus, Topology, read_topology
from toolkit.hardware.readers.text import read_fields
from toolkit.hardware.readers.trees import Tree


def read_linux(tree: Tree, *, arch: str | None = None, affinity: Iterable[int] = ()) -> Machine:
    """Read a tree. The running system passes its `arch` and `affinity`; a capture shows its own."""
    machine = read_cpuinfo(read_fields(tree.read("proc/cpuinfo") or ""), arch)
    if machine is None:
        raise ValueError("its proc/cpuinfo describes no known kind of CPU")
    topology = read_topology(tree, intel_hybrid=may_be_intel_hybrid(machine))
    machine = _with_counts(machine, topology)
    limits = read_limits(tree)

    # Sandboxes may renumber CPUs. Where the sets then disagree, the scheduler obeys the mask.
    mask = frozenset(affinity) or _recorded_affinity(tree)
    allowed = mask & topology.online or mask or topology.online
    if limits.cpuset:
        allowed = allowed & limits.cpuset or allowed or limits.cpuset
    usable = len(allowed) or machine.logical_cpus
    if limits.cpu_quota:
        whole = max(1, int(limits.cpu_quota))
        usable = min(usable or whole, whole)

    memory = re.search(r"^MemTotal:\s*([0-9]{1,15}) kB", tree.read("proc/meminfo") or "", re.M)
    return replace(
        machine,
        usable_cpus=usable,
        allowed_cpus=tuple(sorted(allowed)) or None,
        cpu_quota=limits.cpu_quota,
        memory_bytes=int(memory[1]) * 1024 if memory else None,
        memory_limit_bytes=limits.memory_bytes,
        core_groups=_core_groups(topology, allowed),
    )


def _recorded_affinity(tree: Tree) -> Cpus:
    match = re.search(r"^Cpus_allowed_list:(.*)", tree.read("proc/self/status") or "", re.M)
    return parse_list(match[1] if match else "")


def _with_counts(machine: Machine, topology: Topology) -> Machine:
    machine = replace(
        machine,
        sockets=len(topology.sockets) or machine.sockets,
        numa_nodes=len(topology.nodes) or None,
        l3_groups=len(topology.l3_groups) or None,
        logical_cpus=len(topology.online) or machine.logical_cpus,
        numa_cpus=tuple((node, tuple(sorted(cpus))) for node, cpus in topology.nodes.items()),
    )
    if not topology.cores:
        return machine
    return replace(
        machine,
        physical_cores=len(topology.cores),
        threads_per_core=max(map(len, topology.cores)),
        efficiency_cores=sum(core <= topology.efficiency for core in topology.cores),
    )


def _core_groups(topology: Topology, allowed: Cpus) -> tuple[CoreGroup, ...]:
    node_of = {cpu: node for node, cpus in topology.nodes.items() for cpu in cpus}
    l3_of = {cpu: index for index, cpus in enumerate(topology.l3_groups) for cpu in cpus}
    groups: dict[tuple[int | None, int | None, bool], list[tuple[int, ...]]] = {}
    for core in topology.cores:
        if cpus := tuple(sorted(core & allowed)):
            place = (node_of.get(cpus[0]), l3_of.get(cpus[0]), core <= topology.efficiency)
            groups.setdefault(place, []).append(cpus)
    return tuple(CoreGroup(tuple(cores), *place) for place, cores in groups.items())
