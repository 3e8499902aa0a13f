"""The scripts in benchmarks/ still import, and `against_commit.py` gives the right verdicts."""

import shutil
from collections import Counter
from importlib import import_module
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize("script", sorted(file.stem for file in BENCHMARKS.glob("*.py")))
def test_script_imports(script):
    if script == "loadgen":
        pytest.importorskip("mlperf_loadgen")
    assert Path(import_module(script).__file__).parent == BENCHMARKS


@pytest.mark.parametrize(
    ("new", "control", "higher_is_better", "verdict"),
    [
        ([101, 102, 101, 102], 100, False, "ok"),
        ([110, 111, 110, 111], 100, False, "WORSE"),
        ([110, 111, 110, 111], 100, True, "ok"),
        ([90, 91, 90, 91], 100, True, "WORSE"),
        ([90, 112, 95, 108], 100, False, "unclear"),
        ([110, 111, 110, 111], 110, False, "unclear"),
    ],
)
def test_verdict_takes_the_whole_interval_and_the_control(new, control, higher_is_better, verdict):
    figures = import_module("commits.figures")
    samples = {"base": [100] * 4, "new": new, "control": [control] * 4}
    quantity = figures.Quantity("figure", "", higher_is_better)
    assert figures.paired_figure("name", quantity, samples, "").verdict(3) == verdict


def test_every_side_has_every_position_equally_often():
    orders = islice(import_module("commits.timed").balanced_orders(list("abc")), 3)
    assert len(Counter(place for order in orders for place in enumerate(order))) == 9


def test_graph_digest_sees_weights_but_not_inner_names(tmp_path):
    def digest(inner: str, weight: float) -> str:
        x, y = (helper.make_tensor_value_info(name, 1, [1]) for name in "xy")
        nodes = [
            helper.make_node("Mul", ["x", f"{inner}.weight"], [inner]),
            helper.make_node("Relu", [inner], ["y"]),
        ]
        weights = onnx.numpy_helper.from_array(np.float32([weight]), f"{inner}.weight")
        graph = helper.make_graph(nodes, "graph", [x], [y], [weights])
        onnx.save(helper.make_model(graph), tmp_path / "model.onnx")
        return import_module("commits.accuracy").graph_digest(tmp_path / "model.onnx")

    assert digest("a", 2) == digest("b", 2) != digest("a", 3)


def test_models_are_made_again_only_if_the_code_that_makes_them_changes(tmp_path):
    checkouts, work = import_module("commits.checkouts"), tmp_path / "work"

    def checkout_with(changed: str):
        shutil.rmtree(package := tmp_path / "checkout" / "toolkit", ignore_errors=True)
        for folder in ("", "serving", "compression"):
            (package / folder).mkdir(parents=True)
            (package / folder / "__init__.py").write_text(f"changed = {folder == changed}")
        return checkouts.open_checkout(package.parent, work)

    first, serving, compression = map(checkout_with, ("nothing", "serving", "compression"))
    assert first.source != serving.source
    assert first.home == serving.home != compression.home
