"""toolkit, installed outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]


def test_the_main_job_runs_from_a_wheel(tmp_path, cli, closed_port):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    env = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True)
    pip = [sys.executable, "-m", "pip", "--python", env / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", wheel], check=True)
    installed = [path.name.lower() for path in env.glob("lib/*/site-packages/*.dist-info")]
    assert not [n for n in installed if n.startswith(("torch", "tensorflow", "nvidia", "cuda"))]

    def toolkit(*arguments, **options):
        return cli(
            *arguments, "--json", program=[env / "bin/toolkit"], cwd=tmp_path, **options
        ).json

    backends = "--backend", "onnxruntime,openvino"
    builds = toolkit("setup", *backends)["builds"]
    assert {"onnxruntime", "openvino"} <= {name for build in builds for name in build["proven"]}
    assert toolkit("get", "model", "resnet50", "--variant", "int8")["variant"] == "int8"
    offline = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port}", "PIP_NO_INDEX": "1"}
    rows = toolkit("bench", "resnet50", *backends, "--duration", "500ms", env=offline)["rows"]
    assert [row["error"] for row in rows] == [None] * 4
    shutil.rmtree(env)


def test_an_install_from_git_has_the_zoo_and_the_templates(tmp_path, cli, colour_bundle):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a git checkout")
    folder = tmp_path / "packages"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, f"git+{ROOT.as_uri()}"], check=True)
    installed = {"env": {"PYTHONPATH": str(folder)}, "cwd": tmp_path}
    found = cli("-c", "import toolkit; print(toolkit)", program=[sys.executable], **installed)
    assert str(folder) in found.out
    assert "resnet50" in cli("list", **installed).out
    assert "FROM " in cli("dockerfile", colour_bundle.path, **installed).out
