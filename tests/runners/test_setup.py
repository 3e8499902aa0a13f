import json
import sys

import pytest

import toolkit
from toolkit.errors import InputError


def selected(**options):
    return [build.name for build in toolkit.setup(dry_run=True, **options).builds if build.selected]


def test_a_dry_run_explains_and_installs_nothing(cli, home):
    builds = cli("setup", "--dry-run", "--target", "zen4", "--json").json["builds"]
    assert [build["name"] for build in builds] == ["onnxruntime", "torch", "openvino"]
    assert all({"packages", "env", "selected", "reason"} <= build.keys() for build in builds)
    assert "AVX-512 VNNI" in builds[0]["reason"]
    assert ("torch==2.13.0+cpu" in builds[1]["packages"]) == (sys.platform == "linux")
    assert not (home / "envs").exists()


def test_backends_narrow_the_choice():
    assert selected(backends="torch-compile") == ["torch"]


def test_every_capture_gets_builds_or_reasons(shared):
    for name, expected in json.loads((shared / "cpus/expected.json").read_text()).items():
        builds = toolkit.setup(target=shared / "cpus" / name, dry_run=True).builds
        suited = expected["arch"] in ("x86_64", "aarch64") and expected.get("microarch") != "k10"
        assert [build.selected for build in builds] == [suited] * 3, name
        assert suited or all("wheels" in build.reason for build in builds)


def test_another_architecture_is_chosen_for_but_not_installed(home):
    target = "neoverse_v1" if toolkit.detect().arch == "x86_64" else "zen3"
    assert {build.status for build in toolkit.setup(target=target).builds} == {"planned"}
    assert not (home / "envs").exists()


@pytest.mark.parametrize("path", ["/no/such/python", "/bin/true"])
def test_what_is_not_python_is_refused(path):
    with pytest.raises(InputError, match="not a working Python"):
        toolkit.setup(python=path, dry_run=True)


def test_a_failed_build_does_not_stop_the_others(cli, home, tmp_path):
    ran = cli("setup", "--backend", "openvino,onnxruntime", "--wheels", tmp_path, "--json")
    ran.refused(3, "no wheel of openvino==")
    states = {build["name"]: build["status"] for build in json.loads(ran.out)["builds"]}
    assert states == {"onnxruntime": "present", "torch": "out", "openvino": "failed"}
    assert not list((home / "envs").iterdir())


@pytest.mark.real
def test_setup_proves_each_backend_and_a_second_run_does_nothing(cli, session_home):
    builds = cli("setup", "--json").json["builds"]
    assert [name for build in builds for name in build["proven"]] == [
        "onnxruntime",
        "torch",
        "torch-compile",
        "openvino",
    ]
    assert len({build["python"] for build in builds}) == 3
    installed = [path.name for path in session_home.glob("envs/*/lib/*/site-packages/*.dist-info")]
    assert not [name for name in installed if name.startswith(("nvidia", "cuda", "triton"))]
    again = cli("setup", "--json", env={"PIP_NO_INDEX": "1"})
    assert again.err == ""
    assert {build["status"] for build in again.json["builds"]} == {"present"}
