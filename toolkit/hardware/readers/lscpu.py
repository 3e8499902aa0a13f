"""Read the output of `lscpu` and `lscpu --json`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from toolkit.hardware.cpulist import MAX_CPUS, parse_list
from toolkit.hardware.identity import identify
from toolkit.hardware.machine import Machine
from toolkit.hardware.readers.proc_cpuinfo import may_be_intel_hybrid
from toolkit.hardware.readers.text import whole_number

_Fields = Sequence[tuple[str, str]]


def json_fields(entries: object) -> Iterator[tuple[str, str]]:
    """Flatten the list under "lscpu" into the pairs that the text form gives."""
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict):
            yield str(entry.get("field")).rstrip(":").lower(), str(entry.get("data") or "").strip()
            yield from json_fields(entry.get("children"))


def read_lscpu(fields: _Fields) -> Machine | None:
    """Return the Machine that the fields describe, or None if they show no architecture."""
    # An Arm chip has a block for each kind of core, and the big ones usually come last.
    last = dict(fields)
    if not re.fullmatch(r"\w+", last.get("architecture", "")):
        return None
    machine = identify(
        last["architecture"],
        vendor=last.get("vendor id"),
        model_name=last.get("model name"),
        flags=last.get("flags", "").split(),
        family=whole_number(last.get("cpu family")),
        model=whole_number(last.get("model")),
    )
    online = parse_list(last.get("on-line cpu(s) list", ""))
    logical = len(online) or _count(last.get("cpu(s)"))
    threads = _count(last.get("thread(s) per core"))
    all_online = "off-line cpu(s) list" not in last
    physical = _physical_cores(fields, logical, threads, all_online)
    efficiency = None
    if may_be_intel_hybrid(machine) and all_online and physical and logical:
        efficiency = 2 * physical - logical if physical < logical < 2 * physical else None
    instances = re.search(r"\(([0-9]+) instances?\)", last.get("l3 cache") or last.get("l3", ""))
    return replace(
        machine,
        sockets=_count(last.get("socket(s)")),
        numa_nodes=_count(last.get("numa node(s)")),
        l3_groups=_count(instances[1]) if instances else None,
        physical_cores=physical,
        logical_cpus=logical,
        threads_per_core=2 if efficiency else threads,
        efficiency_cores=efficiency,
        usable_cpus=logical,
        numa_cpus=tuple(sorted(_numa_cpus(last, online))),
    )


def _count(text: str | None) -> int | None:
    number = whole_number(text)
    if number and number > MAX_CPUS:
        raise ValueError(f"a count of {number} is above the limit of {MAX_CPUS}")
    return number or None


def _physical_cores(
    fields: _Fields, logical: int | None, threads: int | None, all_online: bool
) -> int | None:
    def counts(name: str) -> list[int]:
        return [_count(value) or 0 for key, value in fields if key == name]

    unit = "cluster" if counts("core(s) per cluster") else "socket"
    blocks = zip(counts(f"core(s) per {unit}"), counts(f"{unit}(s)"), strict=False)
    cores = sum(each * units for each, units in blocks)
    if not logical:
        return None
    if 0 < cores <= logical and (all_online or cores * (threads or 0) == logical):
        return cores
    return logical if threads == 1 else None


def _numa_cpus(
    fields: dict[str, str], online: frozenset[int]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    for key, value in fields.items():
        if match := re.fullmatch(r"numa node([0-9]{1,5}) cpu\(s\)", key):
            cpus = parse_list(value)
            yield int(match[1]), tuple(sorted(cpus & online if online else cpus))
