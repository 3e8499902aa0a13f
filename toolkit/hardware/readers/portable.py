"""Detection where there is no /proc, as on macOS."""

import platform
import re
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from toolkit.hardware.identity import identify, kernel_spelling, known_flags, named_machine
from toolkit.hardware.machine import Machine
from toolkit.hardware.readers.text import read_fields, whole_number


def read_portable() -> Machine:
    import cpuinfo
    import psutil

    physical, logical = psutil.cpu_count(logical=False), psutil.cpu_count()
    return replace(
        describe(platform.machine(), cpuinfo.get_cpu_info(), _sysctl()),
        physical_cores=physical,
        logical_cpus=logical,
        threads_per_core=-(-logical // physical) if physical and logical else None,
        usable_cpus=logical or 1,
        memory_bytes=psutil.virtual_memory().total,
    )


def describe(arch: str, info: Mapping[str, Any], sysctl: Mapping[str, str]) -> Machine:
    """Build a Machine from py-cpuinfo's answer and macOS's `sysctl hw`."""
    brand = info.get("brand_raw") or ""
    # py-cpuinfo finds no flags on Apple's chips.
    optional = known_flags() & {
        kernel_spelling(match[1])
        for key, value in sysctl.items()
        if value == "1" and (match := re.fullmatch(r"hw\.optional\.arm\.(\w+)", key))
    }
    machine = identify(
        arch,
        vendor="Apple" if brand.startswith("Apple") else info.get("vendor_id_raw"),
        model_name=brand,
        flags=[*map(kernel_spelling, info.get("flags", ())), *optional],
        family=info.get("family"),
        model=info.get("model"),
    )
    features = set(machine.features)
    if machine.arch == "aarch64":
        typical = named_machine(machine.arch if optional else machine.microarch or machine.arch)
        features.update(typical.features if typical else ())
    small = None
    if sysctl.get("hw.perflevel1.name", "Efficiency") == "Efficiency":
        small = whole_number(sysctl.get("hw.perflevel1.physicalcpu"))
    return replace(
        machine,
        features=tuple(sorted(features)),
        sockets=whole_number(sysctl.get("hw.packages")),
        efficiency_cores=small,
    )


def _sysctl() -> dict[str, str]:
    try:
        done = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return dict(read_fields(done.stdout.decode(errors="replace")))
