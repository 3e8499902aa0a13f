"""The instructions that llama.cpp is compiled with, and what cannot be compiled here."""

import platform

import pytest

from tests.marks import linux
from toolkit.backends import BACKENDS
from toolkit.builds.compiling import compiled_wheel
from toolkit.deploy.bases import Base
from toolkit.deploy.wheels import compiled_for
from toolkit.errors import InputError, SystemFault
from toolkit.hardware import detect

BUILD = BACKENDS["llama.cpp"].build


@pytest.mark.parametrize(
    ("cpu", "wanted", "unwanted"),
    [
        ("milan", {"GGML_AVX2", "GGML_FMA", "GGML_F16C"}, {"GGML_AVX512", "GGML_AVX_VNNI"}),
        ("genoa", {"GGML_AVX512", "GGML_AVX512_VNNI", "GGML_AVX512_BF16"}, {"GGML_AVX_VNNI"}),
    ],
)
def test_it_is_compiled_for_just_what_the_target_has(cpu, wanted, unwanted):
    options = BUILD.compiled.cmake_options(target := detect(cpu))
    turned_on = {name for name, value in options.items() if value == "ON"}
    assert wanted <= turned_on and not (unwanted | {"GGML_NATIVE"}) & turned_on
    assert ("avx512f" in BUILD.needed_flags(target)) == ("GGML_AVX512" in wanted)


def test_an_arm_cpu_gets_its_extensions():
    options = BUILD.compiled.cmake_options(detect("neoverse_v1"))
    assert options["GGML_CPU_ARM_ARCH"] == "armv8.2-a+dotprod+fp16+i8mm"
    assert "GGML_AVX2" not in options


def test_without_a_compiler_nothing_is_fetched(home, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemFault, match="no-such-compiler was not found"):
        compiled_wheel(BUILD, detect())
    assert not list(home.glob("wheels/*"))


@linux
def test_an_image_that_could_not_load_what_is_compiled_here_is_refused(home):
    other = detect("neoverse_v1" if platform.machine() == "x86_64" else "milan")
    with pytest.raises(InputError, match=f"cannot do that for Linux on {other.arch}"):
        compiled_for(BUILD, Base("3.12", 99), other)
    with pytest.raises(InputError, match=r"the base has 2\.17"):
        compiled_for(BUILD, Base("3.12", 17), detect())
