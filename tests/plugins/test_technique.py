"""The technique in docs/add-a-technique.md works, given only its module and its line."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tests import tiny
from toolkit.files import PACKAGE, shipped_folder

PAGE = Path(__file__).parents[2] / "docs" / "add-a-technique.md"
PROGRAM = """
import sys, toolkit
for variant in ("clustered", "clustered-int8"):
    toolkit.get(sys.argv[1], variant=variant, clusters=4, output=variant)
"""


def test_one_module_and_one_line_add_two_variants(tmp_path, home):
    module, line = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    package = shutil.copytree(PACKAGE, tmp_path / "toolkit")
    (tmp_path / "templates").symlink_to(shipped_folder("templates"))
    (package / "models" / "steps" / "cluster.py").write_text(module)
    registry = package / "techniques.py"
    registry.write_text(registry.read_text().replace("TECHNIQUES = {", "TECHNIQUES = {" + line))
    weights = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    model = tiny.save(tiny.dense(weights), tmp_path / "dense.onnx")

    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PROGRAM, model], cwd=tmp_path, env=env, check=True)

    (clustered,) = onnx.load(tmp_path / "clustered" / "model.onnx").graph.initializer
    assert len(np.unique(numpy_helper.to_array(clustered))) == 4
    info = json.loads((tmp_path / "clustered-int8" / "bundle.json").read_text())
    assert info["variant"] == "clustered-int8"
    assert info["recipe"] == [
        {"step": "cluster", "clusters": 4},
        {"step": "quantize", "method": "plain", "max_drop": None},
    ]
