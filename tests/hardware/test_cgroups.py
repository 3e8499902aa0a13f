import pytest

from toolkit.hardware import default_threads, detect, plan_layout
from toolkit.hardware.readers.cgroups import quota_folders, throttled_seconds
from toolkit.hardware.readers.trees import Folder

V2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def v2(group, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    return {"proc/self/mountinfo": V2, "proc/self/cgroup": f"0::{group}", **named}


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "seconds"),
    [
        (v2("/a/b", {"a/cpu.max": "50000 100000", "a/cpu.stat": "throttled_usec 2500000"}), 2.5),
        (v2("/a", {"a/cpu.max": "max 100000", "a/cpu.stat": "throttled_usec 2500000"}), 0),
        (
            v1_quota("sys/fs/cgroup/cpu", 50000)
            | {"sys/fs/cgroup/cpu/cpu.stat": "nr_throttled 9\nthrottled_time 1500000000"},
            1.5,
        ),
    ],
)
def test_throttled_time_is_read_from_the_group_with_the_quota(tmp_path, files, seconds):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    tree = Folder(tmp_path)
    assert throttled_seconds(tree, quota_folders(tree)) == seconds


@pytest.mark.parametrize(
    ("quota", "usable"),
    [("max 100000", 16), ("250000 100000", 2), ("5000 100000", 1), ("64000 1000", 16), ("", 16)],
)
def test_a_quota_rounds_down_to_at_least_one(make_capture, quota, usable):
    machine = detect(make_capture(v2("/job", {"job/cpu.max": quota})))
    assert (machine.usable_cpus, machine.logical_cpus) == (usable, 16)
    assert default_threads(machine) == min(usable, 4)


def test_the_tightest_ancestor_counts(make_capture):
    files = {
        "a/cpu.max": "300000 100000",
        "a/b/cpu.max": "max 100000",
        "a/b/c/cpu.max": "800000 100000",
        "other/cpu.max": "100000 100000",
        "a/memory.max": 2**30,
        "a/b/c/memory.max": "max",
    }
    machine = detect(make_capture(v2("/a/b/c", files)))
    assert (machine.usable_cpus, machine.cpu_quota) == (3, 3.0)
    assert (machine.memory_bytes, machine.usable_memory_bytes) == (16 * 2**30, 2**30)


@pytest.mark.parametrize("group", ["/", "/kubepods/pod1/container", "/../../elsewhere"])
def test_a_container_sees_its_group_at_the_mount(make_capture, group):
    assert detect(make_capture(v2(group, {"cpu.max": "200000 100000"}))).usable_cpus == 2


@pytest.mark.parametrize(("group", "usable"), [("/docker/a", 4), ("/docker/a/in", 2), ("/in", 4)])
def test_version_1_paths_are_relative_to_the_mounts_root(make_capture, group, usable):
    files = {
        "proc/self/mountinfo": r"31 20 0:27 /docker/a /my\040cpu ro - cgroup cgroup rw,cpu,cpuacct",
        "proc/self/cgroup": f"3:cpu,cpuacct:{group}\n0::/",
        **v1_quota("my cpu", 400000),
        **v1_quota("my cpu/in", 200000),
    }
    assert detect(make_capture(files)).usable_cpus == usable


def test_version_1_without_limits(make_capture):
    files = {
        "proc/self/cgroup": "3:cpu:/\n2:memory:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
        **v1_quota("sys/fs/cgroup/cpu", -1),
    }
    machine = detect(make_capture(files))
    assert (machine.usable_cpus, machine.cpu_quota, machine.memory_limit_bytes) == (16, None, None)


def test_version_1_cpuset_and_memory(make_capture):
    files = {
        "proc/mounts": "none /cg/set cgroup rw,cpuset 0 0\nnone /cg/mem cgroup rw,memory 0 0",
        "proc/self/cgroup": "3:cpuset:/job\n2:memory:/other",
        "cg/set/cpuset.cpus": "0-15",
        "cg/set/job/cpuset.cpus": "4-6,12",
        "cg/mem/other/memory.limit_in_bytes": 2**29,
    }
    machine = detect(make_capture(files))
    assert (machine.allowed_cpus, machine.memory_limit_bytes) == ((4, 5, 6, 12), 2**29)
    assert plan_layout(machine).cpus == ((4, 5, 6),)


def test_a_cpuset_partition_is_not_cut_by_its_parent(make_capture):
    files = {"cpuset.cpus.effective": "0-3", "job/cpuset.cpus.effective": "4-7"}
    assert detect(make_capture(v2("/job", files))).allowed_cpus == (4, 5, 6, 7)


def test_affinity_cpuset_and_quota_combine(make_capture):
    files = v2("/", {"cpuset.cpus.effective": "2-9", "cpu.max": "350000 100000"})
    machine = detect(make_capture(files | {"proc/self/status": "Cpus_allowed_list:\t0-5"}))
    assert (machine.allowed_cpus, machine.usable_cpus) == ((2, 3, 4, 5), 3)
