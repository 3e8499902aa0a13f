"""The instructions that this process can really use.

Under an emulator such as QEMU's user mode, /proc/cpuinfo still describes the host's CPU.
"""

import ctypes

from toolkit.hardware.identity import identify
from toolkit.hardware.machine import Machine

_EAX, _EBX, _ECX, _EDX = range(4)
# The bit of each flag, by glibc's index of the CPUID leaf and by the register.
_CPUID_BITS = {
    (0, _ECX): {"fma": 12, "sse4_1": 19, "sse4_2": 20, "avx": 28, "f16c": 29},
    (1, _EBX): {
        **{"avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17},
        **{"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    },
    (1, _ECX): {"avx512_vnni": 11},
    (1, _EDX): {"amx_bf16": 22, "amx_int8": 25},
    (6, _EAX): {"avx_vnni": 4, "avx512_bf16": 5},
}
# The same on Arm, by the key in the auxiliary vector: AT_HWCAP and AT_HWCAP2.
_HWCAP_BITS = {
    16: {"fp": 0, "asimd": 1, "asimdhp": 10, "asimddp": 20, "sve": 22},
    26: {"sve2": 1, "i8mm": 13, "bf16": 14, "sme": 23},
}


def emulated_cpu(reported: Machine) -> Machine | None:
    """Return the CPU that this process runs on, if it is not the one that the kernel reports."""
    library = ctypes.CDLL(None)
    if reported.arch == "aarch64" and "asimd" not in reported:
        library.getauxval.restype = ctypes.c_ulong
        words = {key: library.getauxval(ctypes.c_ulong(key)) for key in _HWCAP_BITS}
        flags = (f for k, own in _HWCAP_BITS.items() for f, n in own.items() if words[k] >> n & 1)
        return identify(reported.arch, flags=flags)
    # glibc has this function from 2.33 on, and only on x86.
    if (leaf := getattr(library, "__x86_get_cpuid_feature_leaf", None)) is None:
        return None
    leaf.restype = ctypes.POINTER(ctypes.c_uint)
    absent = {
        flag
        for (index, register), bits in _CPUID_BITS.items()
        for flag, bit in bits.items()
        if flag in reported and not leaf(index)[register] >> bit & 1
    }
    if not absent:
        return None
    prefixes = ("avx512",) if "avx512f" in absent else ()
    kept = (flag for flag in reported.features if flag not in absent)
    return identify(reported.arch, flags=(own for own in kept if not own.startswith(prefixes)))
