"""Planning how many instances of how many threads to run, and on which cores."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from toolkit.errors import InputError, plural
from toolkit.hardware.machine import Machine


@dataclass(frozen=True)
class Layout:
    instances: int
    threads: int
    cpus: tuple[tuple[int, ...], ...] | None = None
    """The CPUs of each instance, or None when unpinned."""
    note: str = field(default="", compare=False)

    @property
    def shape(self) -> tuple[int, int]:
        """Return the number of instances, and the threads of each."""
        return self.instances, self.threads


class _Core(NamedTuple):
    cpu: int
    node: int | None
    l3: int | None
    efficiency: bool


# The cores of one instance.
_Slot = list[_Core]

# What the cores of one instance have in common, from best to worst.
_BOUNDARIES: tuple[Callable[[_Core], Hashable], ...] = (
    lambda core: (core.node, core.l3, core.efficiency),
    lambda core: (core.node, core.l3),
    lambda core: (core.node, core.efficiency),
    lambda core: core.node,
)


def default_threads(machine: Machine) -> int:
    """Count the usable performance cores of the largest NUMA node, which one instance may use."""
    per_node = Counter(core.node for core in _cores(machine) if not core.efficiency)
    widest = max(per_node.values())
    return min(widest, machine.usable_cpus or widest)


def plan_layout(
    machine: Machine, threads: int | None = None, instances: int | Literal["auto"] = 1
) -> Layout:
    """Place `instances` of `threads` each. None and "auto" mean as many as fit."""
    _check_request(machine, threads, instances)
    cores = _cores(machine)
    budget = machine.usable_cpus or len(cores)
    if instances == "auto":
        if threads is None:
            instances, threads = _one_for_each_l3(cores, budget)
        else:
            fitting = len(_best_slots(cores, threads)) or len(cores) // threads
            instances = max(1, min(fitting, budget // threads))
    elif threads is None:
        widths = range(min(default_threads(machine), budget // instances), 0, -1)
        threads = next((n for n in widths if len(_best_slots(cores, n)) >= instances), 1)
    return _place(machine, cores, instances, threads)


def divide(machine: Machine, count: int) -> list[Machine]:
    """Divide the usable cores into `count` shares of neighbouring cores, as evenly as possible.

    With fewer cores than shares, each share is one CPU that is not pinned to any core.
    """
    groups = sorted(machine.core_groups, key=lambda group: group.efficiency)
    cores = [core for group in groups for core in group.cores]
    total = len(_cores(machine))
    size, extra = divmod(min(total, machine.usable_cpus or total), count)
    shares = []
    for index in range(count):
        width = size + (index < extra)
        own, cores = set(cores[:width] if size else ()), cores[width:]
        kept = (replace(g, cores=tuple(c for c in g.cores if c in own)) for g in groups)
        own_groups = tuple(group for group in kept if group.cores)
        shares.append(replace(machine, usable_cpus=max(width, 1), core_groups=own_groups))
    return shares


def propose_layouts(machine: Machine) -> list[Layout]:
    """Return the layouts worth timing, from one wide instance to one for each core."""
    widest = default_threads(machine)
    group = plan_layout(machine, instances="auto").threads
    widths = {widest, min(2, widest)}
    widths |= {n for n in range(1, group + 1) if group % n == 0}
    widths |= {n for n in range(group, widest, group) if widest % n == 0}
    filled = [plan_layout(machine, n, "auto") for n in sorted(widths, reverse=True)]
    return list(dict.fromkeys([plan_layout(machine), *filled]))


def _check_request(machine: Machine, threads: int | None, instances: int | str) -> None:
    if threads is not None and threads < 1:
        raise InputError(f"Cannot run {threads} threads.", "Ask for 1 or more.")
    if instances != "auto" and (isinstance(instances, str) or instances < 1):
        raise InputError(f"Cannot run {instances!r} instances.", "Ask for 1 or more, or auto.")
    count = instances if isinstance(instances, int) else 1
    needed = count * (threads or 1)
    if machine.usable_cpus and needed > machine.usable_cpus:
        raise InputError(
            f"{plural(count, 'instance')} of {plural(threads or 1, 'thread')} would take "
            f"{needed} CPUs, and this machine has {machine.usable_cpus} usable.",
            "Ask for fewer threads or instances. `toolkit detect` shows the limits.",
        )


def _cores(machine: Machine) -> list[_Core]:
    """List the usable cores. There is always at least one that is not an efficiency core."""
    groups = sorted(machine.core_groups, key=lambda group: (group.efficiency, -len(group.cores)))
    cores = [
        _Core(cpus[0], group.numa_node, group.l3_group, group.efficiency)
        for group in groups
        for cpus in group.cores
    ] or _evenly_spread_cores(machine)
    if all(core.efficiency for core in cores):
        return [core._replace(efficiency=False) for core in cores]
    return cores


def _evenly_spread_cores(machine: Machine) -> list[_Core]:
    """Make up evenly spread cores for a Machine of which only the counts are known."""
    total = machine.physical_cores or machine.logical_cpus or machine.usable_cpus or 1
    nodes = sum(bool(cpus) for _, cpus in machine.numa_cpus)
    nodes = nodes or machine.numa_nodes or machine.sockets or 1
    caches = machine.l3_groups or 1
    big = total - (machine.efficiency_cores or 0)
    return [_Core(n, n * nodes // total, n * caches // total, n >= big) for n in range(total)]


def _one_for_each_l3(cores: list[_Core], budget: int) -> tuple[int, int]:
    """Return the instances and threads that use the most cores, one instance to an L3 group."""
    sizes = Counter((core.node, core.l3) for core in cores if not core.efficiency).values()
    # A cpuset can leave a few cores of one group, which must not narrow all the other instances.
    options = [
        (min(sum(size >= threads for size in sizes), budget // threads), threads)
        for threads in {min(size, budget) for size in sizes}
    ]
    return max(options, key=lambda option: (option[0] * option[1], option[0]))


def _slot_choices(cores: list[_Core], threads: int) -> list[list[_Slot]]:
    """For each boundary that an instance fits within, list the places for one, best first."""
    choices = []
    for boundary in _BOUNDARIES:
        parts: dict[Hashable, list[_Core]] = {}
        for core in cores:
            parts.setdefault(boundary(core), []).append(core)
        ranked = []
        seen: Counter[int | None] = Counter()
        for part in parts.values():
            seen[part[0].node] += 1
            for turn in range(len(part) // threads):
                slot = part[turn * threads : (turn + 1) * threads]
                # Taking turns spreads a few instances over all the nodes and caches.
                ranked.append(((slot[-1].efficiency, turn, seen[part[0].node]), slot))
        slots = [slot for _, slot in sorted(ranked)]
        if any(not slot[0].efficiency for slot in slots):
            choices.append(slots)
    return choices


def _best_slots(cores: list[_Core], threads: int) -> list[_Slot]:
    return next(iter(_slot_choices(cores, threads)), [])


def _place(machine: Machine, cores: list[_Core], instances: int, threads: int) -> Layout:
    if not machine.core_groups:
        return Layout(instances, threads, None, "Not pinned: the CPUs of each core are not known.")
    choices = _slot_choices(cores, threads)
    slots = next((slots[:instances] for slots in choices if len(slots) >= instances), None)
    if slots is None:
        if instances * threads > len(cores):
            why = f"{instances * threads} threads exceed {plural(len(cores), 'physical core')}"
        else:
            why = f"an instance of {threads} threads would cross NUMA nodes"
        return Layout(instances, threads, None, f"Not pinned: {why}.")
    notes = []
    if _cross_l3(slots) and not _cross_l3(choices[0]):
        notes.append("Some instances cross L3 groups, as too few fit within one.")
    if any(core.efficiency for slot in slots for core in slot):
        notes.append("Some threads run on efficiency cores.")
    cpus = tuple(tuple(sorted(core.cpu for core in slot)) for slot in slots)
    return Layout(instances, threads, cpus, " ".join(notes))


def _cross_l3(slots: list[_Slot]) -> bool:
    return any(len({core.l3 for core in slot}) > 1 for slot in slots)


def thread_settings(threads: int) -> dict[str, str]:
    """Return the variables that size the usual thread pools, which otherwise follow the host."""
    pools = ("TOOLKIT_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return dict.fromkeys(
        (*pools, "RAYON_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(threads)
    )
