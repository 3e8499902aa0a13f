import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("workflow", [".github/workflows/ci.yml", "examples/build-images.yml"])
def test_workflow_passes_actionlint(workflow: str) -> None:
    if shutil.which("actionlint") is None:
        if os.environ.get("CI"):
            pytest.fail("actionlint is not on PATH; .ci/services installs it with micromamba")
        pytest.skip("actionlint is not on PATH")

    result = subprocess.run(["actionlint", workflow], cwd=ROOT, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
