import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from toolkit.errors import InputError
from toolkit.hardware import Machine, detect, pin, plan_layout
from toolkit.hardware.detection import read_live

COUNTS = ("sockets", "numa_nodes", "l3_groups", "physical_cores", "logical_cpus")

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and affinity masks")


def output(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    env = {key: value for key, value in os.environ.items() if not key.startswith("OMP_")}
    return subprocess.check_output(command, text=True, env=env | {"LC_ALL": "C"})


def test_real_machines(shared):
    for name, expected in json.loads((shared / "cpus/expected.json").read_text()).items():
        machine = detect(shared / "cpus" / name)
        found = machine.to_json()
        found["has"] = [flag for flag in expected["has"] if flag in machine]
        found["lacks"] = [flag for flag in expected["lacks"] if flag not in machine]
        expected = dict.fromkeys(COUNTS) | expected
        assert {key: found[key] for key in expected} == expected, name
        assert Machine.from_json(json.loads(json.dumps(machine.to_json()))) == machine, name


def test_real_cpuset_and_hybrid(shared):
    assert detect(shared / "cpus/opteron-6134-4s-cgroup2-cpuset.tar.gz").usable_cpus == 6
    hybrid = detect(shared / "cpus/core-i7-1270p-alderlake-hybrid.tar.gz")
    assert (hybrid.efficiency_cores, plan_layout(hybrid).cpus) == (8, ((0, 2, 4, 6),))


@linux
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_this_machine_agrees_with_lscpu(tmp_path, options):
    (tmp_path / "lscpu").write_text(output("lscpu", *options))
    live, listed = detect(), detect(tmp_path / "lscpu")
    for key in ("arch", "microarch", "features", *COUNTS):
        assert getattr(listed, key) in (getattr(live, key), None), key
    rows = [row for row in output("lscpu", "-p=socket,core").splitlines() if row[0] != "#"]
    assert (live.logical_cpus, live.physical_cores) == (len(rows), len(set(rows)))


@linux
def test_this_machine_agrees_with_nproc():
    live, nproc = detect(), int(output("nproc"))
    assert set(live.allowed_cpus) == os.sched_getaffinity(0)
    # Only some versions of nproc follow a quota.
    assert live.usable_cpus <= nproc if live.cpu_quota else live.usable_cpus == nproc


@linux
def test_pin_binds_every_thread_and_detection_follows():
    cpu = max(os.sched_getaffinity(0))
    script = f"""
import os, threading
from toolkit.hardware import detect, pin, plan_layout
detect()
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
pin([{cpu}])
print(os.sched_getaffinity(thread.native_id), detect().usable_cpus, plan_layout(detect()).cpus)
"""
    assert output(sys.executable, "-c", script) == f"{{{cpu}}} 1 (({cpu},),)\n"


@linux
@pytest.mark.parametrize("cpus", [[], [-1], [16000]])
def test_pin_refuses_cpus_that_do_not_exist(cpus):
    with pytest.raises(InputError, match="Cannot pin"):
        pin(cpus)


def test_pin_does_nothing_without_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    pin([0])


def test_without_proc_the_machine_is_unpinned(tmp_path):
    machine = read_live(tmp_path)
    assert machine.usable_cpus == psutil.cpu_count()
    assert machine.features
    assert plan_layout(machine).cpus is None


def test_the_import_is_light():
    loaded = output(sys.executable, "-c", "import sys, toolkit.hardware; print(*sys.modules)")
    assert not {"archspec", "psutil", "cpuinfo", "numpy", "pydantic", "rich"} & set(loaded.split())
