"""toolkit, installed outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_main_job_runs_from_an_install(origin, tmp_path, cli, closed_port):
    env = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True)
    pip = [sys.executable, "-m", "pip", "--python", env / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", origin(tmp_path)], check=True)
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
