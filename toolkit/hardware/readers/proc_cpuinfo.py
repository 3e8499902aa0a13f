"""Read the text of /proc/cpuinfo."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from toolkit.hardware.identity import identify
from toolkit.hardware.machine import Machine
from toolkit.hardware.readers.text import whole_number

_Stanza = Mapping[str, str]


def read_cpuinfo(fields: Iterable[tuple[str, str]], arch: str | None = None) -> Machine | None:
    """Return the Machine that the fields describe, or None if they show no architecture."""
    first: dict[str, str] = {}
    stanzas: dict[int, dict[str, str]] = {}
    stanza: dict[str, str] = {}
    for key, value in fields:
        if key == "processor" and (number := whole_number(value)) is not None:
            stanza = stanzas.setdefault(number, {})
        else:
            stanza[key] = value
            first.setdefault(key, value)
    flags = (first.get("flags") or first.get("features", "")).split()
    arch = arch or _arch(first, flags)
    if arch is None:
        return None
    # Arm chips with two kinds of core usually list the big ones last.
    parts = [each["cpu part"] for each in (first, *stanzas.values()) if "cpu part" in each]
    machine = identify(
        arch,
        vendor=first.get("vendor_id") or first.get("cpu implementer"),
        model_name=first.get("model name") or first.get("cpu") or first.get("uarch"),
        flags=flags,
        family=whole_number(first.get("cpu family")),
        model=whole_number(first.get("model")),
        part=parts[-1] if parts else None,
    )
    return _with_counts(machine, list(stanzas.values()))


def _arch(fields: _Stanza, flags: list[str]) -> str | None:
    if fields.get("vendor_id") == "IBM/S390":
        return "s390x"
    if "vendor_id" in fields or "sse2" in flags:
        return "x86" if "sse" in flags and not {"lm", "sse4_2"} & set(flags) else "x86_64"
    if "cpu implementer" in fields or "asimd" in flags:
        return "arm" if "vfp" in flags else "aarch64"
    if match := re.match(r"rv(32|64)", fields.get("isa", "")):
        return f"riscv{match[1]}"
    if match := re.match(r"POWER([0-9]{1,2})", fields.get("cpu", "")):
        # The text does not give the byte order; distributions for POWER8 on are little-endian.
        return "ppc64le" if int(match[1]) >= 8 else "ppc64"
    return None


def _with_counts(machine: Machine, stanzas: list[_Stanza]) -> Machine:
    if not stanzas:
        return machine
    counted = replace(machine, logical_cpus=len(stanzas), usable_cpus=len(stanzas))
    if not any("physical id" in stanza for stanza in stanzas):
        # Every x86 stanza names its socket, unless it was cut or filtered.
        return machine if machine.arch == "x86_64" else counted
    sockets = Counter(stanza.get("physical id") for stanza in stanzas)
    if any(
        "core id" not in stanza
        or whole_number(stanza.get("siblings")) != sockets[stanza.get("physical id")]
        for stanza in stanzas
    ):
        return machine
    cores = Counter((stanza.get("physical id"), stanza["core id"]) for stanza in stanzas)
    widest = max(cores.values())
    without_smt = sum(threads < widest for threads in cores.values())
    return replace(
        counted,
        sockets=len(sockets),
        physical_cores=len(cores),
        threads_per_core=widest,
        efficiency_cores=without_smt if without_smt and may_be_intel_hybrid(machine) else None,
    )


def may_be_intel_hybrid(machine: Machine) -> bool:
    """Recognise Intel's hybrid CPUs, whose small cores lack SMT, by AVX-VNNI without AVX-512."""
    return machine.vendor == "Intel" and "avx_vnni" in machine and "avx512f" not in machine
