"""The CPU flags that matter to inference. Every other list of flags is derived from this one."""

from enum import Flag, auto
from typing import NamedTuple

from toolkit.hardware.machine import Machine


class Use(Flag):
    """What a CPU flag is consulted for."""

    NONE = 0
    # int8 products are summed in 32 bits, so 8-bit weights cannot overflow.
    WIDE_SUMS = auto()
    # A bf16 variant can be built for this CPU.
    BF16 = auto()
    # An image warns at start-up if its target had the flag and the CPU lacks it.
    IMAGE = auto()
    # Kubernetes' Node Feature Discovery gives it a label. Flags that every CPU has get none.
    NODE_LABEL = auto()
    # Reports list it.
    REPORT = auto()


class Feature(NamedTuple):
    # The Linux kernel's spelling.
    flag: str
    # The name that `toolkit detect` shows. Related flags share one.
    family: str | None
    uses: Use = Use.NONE
    # If it makes int8 faster than float: the rank of its kernels (1 is the best), and their name.
    int8: tuple[int, str] | None = None


_KERNELS = Use.IMAGE | Use.REPORT

# Bundles store flags in this order, and it is part of their keys in the store.
FEATURES = (
    Feature("avx", None, Use.NODE_LABEL),
    Feature("avx2", "AVX2", _KERNELS | Use.NODE_LABEL, (5, "AVX2")),
    Feature("avx512f", "AVX-512", _KERNELS),
    Feature("avx512bw", None, int8=(4, "AVX-512")),
    Feature("avx512_vnni", "VNNI", _KERNELS | Use.NODE_LABEL | Use.WIDE_SUMS, (2, "AVX-512 VNNI")),
    Feature("avx_vnni", "VNNI", Use.REPORT | Use.NODE_LABEL | Use.WIDE_SUMS, (3, "AVX-VNNI")),
    Feature("avx512_bf16", "bf16", _KERNELS | Use.NODE_LABEL | Use.BF16),
    Feature("amx_int8", "AMX", _KERNELS | Use.NODE_LABEL | Use.WIDE_SUMS, (1, "AMX")),
    Feature("amx_bf16", "AMX", Use.IMAGE | Use.NODE_LABEL | Use.BF16),
    Feature("asimd", "NEON", Use.WIDE_SUMS),  # Every 64-bit Arm CPU has it.
    Feature("asimddp", "dotprod", _KERNELS, (7, "dotprod")),
    Feature("i8mm", "i8mm", _KERNELS, (6, "i8mm")),
    Feature("sve", "SVE", _KERNELS),
    Feature("sve2", "SVE2"),
    Feature("sme", "SME"),
    Feature("bf16", "bf16", Use.IMAGE),
)


def flags_for(use: Use) -> tuple[str, ...]:
    """Return the flags that are consulted for `use`."""
    return tuple(feature.flag for feature in FEATURES if use in feature.uses)


def feature_families(machine: Machine) -> list[str]:
    """Return the usual names of the instruction sets that `machine` has, such as VNNI."""
    present = (feature.family for feature in FEATURES if feature.flag in machine)
    return list(dict.fromkeys(filter(None, present)))


def int8_kernels(machine: Machine) -> str | None:
    """Name the best instructions that make int8 faster than float on `machine`, if it has any."""
    ranked = [feature.int8 for feature in FEATURES if feature.int8 and feature.flag in machine]
    return min(ranked)[1] if ranked else None
