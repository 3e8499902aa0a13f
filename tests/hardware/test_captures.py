import gzip
import json
import os
import shutil
import tarfile
import textwrap

import pytest

from toolkit.errors import InputError
from toolkit.hardware import detect, save_machine
from toolkit.hardware.readers import captures, trees

FLAGS = "fpu constant_tsc lm sse2 avx2 rep_good avx512f avx512_vnni nonstop_tsc avx512_bf16 umip"
LSCPU = f"""\
Architecture:        x86_64
CPU(s):              16
On-line CPU(s) list: 0-15
Vendor ID:           AuthenticAMD
BIOS Vendor ID:      Somebody
Model name:          AMD EPYC 9124
CPU family:          25
Model:               17
Thread(s) per core:  2
Core(s) per socket:  4
Socket(s):           2
Flags:               {FLAGS}
L3 cache:            64 MiB (4 instances)
NUMA node(s):        2
NUMA node0 CPU(s):   0-3,8-11
NUMA node1 CPU(s):   4-7,12-15
"""
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "prompt": lambda text: f"\x1b[32mme@host\x1b[0m:~$ show\n{text}me@host:~$ ".encode(),
    "indented": lambda text: textwrap.indent(text, "    ").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "capture.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return detect(path)

    return read


def pack(folder, prefix="."):
    path = folder.with_suffix(".tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, prefix)
    return path


def test_lscpu(read):
    m = read(LSCPU)
    assert (m.vendor, m.microarch, m.generation) == ("AMD", "zen4", "Genoa")
    assert (m.sockets, m.numa_nodes, m.l3_groups, m.physical_cores) == (2, 2, 4, 8)
    assert m.features == tuple(sorted(FLAGS.split()))


def test_lscpu_json(read):
    pairs = [line.split(":") for line in LSCPU.splitlines()]
    first, *rest = ({"field": f"{key}:", "data": value.strip()} for key, value in pairs)
    assert read(json.dumps({"lscpu": [first | {"children": rest}]})) == read(LSCPU)


@pytest.mark.parametrize("width", range(16, 60))
@pytest.mark.parametrize("trimmed", [False, True])
def test_flags_cut_at_any_width(read, width, trimmed):
    pieces = [FLAGS[start : start + width] for start in range(0, len(FLAGS), width)]
    wrapped = ("\n" + " " * 21).join(piece.rstrip() if trimmed else piece for piece in pieces)
    assert read(LSCPU.replace(FLAGS, wrapped)) == read(LSCPU)


@pytest.mark.parametrize("width", range(16, 60))
def test_flags_wrapped_between_words(read, width):
    machine = read(LSCPU.replace(FLAGS, ("\n" + " " * 21).join(textwrap.wrap(FLAGS, width))))
    assert {"avx2", "avx512f", "avx512_vnni", "avx512_bf16"} <= set(machine.features)


def test_lscpu_with_two_kinds_of_arm_core(read):
    block = "Model name: {}\nThread(s) per core: 1\nCore(s) per cluster: {}\nSocket(s): -\n"
    block += "Cluster(s): 1\nFlags: fp asimd\n"
    head = "Architecture: aarch64\nCPU(s): 6\nVendor ID: ARM\n"
    m = read(head + block.format("Cortex-A53", 4) + block.format("Cortex-A72", 2))
    assert (m.microarch, m.physical_cores, m.sockets) == ("cortex_a72", 6, None)


def test_lscpu_of_an_intel_hybrid(read):
    m = read(
        "Architecture: x86_64\nCPU(s): 20\nVendor ID: GenuineIntel\nThread(s) per core: 2\n"
        "Core(s) per socket: 14\nSocket(s): 1\nFlags: avx2 avx_vnni\n"
    )
    assert (m.physical_cores, m.efficiency_cores) == (14, 8)


def test_cpuinfo_gives_counts_only_when_whole(read, make_capture):
    text = (make_capture() / "proc/cpuinfo").read_text()
    m = read(text)
    assert (m.sockets, m.physical_cores, m.logical_cpus, m.numa_nodes) == (2, 8, 16, None)
    m = read(text.split("\n\n")[0])
    assert (m.microarch, m.sockets, m.logical_cpus, m.usable_cpus) == ("zen3", None, None, None)


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_reads_the_same_however_it_was_saved(read, make_capture, form):
    folder = make_capture()
    cpuinfo = (folder / "proc/cpuinfo").read_text()
    for text in (LSCPU, cpuinfo, json.dumps(detect(folder).to_json(), indent=2) + "\n"):
        assert read(SAVED_AS[form](text)) == read(text)


@pytest.mark.parametrize("prefix", [".", "host-1"])
def test_an_archive_reads_as_its_folder(make_capture, prefix):
    folder = make_capture()
    # The second name of a file goes into the archive as a hard link.
    os.link(folder / "proc/meminfo", folder / "proc/a")
    assert detect(pack(folder, prefix)) == detect(folder)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("target", "kilobytes"),
    [("../in", 1), ("/in", 1), ("../../out", None), ("{tmp}/out", None), ("meminfo", None)],
)
def test_links_stay_inside_the_capture(make_capture, tmp_path, packed, target, kilobytes):
    folder = make_capture({"proc/meminfo": None, "in": "MemTotal: 1 kB"})
    (tmp_path / "out").write_text("MemTotal: 2 kB")
    (folder / "proc/meminfo").symlink_to(target.format(tmp=tmp_path))
    machine = detect(pack(folder) if packed else folder)
    assert machine.memory_bytes == (kilobytes and kilobytes * 1024)


