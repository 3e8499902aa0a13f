import pytest

ZEN3_FLAGS = "fpu lm mmx sse sse2 ssse3 sse4_1 sse4_2 avx avx2 fma bmi1 bmi2 vaes"


def _cpu_list(cpus):
    return ",".join(map(str, sorted(cpus)))


@pytest.fixture
def make_capture(tmp_path):
    """Write the proc/ and sys/ of a small EPYC; `files` adds to it, and None removes a file."""

    def make(files=None, *, nodes=2, l3_per_node=2, cores_per_l3=2, smt=2):
        per_node = l3_per_node * cores_per_l3
        cores = nodes * per_node

        def sharing(core, width):
            return _cpu_list(c for c in range(cores * smt) if c % cores // width == core // width)

        tree = {
            "proc/cpuinfo": "",
            "proc/meminfo": "MemTotal:       16777216 kB",
            "sys/devices/system/cpu/online": f"0-{cores * smt - 1}",
        }
        for cpu in range(cores * smt):
            core, folder = cpu % cores, f"sys/devices/system/cpu/cpu{cpu}"
            node = core // per_node
            tree["proc/cpuinfo"] += (
                f"processor\t: {cpu}\nvendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\n"
                f"model name\t: AMD EPYC 7003\nphysical id\t: {node}\n"
                f"siblings\t: {per_node * smt}\ncore id\t\t: {core % per_node}\n"
                f"flags\t\t: {ZEN3_FLAGS}\n\n"
            )
            tree |= {
                f"{folder}/topology/thread_siblings_list": sharing(core, 1),
                f"{folder}/topology/physical_package_id": str(node),
                f"{folder}/cache/index3/level": "3",
                f"{folder}/cache/index3/shared_cpu_list": sharing(core, cores_per_l3),
                f"sys/devices/system/node/node{node}/cpulist": sharing(core, per_node),
            }
        root = tmp_path / "capture"
        for name, content in (tree | (files or {})).items():
            if content is not None:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(f"{content}\n")
        return root

    return make
