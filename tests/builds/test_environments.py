"""Real pip and real environments, with tiny generated wheels."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.marks import linux
from tests.waiting import wait_until
from toolkit.builds import catalog, environments
from toolkit.builds.catalog import Build, CpuWheel
from toolkit.errors import SystemFault

TINY = Build("tiny", ("tiny-frame==1.0",), lambda _: "It is small.")
INSTALL = (
    "import logging; logging.basicConfig(level='INFO')\n"
    "from tests.builds.test_environments import *\n"
    "catalog.WORKER_PACKAGES = ()\n"
    "print(environments.install(TINY).folder)"
)


def write_wheel(folder, version="1.0"):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = (
        folder / f"tiny_frame-{version}-py3-none-any.whl",
        f"tiny_frame-{version}.dist-info",
    )
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny_frame.py", f"VERSION = {version!r}")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny-frame\nVersion: {version}"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture(autouse=True)
def pip_settings(home, tmp_path, monkeypatch):
    """pip sees only what a test gives it, and never an index on the network."""
    monkeypatch.setattr(catalog, "WORKER_PACKAGES", ())
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    path, nowhere = tmp_path / "pip.conf", (tmp_path / "no-index").as_uri()
    path.write_text(
        f"[global]\nindex-url = {nowhere}\nretries = 1\n"
        f"extra-index-url = {nowhere}\nfind-links = {tmp_path / 'wheels'}\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def version_in(environment):
    command = [environment.python, "-I", "-c", "import tiny_frame; print(tiny_frame.VERSION)"]
    return subprocess.check_output(command, text=True).strip()


def start_install():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", INSTALL], text=True, **pipes)


def test_the_users_pip_settings_are_honoured_and_a_second_run_needs_nothing(tmp_path, home):
    wheel = write_wheel(tmp_path / "wheels")
    first = environments.install(TINY)
    assert first.folder.is_relative_to(home)
    assert version_in(first) == "1.0"
    wheel.unlink()
    assert environments.install(TINY) == first


def test_a_folder_of_wheels(tmp_path):
    wheels = write_wheel(tmp_path / "a folder").parent
    assert version_in(environments.install(TINY, wheels=wheels)) == "1.0"


def test_the_running_python_is_used_where_it_has_the_build(home):
    assert environments.install(replace(TINY, packages=("numpy>=2",))).python == Path(
        sys.executable
    )
    assert not (home / "envs").exists()


@linux
def test_the_cpu_wheel_is_taken_even_from_its_own_index_and_the_plain_one_never(tmp_path):
    write_wheel(tmp_path / "wheels")
    build = replace(TINY, cpu_wheel=CpuWheel("tiny-frame==1.0", (tmp_path / "index").as_uri()))
    with pytest.raises(SystemFault, match=r"no wheel of tiny-frame==1\.0\+cpu"):
        environments.install(build)
    wheel = write_wheel(tmp_path / "index" / "tiny-frame", "1.0+cpu")
    wheel.with_name("index.html").write_text(f'<a href="{wheel.as_uri()}">{wheel.name}</a>')
    assert version_in(environments.install(build)) == "1.0+cpu"


def test_no_network(monkeypatch, closed_port):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{closed_port}/simple")
    with pytest.raises(SystemFault, match="cannot reach") as caught:
        environments.install(TINY)
    assert "secret" not in str(caught.value)


def test_a_python_without_wheels_is_refused():
    with pytest.raises(SystemFault, match="needs Python <3"):
        environments.install(replace(TINY, pythons="<3"))


def test_a_damaged_environment_is_made_again(tmp_path, home):
    write_wheel(tmp_path / "wheels")
    environments.install(TINY).python.unlink()
    assert version_in(environments.install(TINY)) == "1.0"
    assert len(list(home.glob("envs/*"))) == 1


def test_the_run_after_a_kill_succeeds(tmp_path, home):
    write_wheel(tmp_path / "wheels")
    with start_install() as killed:
        wait_until(lambda: any(home.glob("envs/*/scratch")))
        killed.kill()
    assert environments.find(TINY) is None
    assert version_in(environments.install(TINY)) == "1.0"


def test_two_runs_at_once_install_once(tmp_path):
    write_wheel(tmp_path / "wheels")
    runs = [start_install() for _ in range(2)]
    (first, first_log), (second, second_log) = (run.communicate() for run in runs)
    assert first == second != ""
    assert (first_log + second_log).count("Installing the tiny build") == 1


def make_own_environment(folder, *site_folders):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "more.pth").write_text("\n".join(map(str, site_folders)))
    return environments.interpreter(folder / "bin" / "python")


def test_a_named_environment_wins_over_one_made_earlier(tmp_path):
    write_wheel(tmp_path / "wheels")
    made = environments.install(TINY)
    (packages,) = made.folder.glob("lib/python*/site-packages")
    own = make_own_environment(tmp_path / "own", packages, sysconfig.get_path("purelib"))
    named = environments.install(TINY, own)
    assert (named.python, version_in(named)) == (own.path, "1.0")
    assert environments.find(TINY) == made
    environments.prefer(named, own)
    assert environments.find(TINY) == named

    # A Python without the build has an environment made from it, which then wins in turn.
    bare = make_own_environment(tmp_path / "bare")
    newer = environments.install(TINY, bare)
    environments.prefer(newer, bare)
    assert environments.find(TINY) == newer != made
    environments.prefer(made, environments.interpreter())
    assert environments.find(TINY) == made

    environments.prefer(named, own)
    own.path.unlink()
    assert environments.find(TINY) == made
