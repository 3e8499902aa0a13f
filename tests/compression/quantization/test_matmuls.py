import numpy as np
import pytest

import toolkit
from tests import tiny
from tests.inline_jobs import inline_jobs  # noqa: F401


@pytest.mark.parametrize(
    ("loudness", "recipe"),
    [(1, "static scales for 2 layers"), (300, "static scales for 1 layer, per-row scales for 1")],
)
def test_a_tensor_with_a_few_loud_rows_keeps_a_scale_for_each_row(tmp_path, loudness, recipe):
    normal = np.random.default_rng(0).normal
    nodes = [
        tiny.node("MatMul", ["x", "w1"], ["wide"]),
        tiny.node("LayerNormalization", ["wide", "gain"], ["normal"]),
        tiny.node("MatMul", ["normal", "w2"], ["y"]),
    ]
    weights = {"w1": normal(0, 1, (32, 48)), "gain": np.ones(48), "w2": normal(0, 1, (48, 16))}
    net = tiny.build(nodes, {"x": ["batch", 20, 32]}, {"y": ["batch", 20, 16]}, weights)
    rows = np.float32(normal(0, 1, (300, 20, 32)))
    rows[:, 0] *= loudness
    # One loud channel alone is evened out, and needs no such care.
    rows[:, :, 5] *= 20
    np.savez(tmp_path / "x.npz", x=rows[50:])
    path = tiny.save(net, tmp_path / "net.onnx")
    got = toolkit.get(path, variant="int8", recipe="static", calibration=tmp_path / "x.npz")
    assert got.bundle.info.quantization.recipe.startswith(recipe)
    ours, want = (tiny.bare_run(file, {"x": rows[:50]}) for file in (got.model_file, path))
    assert tiny.relative_error(ours, want) < 0.05
