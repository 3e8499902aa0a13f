import pytest

from toolkit.hardware import detect
from toolkit.hardware.features import Use, feature_families, flags_for, int8_kernels


def test_the_flags_that_bundles_store_keep_their_spelling_and_order():
    assert flags_for(Use.WIDE_SUMS) == ("avx512_vnni", "avx_vnni", "amx_int8", "asimd")
    assert flags_for(Use.BF16) == ("avx512_bf16", "amx_bf16")


@pytest.mark.parametrize(
    ("name", "kernels", "families"),
    [
        ("nehalem", None, ""),
        ("zen3", "AVX2", "AVX2"),
        ("skylake_avx512", "AVX-512", "AVX2 AVX-512"),
        ("zen5", "AVX-512 VNNI", "AVX2 AVX-512 VNNI bf16"),
        ("sapphirerapids", "AMX", "AVX2 AVX-512 VNNI bf16 AMX"),
        ("graviton2", "dotprod", "NEON dotprod"),
        ("graviton3", "i8mm", "NEON dotprod i8mm SVE bf16"),
    ],
)
def test_each_cpu_gets_its_best_int8_kernels_and_its_feature_names(name, kernels, families):
    machine = detect(name)
    assert (int8_kernels(machine), feature_families(machine)) == (kernels, families.split())
