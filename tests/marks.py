import os

import pytest

import toolkit

_here = toolkit.detect()
_has_vnni = "avx512_vnni" in _here or "avx_vnni" in _here

without_vnni = pytest.mark.skipif(
    "avx2" not in _here or _has_vnni, reason="int8 sums overflow only on x86 without VNNI"
)
two_cores = pytest.mark.skipif(
    min(_here.usable_cpus, _here.physical_cores) < 2, reason="needs two usable cores"
)
linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