def test_a_pipe_in_a_folder_is_not_opened(make_capture):
    folder = make_capture({"proc/meminfo": None})
    os.mkfifo(folder / "proc/meminfo")
    assert detect(folder).memory_bytes is None


def test_without_sys_the_counts_come_from_cpuinfo(make_capture):
    folder = make_capture()
    shutil.rmtree(folder / "sys")
    m = detect(folder)
    assert (m.physical_cores, m.usable_cpus, m.l3_groups, m.core_groups) == (8, 16, None, ())


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (captures, "MAX_ARCHIVE_BYTES", "holds more than"),
        (trees, "MAX_ENTRIES", "entries"),
        (trees, "MAX_FILE_BYTES", "proc/cpuinfo is larger"),
    ],
)
def test_limits(make_capture, monkeypatch, module, limit, message):
    archive = pack(make_capture())
    monkeypatch.setattr(module, limit, 20_000 if module is captures else 50)
    with pytest.raises(InputError, match=message):
        detect(archive)


def test_a_cut_archive(make_capture, read):
    with pytest.raises(InputError, match="damaged"):
        read(pack(make_capture()).read_bytes()[:-200])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("name: value", "does not describe a CPU"),
        ("Architektur: x86_64", "LC_ALL=C"),
        (bytes(range(256)), "does not describe a CPU"),
        ('{"arch": "x86', "JSON is damaged"),
        ("{}", "no 'arch'"),
        ('{"format_version": 2}', "Upgrade toolkit"),
        ('{"format_version": "1"}', "not a version number"),
        ('{"arch": "x86_64", "sockets": true}', "'sockets' must be"),
        ('{"arch": "x86_64", "usable_cpus": 0}', "'usable_cpus' must be"),
        ('{"arch": "x86_64", "cpu_quota": NaN}', "'cpu_quota' must be"),
        ('{"arch": "x86_64", "features": "avx2"}', "'features' must be"),
        ('{"arch": "x86_64", "core_groups": [3]}', "'core_groups' must be"),
        (LSCPU.replace("0-15", "0-99999"), "not a list of CPUs"),
    ],
)
def test_bad_captures(read, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content)
    assert "capture.txt" in caught.value.message
    assert caught.value.hint


def test_bad_paths(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        detect(tmp_path / "missing.txt")
    with pytest.raises(InputError, match="proc/cpuinfo is missing"):
        detect(tmp_path)


def test_a_file_hides_a_name_but_a_stray_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rome").write_text(LSCPU)
    (tmp_path / "milan").mkdir()
    assert (detect("rome").microarch, detect("milan").microarch) == ("zen4", "zen3")


def test_saving_loses_nothing(make_capture, tmp_path):
    machine = detect(make_capture({"sys/fs/cgroup/cpu.max": "250000 100000"}))
    save_machine(machine, tmp_path / "saved.json")
    assert json.loads((tmp_path / "saved.json").read_text())["format_version"] == 1
    assert detect(tmp_path / "saved.json") == machine
