import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import toolkit
from scripts import render_dockerfiles
from toolkit.deploy.bases import base_from_name
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError
from toolkit.start import refusal

BIN = Path(sys.executable).parent


def test_the_rendered_dockerfiles_are_current():
    kept = {path.name: path.read_text() for path in render_dockerfiles.FOLDER.iterdir()}
    assert kept == render_dockerfiles.rendered(), "run scripts/render_dockerfiles.py"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch", "torch-compile"])
def test_only_a_compiling_backend_gets_a_compiler(backend):
    text = toolkit.dockerfile(backend=backend, target="zen4")
    assert ("g++" in text) == (backend == "torch-compile")
    assert ("torch==2.13.0+cpu" in text) == backend.startswith("torch")


def test_hadolint_finds_nothing(colour_bundle):
    hadolint = shutil.which("hadolint", path=f"{BIN}:{os.environ['PATH']}")
    if not hadolint:
        pytest.skip("needs hadolint")
    texts = [
        *render_dockerfiles.rendered().values(),
        toolkit.dockerfile(colour_bundle.path, base_image="ubuntu:24.04"),
        toolkit.dockerfile(backend="torch-compile", base_image="rockylinux:9"),
    ]
    for text in texts:
        done = subprocess.run([hadolint, "-"], input=text, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, "")


def test_the_target_sets_the_platform_and_the_model_is_the_last_layer(cli, colour_bundle, tmp_path):
    ran = cli(
        "dockerfile", colour_bundle.path, "--target", "neoverse_v1", "--output", tmp_path / "d"
    )
    assert ran.code == 0
    lines = (tmp_path / "d" / "Dockerfile").read_text().splitlines()
    assert "linux/arm64" in lines[0]
    assert [x for x in lines if x.startswith(("COPY", "RUN"))][-1].startswith("COPY model ")


def test_a_bundle_that_the_target_cannot_run_is_refused(words, tmp_path):
    wide = toolkit.get(words.model, variant="int8", target="zen4").path
    assert "zen5" in toolkit.dockerfile(wide, target="zen5")
    with pytest.raises(InputError, match="could overflow on zen3"):
        toolkit.build(wide, target="zen3", context=tmp_path / "context")
    with pytest.raises(InputError, match="no wheels for ppc64le"):
        toolkit.dockerfile(target="power9le")


@pytest.mark.parametrize(
    "text", ["Upper", "a b", "a\nRUN x", "a\n", "a:$HOME", 'a"', "a:", "-a", "a" * 300, "a:b:c", ""]
)
def test_bad_references(text):
    with pytest.raises(InputError, match="not a valid image name"):
        checked_reference(text, "--tag")


@pytest.mark.parametrize(
    ("reference", "python"),
    [
        ("python:3.13-slim", "3.13"),
        ("debian:bookworm-slim", "3.11"),
        ("example.com:5000/library/debian:13", "3.13"),
        ("ubuntu:24.04", "3.12"),
        ("rockylinux:9", "3.12"),
        ("example.com/ubi9/ubi-minimal:latest", "3.12"),
        ("python:3.12-alpine", None),
        ("python:3.9-slim", None),
        ("ubuntu:latest", None),
        ("team/base:1", None),
    ],
)
def test_what_a_bases_name_tells(reference, python):
    base = base_from_name(reference)
    assert (base and base.python) == python


@pytest.mark.parametrize(
    ("tag", "glibc"),
    [("3.12-slim-bookworm", 36), ("3.13-trixie", 41), ("3.12-slim", 36), ("3.11.2-slim", 31)],
)
def test_the_glibc_of_a_python_image_is_that_of_its_debian_release(tag, glibc):
    # OpenVINO's Arm wheels need 2.35.
    assert base_from_name(f"python:{tag}").glibc == glibc


def test_an_image_refuses_a_cpu_that_its_wheels_would_die_on():
    env = {"TOOLKIT_TARGET": "zen3", "TOOLKIT_NEEDED_FEATURES": "sse4_2"}
    assert refusal(toolkit.detect("haswell"), env) is None
    assert "lacks sse4_2" in refusal(toolkit.detect("k10"), env)


def test_no_engine(cli, tmp_path, colours):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    for arguments in (["build"], ["bench", colours.model, "--container"]):
        cli(*arguments, env=env).refused(3, "No container engine", "--context")


def test_a_denied_socket(monkeypatch):
    def deny(unconnected, _):
        # The docker SDK leaves it open.
        unconnected.close()
        raise PermissionError(13, "Permission denied")

    monkeypatch.setenv("DOCKER_HOST", "unix:///absent/engine.sock")
    monkeypatch.setattr(socket.socket, "connect", deny)
    with pytest.raises(toolkit.SystemFault, match=r"may not use.*group"):
        toolkit.build()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["build", "--tag", "My Model"], "--tag"),
        (["build", "--push"], "--tag"),
        (["dockerfile", "--base-image", "x\nRUN y"], "--base-image"),
        (["dockerfile", "--variant", "int8"], "MODEL"),
        (["bench", "resnet50", "--memory", "1g"], "--container"),
        (["bench", "resnet50", "--container", "--memory", "lots"], "512m"),
        (["bench", "resnet50", "--cpus", "0"], "--cpus"),
        (["bench", "resnet50", "--cpuset", "9999"], "CPUs"),
        (["exec", "--", "no-such-program"], "no-such-program"),
    ],
)
def test_bad_usage(cli, arguments, phrase):
    cli(*arguments).refused(2, phrase)


def test_a_bundles_scripts_run_from_any_path(cli, colour_bundle, colours, tmp_path):
    folder = tmp_path / "a 'b' \"c\" $HOME\n`d`"
    toolkit.get(colour_bundle.path, variant="float", output=folder)
    env = {"PATH": f"{BIN}:{os.environ['PATH']}"}
    timed = cli(1, 2, "--duration", "80ms", "--json", program=[folder / "run_bench.sh"], env=env)
    assert [(row["threads"], row["batch"]) for row in timed.json["rows"]] == [(1, 2)]
    scored = cli(colours.data, "--json", program=[folder / "run_eval.sh"], env=env)
    assert scored.json["rows"][0]["value"] == 90
    cli(program=[folder / "run_eval.sh"]).refused(2, "DATA")
    assert "colours, float" in (folder / "README.txt").read_text()


def test_a_zips_scripts_can_be_run(colour_bundle, tmp_path):
    toolkit.get(colour_bundle.path, variant="float", output=tmp_path / "b.zip")
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        assert archive.getinfo("run_bench.sh").external_attr >> 16 & 0o111
        assert "README.txt" in archive.namelist()


def test_only_an_image_that_needs_openmp_installs_it():
    assert "libgomp1" in str(toolkit.dockerfile(backend="lightgbm"))
    assert "libgomp1" in toolkit.dockerfile(backend="zentf", target="zen4")
    assert "libgomp1" in toolkit.dockerfile(package="LightGBM>=4")
    assert "libgomp1" not in str(toolkit.dockerfile(backend="llvm-trees"))
