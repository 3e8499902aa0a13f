import pytest

from toolkit.hardware import default_threads, detect, plan_layout

CPU = "sys/devices/system/cpu"
INTEL = "processor : 0\nvendor_id : GenuineIntel\nflags : lm sse2 avx2 avx_vnni"


def test_counts(make_capture):
    m = detect(make_capture())
    assert (m.sockets, m.numa_nodes, m.l3_groups) == (2, 2, 4)
    assert (m.physical_cores, m.logical_cpus, m.threads_per_core) == (8, 16, 2)
    assert m.summary() == "AMD EPYC 7003 (zen3, Milan), 16 usable CPUs"


def test_offline_cpus_are_not_counted(make_capture):
    m = detect(make_capture({f"{CPU}/online": "2-7"}))
    assert (m.physical_cores, m.logical_cpus, m.l3_groups, m.threads_per_core) == (6, 6, 3, 1)


def test_masks_stand_in_for_lists(make_capture):
    node = "sys/devices/system/node/node1"
    m = detect(make_capture({f"{node}/cpulist": None, f"{node}/cpumap": "00000000,0000f0f0\0"}))
    assert dict(m.numa_cpus)[1] == (4, 5, 6, 7, 12, 13, 14, 15)


def _shared_l2():
    files = {"proc/cpuinfo": INTEL}
    for cpu in range(6):
        files[f"{CPU}/cpu{cpu}/cache/index2/level"] = 2
        files[f"{CPU}/cpu{cpu}/cache/index2/shared_cpu_list"] = "0-3" if cpu < 4 else cpu
    return files


def _capacities(*values):
    return {f"{CPU}/cpu{cpu}/cpu_capacity": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_core/cpus": "4-5", "sys/devices/cpu_atom/cpus": "0-3"},
        _capacities(400, 400, 400, 400, 870, 1024),
        _shared_l2(),
    ],
)
def test_hybrid_cores(make_capture, files):
    machine = detect(make_capture(files, nodes=1, l3_per_node=1, cores_per_l3=6, smt=1))
    assert (machine.efficiency_cores, default_threads(machine)) == (4, 2)
    assert plan_layout(machine).cpus == ((4, 5),)
    assert plan_layout(machine, 2, "auto").cpus == ((4, 5), (0, 1), (2, 3))
    assert plan_layout(machine, 3).cpus == ((0, 4, 5),)
    assert "efficiency" in plan_layout(machine, 3).note


def test_favoured_cores_do_not_make_a_hybrid(make_capture):
    capture = make_capture(_capacities(1024, 980), nodes=1, l3_per_node=1, smt=1)
    assert detect(capture).efficiency_cores == 0
