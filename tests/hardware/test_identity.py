import pytest

from toolkit.errors import InputError
from toolkit.hardware import detect
from toolkit.hardware.identity import identify, known_names
from toolkit.hardware.readers.portable import describe


@pytest.mark.parametrize(
    ("family", "model", "name", "expected"),
    [
        (23, 1, "AMD EPYC 7601", ("zen", "Naples")),
        (23, 1, "AMD EPYC 3251", ("zen", None)),
        (23, 49, "AMD EPYC-Rome Processor", ("zen2", "Rome")),
        (23, 49, "AMD Ryzen Threadripper 3970X", ("zen2", None)),
        (25, 17, "AMD EPYC 9554", ("zen4", "Genoa")),
        (25, 160, "AMD EPYC 9754", ("zen4", "Bergamo")),
        (25, 160, "AMD EPYC 8534P", ("zen4", "Siena")),
        (26, 17, "AMD EPYC 9965", ("zen5", "Turin")),
    ],
)
def test_amd_generations(family, model, name, expected):
    machine = identify("x86_64", vendor="AuthenticAMD", model_name=name, family=family, model=model)
    assert (machine.microarch, machine.generation) == expected


@pytest.mark.parametrize(
    "name", ["nehalem", "haswell", "broadwell", "skylake", "cascadelake", "zen", "zen2", "zen4"]
)
def test_flags_alone_name_a_microarchitecture(name):
    typical = detect(name)
    masked = set(typical.features) - {"pku", "flush_l1d"}
    assert identify("x86_64", vendor=typical.vendor, flags=masked).microarch == name


@pytest.mark.parametrize(
    ("name", "microarch", "has", "lacks"),
    [
        ("zen3", "zen3", "avx2 pni", "avx512f sse3"),
        ("Genoa", "zen4", "avx512f avx512_vnni avx512_bf16", "avx_vnni"),
        ("EPYC Turin", "zen5", "avx_vnni avx512_vnni", "amx_int8"),
        ("sapphire-rapids", "sapphirerapids", "amx_int8 amx_bf16 avx_vnni", "sve"),
        ("graviton3", "neoverse_v1", "asimddp i8mm sve bf16", "sve2"),
    ],
)
def test_names(name, microarch, has, lacks):
    machine = detect(name)
    assert machine.name == microarch
    assert set(has.split()) <= set(machine.features)
    assert not set(lacks.split()) & set(machine.features)


def test_no_name_gives_counts():
    for name in known_names():
        machine = detect(name)
        assert (machine.sockets, machine.physical_cores, machine.usable_cpus) == (None,) * 3


def test_a_typo_gets_the_nearest_name():
    with pytest.raises(InputError, match="Did you mean 'genoa'"):
        detect("genao")


@pytest.mark.parametrize(
    "sysctl", [{}, {"hw.optional.arm.feat_dotprod": "1", "hw.optional.arm.feat_i8mm": "1"}]
)
def test_apple_features_have_the_kernels_names(sysctl):
    sysctl = sysctl | {"hw.optional.arm.feat_sme": "0", "hw.perflevel1.physicalcpu": "4"}
    machine = describe("arm64", {"brand_raw": "Apple M2 Pro"}, sysctl)
    assert (machine.arch, machine.vendor, machine.microarch) == ("aarch64", "Apple", "m2")
    assert {"asimd", "asimddp", "i8mm"} <= set(machine.features)
    assert "sme" not in machine
    assert machine.efficiency_cores == 4


def test_py_cpuinfo_flags_have_the_kernels_names():
    info = {"vendor_id_raw": "GenuineIntel", "flags": ["avx1.0", "avx512vnni", "sse4.2"]}
    assert describe("AMD64", info, {}).features == ("avx", "avx512_vnni", "sse4_2")
