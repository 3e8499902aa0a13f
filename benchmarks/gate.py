"""How often `toolkit compare` raises a false alarm, and how often it catches 20% more work.

python benchmarks/gate.py
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common.ratios import print_heading, verdict
from onnx import helper

import toolkit

RUNS, WIDTH = 20, 64


def convolution_bundle(folder: Path, layers: int) -> Path:
    """Make a Bundle of `layers` convolutions of equal size."""
    weights = (
        np.random.default_rng(0).normal(0, 0.04, (layers, WIDTH, WIDTH, 3, 3)).astype(np.float32)
    )
    nodes = [
        helper.make_node("Conv", [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"], pads=[1] * 4)
        for layer in range(layers)
    ]
    ends = [
        [helper.make_tensor_value_info(f"x{layer}", 1, ["batch", WIDTH, 56, 56])]
        for layer in (0, layers)
    ]
    constants = [
        onnx.numpy_helper.from_array(kernel, f"w{layer}") for layer, kernel in enumerate(weights)
    ]
    graph = helper.make_graph(nodes, "stack", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path := folder / f"{layers}.onnx")
    return toolkit.get(path, variant="float", output=folder / str(layers)).path


def main(folder: Path) -> bool:
    print_heading(f"compare with its defaults, {RUNS} runs each")
    old = convolution_bundle(folder, 10)
    others = {
        "its copy": shutil.copytree(old, folder / "copy"),
        "20% more work": convolution_bundle(folder, 12),
    }
    rows = {name: [] for name in others}
    for _ in range(RUNS):
        for name, new in others.items():
            rows[name].append(toolkit.compare(old, new).rows[0])
    alarms = {name: sum(row.regressed for row in found) for name, found in rows.items()}
    for name, found in rows.items():
        slowdowns = [row.slowdown.value for row in found]
        spread = f"{min(slowdowns):.1f}% to {max(slowdowns):.1f}%"
        print(f"  against {name}: {alarms[name]} alarms; slowdowns {spread}")
    passed = alarms["its copy"] <= 1 and alarms["20% more work"] >= RUNS - 1
    print(f"  at most 1 false alarm, and at least {RUNS - 1} caught: {verdict(passed)}")
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
