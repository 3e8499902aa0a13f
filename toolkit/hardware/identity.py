"""Finding a CPU's vendor, microarchitecture and features, from its own report or from a name."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from toolkit.hardware import catalogue
from toolkit.hardware.machine import Machine


def identify(
    arch: str,
    *,
    vendor: str | None = None,
    model_name: str | None = None,
    flags: Iterable[str] = (),
    family: int | None = None,
    model: int | None = None,
    part: str | None = None,
) -> Machine:
    """Return a Machine without topology. On Arm, `vendor` may be the implementer's code."""
    arch = catalogue.ARCHES.get(arch.lower(), arch.lower())
    model_name = " ".join((model_name or "").split())
    machine = Machine(
        arch=arch,
        vendor=_vendor_name(vendor),
        model_name=model_name if model_name not in ("", "-") else None,
        features=tuple(sorted(set(flags))),
    )
    if arch == "x86_64":
        return _identify_x86(machine, family, model)
    target = _target_by_part(machine, part) or _target_by_model_name(machine)
    if target is None:
        return machine
    return replace(
        machine, vendor=machine.vendor or _vendor_name(target.vendor), microarch=target.name
    )


def named_machine(name: str) -> Machine | None:
    """Describe any CPU of a microarchitecture or an EPYC generation. Other names give None."""
    microarch = {_fold(known): target for known, target in known_names().items()}.get(_fold(name))
    if microarch is None:
        return None
    target = _targets()[microarch]
    epyc = (row.name for row in catalogue.EPYC_GENERATIONS if _fold(row.name) == _fold(name))
    return Machine(
        arch=target.family.name,
        vendor=_vendor_name(target.vendor),
        microarch=microarch,
        generation=next(epyc, None),
        features=tuple(sorted(_target_flags(target))),
    )


def known_names() -> dict[str, str]:
    """Return every name that `named_machine` takes, with its microarchitecture."""
    names = {row.name.lower(): row.microarch for row in catalogue.EPYC_GENERATIONS}
    names |= {name: name for name in _targets()} | catalogue.ALIASES
    return {name: target for name, target in names.items() if target in _targets()}


def known_flags() -> frozenset[str]:
    return frozenset(flag for target in _targets().values() for flag in _target_flags(target))


def kernel_spelling(flag: str) -> str:
    flag = flag.lower().removeprefix("feat_")
    return catalogue.KERNEL_SPELLINGS.get(flag, flag)


def _targets() -> Any:
    from archspec.cpu import TARGETS

    return TARGETS


def _fold(name: str) -> str:
    return re.sub(r"^(amd)?epyc", "", re.sub(r"[-_ ]", "", name.lower()))


def _target_flags(target: Any) -> set[str]:
    flags = set(map(kernel_spelling, target.features))
    for relative in (target, *target.ancestors):
        flags.update(catalogue.MISSING_FLAGS.get(relative.name, ()))
    return flags


def _vendor_name(vendor: str | None) -> str | None:
    if not vendor or vendor == "generic":
        return None
    if vendor.startswith("0x"):
        from archspec.cpu.schema import TARGETS_JSON

        return str(TARGETS_JSON["conversions"]["arm_vendors"].get(vendor, vendor))
    return catalogue.VENDORS.get(vendor, vendor)


def _identify_x86(machine: Machine, family: int | None, model: int | None) -> Machine:
    def covers(row: catalogue.X86Models | catalogue.Epyc) -> bool:
        return row.family == family and model is not None and row.first <= model <= row.last

    by_number = (
        row.microarch
        for row in catalogue.X86_MODELS
        if row.vendor == machine.vendor and covers(row)
    )
    generations = (
        row.name
        for row in catalogue.EPYC_GENERATIONS
        if covers(row) and re.search(row.model_name, machine.model_name or "")
    )
    return replace(
        machine,
        microarch=next(by_number, None) or _microarch_by_flags(machine),
        generation=next(generations, None),
    )


def _microarch_by_flags(machine: Machine) -> str | None:
    """Return the vendor's newest microarchitecture whose instructions the CPU has."""
    if not machine.features:
        return None
    flags = set(machine.features)
    fitting = [
        target
        for target in _targets().values()
        if target.family.name == machine.arch
        and _vendor_name(target.vendor) in (machine.vendor, None)
        and set(map(kernel_spelling, target.features)) - catalogue.OPTIONAL_FLAGS <= flags
        and flags.issuperset(catalogue.DEFINING_FLAGS.get(target.name, ()))
    ]
    return str(max(fitting, key=lambda t: (len(t.ancestors), len(t.features))).name)


def _target_by_part(machine: Machine, part: str | None) -> Any:
    for target in _targets().values():
        if part and target.cpu_part == part and target.vendor == machine.vendor:
            return target
    return None


def _target_by_model_name(machine: Machine) -> Any:
    """Match names such as "Neoverse-V2", "Apple M2 Pro" and "POWER9, altivec supported"."""
    suffix = "le" if machine.arch == "ppc64le" else ""
    words = {_fold(word) + suffix for word in re.split(r"[ ,()]+", machine.model_name or "")}
    for target in _targets().values():
        if (
            _fold(target.name) in words
            and target.family.name == machine.arch
            and target.vendor != "generic"
            and machine.vendor in (None, target.vendor)
        ):
            return target
    return None
