import json
import sys

import pytest

import toolkit
from toolkit.backends import BACKENDS
from toolkit.errors import InputError


def selected(**options):
    return [build.name for build in toolkit.setup(dry_run=True, **options).builds if build.selected]


def test_a_dry_run_explains_and_installs_nothing(cli, home):
    builds = cli("setup", "--dry-run", "--target", "zen4", "--json").json["builds"]
    assert [build["name"] for build in builds[:3]] == ["onnxruntime", "torch", "openvino"]
    assert all({"packages", "env", "selected", "reason"} <= build.keys() for build in builds)
    assert "AVX-512 VNNI" in builds[0]["reason"]
    assert ("torch==2.13.0+cpu" in builds[1]["packages"]) == (sys.platform == "linux")
    assert not (home / "envs").exists()


@pytest.mark.parametrize(
    ("target", "zentf", "zentorch", "phrase"),
    [
        ("zen5", True, True, "AVX-512 kernels"),
        ("zen3", True, False, "adds nothing without AVX-512"),
        ("icelake", False, False, "tuned for AMD's CPUs"),
        ("neoverse_v1", False, False, "no wheels for aarch64"),
    ],
)
def test_the_plugins_are_in_only_where_they_can_help(target, zentf, zentorch, phrase):
    builds = {build.name: build for build in toolkit.setup(target=target, dry_run=True).builds}
    assert (builds["zentf"].selected, builds["zentorch"].selected) == (zentf, zentorch)
    assert phrase in builds["zentorch"].reason
    wheel = "tensorflow==" if target == "neoverse_v1" else "tensorflow-cpu=="
    assert builds["tensorflow"].packages[0].startswith(wheel)


def test_a_build_is_out_on_a_python_that_it_has_no_wheels_for(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho Python 3.14.1\n")
    python.chmod(0o755)
    builds = {b.name: b for b in toolkit.setup(target="zen4", python=python, dry_run=True).builds}
    assert (builds["zentorch"].selected, builds["zentf"].selected) == (True, False)
    assert "not 3.14.1" in builds["zentf"].reason


def test_backends_narrow_the_choice():
    assert selected(backends="torch-compile") == ["torch"]


def test_every_capture_gets_builds_or_reasons(shared):
    for name, expected in json.loads((shared / "cpus/expected.json").read_text()).items():
        builds = toolkit.setup(target=shared / "cpus" / name, dry_run=True).builds[:3]
        suited = expected["arch"] in ("x86_64", "aarch64") and expected.get("microarch") != "k10"
        assert [build.selected for build in builds] == [suited] * 3, name
        assert suited or all("wheels" in build.reason for build in builds)


def test_another_architecture_is_chosen_for_but_not_installed(home):
    target = "neoverse_v1" if toolkit.detect().arch == "x86_64" else "zen3"
    assert {build.status for build in toolkit.setup(target=target).builds} <= {"planned", "out"}
    assert not (home / "envs").exists()


@pytest.mark.parametrize("path", ["/no/such/python", "/bin/true"])
def test_what_is_not_python_is_refused(path):
    with pytest.raises(InputError, match="not a working Python"):
        toolkit.setup(python=path, dry_run=True)


def test_a_failed_build_does_not_stop_the_others(cli, home, tmp_path):
    ran = cli("setup", "--backend", "openvino,onnxruntime", "--wheels", tmp_path, "--json")
    ran.refused(3, "no wheel of openvino==")
    states = {build["name"]: build["status"] for build in json.loads(ran.out)["builds"][:3]}
    assert states == {"onnxruntime": "present", "torch": "out", "openvino": "failed"}
    assert not list((home / "envs").iterdir())


@pytest.mark.real
def test_setup_proves_each_backend_and_a_second_run_does_nothing(cli, session_home):
    builds = cli("setup", "--json").json["builds"]
    proven = {name for build in builds for name in build["proven"]}
    assert proven == {name for name, own in BACKENDS.items() if own.build.name in selected()}
    own = {build["name"]: build for build in builds}
    assert own["tensorflow"]["active"] == (own["tensorflow"]["env"]["TF_ENABLE_ONEDNN_OPTS"] == "1")
    assert all(own[name]["active"] for name in ("zentf", "zentorch") if own[name]["selected"])
    assert len({own[name]["python"] for name in ("onnxruntime", "torch", "tensorflow")}) == 3
    installed = [path.name for path in session_home.glob("envs/*/lib/*/site-packages/*.dist-info")]
    assert not [name for name in installed if name.startswith(("nvidia", "cuda", "triton"))]
    again = cli("setup", "--json", env={"PIP_NO_INDEX": "1"})
    assert again.err == ""
    assert {build["status"] for build in again.json["builds"]} - {"out"} == {"present"}
