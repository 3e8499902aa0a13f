import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from toolkit.cli.main import cli
from toolkit.hardware import detect


def run(*arguments):
    return CliRunner().invoke(cli, ["detect", *map(str, arguments)])


def test_text():
    result = run("--from", "genoa")
    assert result.exit_code == 0
    assert "Genoa" in result.stdout
    assert "AVX2, AVX-512, VNNI, bf16" in result.stdout


def test_json_has_null_for_what_is_unknown():
    document = json.loads(run("--from", "zen3", "--json").stdout)
    assert (document["schema"], document["arch"], document["vendor"]) == (1, "x86_64", "AMD")
    unknown = "model_name sockets numa_nodes l3_groups physical_cores logical_cpus usable_cpus"
    assert [document[key] for key in unknown.split()] == [None] * 7


def test_saved_and_printed_json_read_back(tmp_path):
    printed = run("--save", tmp_path / "saved.json", "--json").stdout
    (tmp_path / "printed.json").write_text(printed)
    assert json.loads(printed) == {"schema": 1, **detect().to_json()}
    for name in ("saved.json", "printed.json"):
        assert run("--from", tmp_path / name, "--json").stdout == printed


def test_save_leaves_a_folder_alone(tmp_path):
    (tmp_path / "kept").touch()
    assert run("--save", tmp_path).exit_code == 2
    assert (tmp_path / "kept").exists()


def test_a_bad_capture_is_bad_input():
    result = run("--from", "milna", "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "Did you mean 'milan'?" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_nothing_heavy_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "toolkit", "detect"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in loaded
    assert not {"numpy", "pydantic", "rich", "psutil", "cpuinfo", "onnxruntime"} & loaded
