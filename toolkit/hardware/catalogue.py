"""Facts about CPUs that archspec's database lacks."""

from typing import NamedTuple

ARCHES = {"amd64": "x86_64", "arm64": "aarch64", "i386": "x86", "i586": "x86", "i686": "x86"}

VENDORS = {
    "AuthenticAMD": "AMD",
    "GenuineIntel": "Intel",
    "HygonGenuine": "Hygon",
    "CentaurHauls": "Centaur",
    "IBM/S390": "IBM",
    "NVIDIA": "Nvidia",
    "FUJITSU": "Fujitsu",
}


class X86Models(NamedTuple):
    vendor: str
    family: int
    first: int
    last: int
    microarch: str


# CPUs that flags alone would misname: Zen generations differ by flags that hypervisors mask, and
# the kernel does not print Arrow Lake's. The first match counts.
X86_MODELS = (
    X86Models("AMD", 0x17, 0x00, 0x2F, "zen"),
    X86Models("AMD", 0x17, 0x50, 0x5F, "zen"),
    X86Models("AMD", 0x17, 0x30, 0xAF, "zen2"),
    X86Models("AMD", 0x19, 0x10, 0x1F, "zen4"),
    X86Models("AMD", 0x19, 0x00, 0x5F, "zen3"),
    X86Models("AMD", 0x19, 0x60, 0xAF, "zen4"),
    X86Models("AMD", 0x1A, 0x00, 0x4F, "zen5"),
    X86Models("AMD", 0x1A, 0x60, 0x7F, "zen5"),
    X86Models("Intel", 6, 0xC5, 0xC5, "arrowlake"),
    X86Models("Intel", 6, 0xC6, 0xC6, "arrowlake_s"),
)


class Epyc(NamedTuple):
    name: str
    microarch: str
    family: int
    first: int
    last: int
    model_name: str = r"EPYC"


# Siena and Bergamo share their model numbers, as do Naples and the embedded 3000 series.
EPYC_GENERATIONS = (
    Epyc("Naples", "zen", 0x17, 0x00, 0x0F, r"EPYC(?! (Embedded )?3)"),
    Epyc("Rome", "zen2", 0x17, 0x30, 0x3F),
    Epyc("Milan", "zen3", 0x19, 0x00, 0x0F),
    Epyc("Genoa", "zen4", 0x19, 0x10, 0x1F),
    Epyc("Siena", "zen4", 0x19, 0xA0, 0xAF, r"EPYC (Embedded )?8"),
    Epyc("Bergamo", "zen4", 0x19, 0xA0, 0xAF),
    Epyc("Turin", "zen5", 0x1A, 0x00, 0x1F),
)

# Other names for a microarchitecture.
ALIASES = {
    "zen1": "zen",
    "amd64": "x86_64",
    "arm64": "aarch64",
    "graviton2": "neoverse_n1",
    "graviton3": "neoverse_v1",
    "graviton4": "neoverse_v2",
    "emeraldrapids": "sapphirerapids",
    "raptorlake": "alderlake",
}

# Flags that archspec omits. A microarchitecture inherits its ancestors' entries.
MISSING_FLAGS = {
    "zen": ("adx", "rdrand", "sha_ni"),
    "sapphirerapids": ("avx_vnni", "avx512_fp16"),
    "aarch64": ("fp", "asimd"),
}

# Flags that archspec requires but that firmware, hypervisors or older kernels hide.
OPTIONAL_FLAGS = frozenset(
    {
        "aes", "cldemote", "clflushopt", "clwb", "clzero", "flush_l1d", "movdir64b", "movdiri",
        "pku", "pni", "rdpid", "serialize", "tsc_adjust", "waitpkg", "xsavec", "xsaveopt",
    }
)  # fmt: skip

# Flags that tell one microarchitecture from its parent by themselves, so they stay required.
DEFINING_FLAGS = {"skylake": ("clflushopt",), "westmere": ("aes",), "zen2": ("clwb",)}

# The kernel's spelling of flags that archspec, py-cpuinfo or Arm's manuals spell differently.
KERNEL_SPELLINGS = {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "avx1.0": "avx",
    "lahf": "lahf_lm",
    "lzcnt": "abm",
    "rdrnd": "rdrand",
    "sha": "sha_ni",
    "clfsopt": "clflushopt",
    "avx512vnni": "avx512_vnni",
    "avx512vbmi2": "avx512_vbmi2",
    "avx512bitalg": "avx512_bitalg",
    "avx512vpopcntdq": "avx512_vpopcntdq",
    "neon": "asimd",
    "advsimd": "asimd",
    "dotprod": "asimddp",
    "fp16": "asimdhp",
    "fhm": "asimdfhm",
    "lse": "atomics",
    "rdm": "asimdrdm",
    "sha256": "sha2",
}
