"""Limits on the CPUs and memory that a job may use."""

import math
import os
import re
from dataclasses import dataclass, replace

from toolkit.errors import InputError
from toolkit.hardware import Machine, detect
from toolkit.hardware.cpulist import format_list, parse_list

_MIN_MEMORY = 16 << 20


@dataclass(frozen=True)
class Limits:
    cpus: float | None = None
    cpuset: tuple[int, ...] | None = None
    numa_node: int | None = None
    memory_bytes: int | None = None

    def shared_by(self, processes: int) -> "Limits":
        """Return the limits for each of several processes that must keep to these together."""
        cpus, memory = self.cpus, self.memory_bytes
        return replace(
            self, cpus=cpus and cpus / processes, memory_bytes=memory and memory // processes
        )


def parse_limits(
    cpus: float | None, cpuset: str | None, numa_node: int | None, memory: str | int | None
) -> Limits:
    if cpus is not None and not 0.01 <= cpus <= (os.cpu_count() or math.inf):
        raise InputError(
            f"--cpus cannot be {cpus:g}.", f"Give a number from 0.01 to {os.cpu_count()}."
        )
    size = None if memory is None else parse_size(memory, "--memory", _MIN_MEMORY)
    return Limits(cpus, _parse_cpuset(cpuset, numa_node), numa_node, size)


def machine_within(limits: Limits) -> Machine:
    """Describe this machine as a process that keeps to `limits` should see it."""
    if limits.cpuset:
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, limits.cpuset)
        try:
            machine = detect()
        finally:
            os.sched_setaffinity(0, allowed)
    else:
        machine = detect()
    if limits.cpus:
        usable = min(machine.usable_cpus or 1, max(1, int(limits.cpus)))
        machine = replace(machine, usable_cpus=usable)
    return machine


def _parse_cpuset(text: str | None, numa_node: int | None) -> tuple[int, ...] | None:
    if text is None and numa_node is None:
        return None
    machine = detect()
    allowed = set(machine.allowed_cpus or ())
    if not allowed or not hasattr(os, "sched_setaffinity"):
        raise InputError("This system cannot bind a job to CPUs.", "Use --cpus instead.")
    if numa_node is not None:
        nodes = {node: allowed & set(cpus) for node, cpus in machine.numa_cpus}
        if not nodes.get(numa_node):
            usable = format_list(node for node, cpus in nodes.items() if cpus) or "none"
            raise InputError(f"NUMA node {numa_node} has no usable CPUs.", f"These do: {usable}.")
        allowed = nodes[numa_node]
    try:
        chosen = allowed if text is None else set(parse_list(text))
    except ValueError:
        chosen = set()
    if not chosen or not chosen <= allowed:
        raise InputError(
            f"--cpuset {text} is not a list of usable CPUs.",
            f"Choose among {format_list(allowed)}.",
        )
    return tuple(sorted(chosen))


def parse_size(given: str | int, option: str, least: int) -> int:
    """Return the bytes in a size such as 512m or 1.5GiB, whose units are powers of 1024."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]?)i?b?", str(given).lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if not least <= size < 1 << 62:
        smallest = f"{least >> 20}m" if least >> 20 else f"{least >> 10}k"
        raise InputError(f"{option} cannot be {given}.", f"Give {smallest} or more, such as 512m.")
    return size
