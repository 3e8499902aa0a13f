import numpy as np
import pytest
from PIL import Image

import toolkit
from tests import tiny
from tests.inline_jobs import inline_jobs  # noqa: F401
from tests.tuning.timings import AMPLE_BUDGET, scripted_timings
from toolkit.errors import InputError

POSITIONS = {"prune": 0.4, "prune_by": "positions"}


def test_a_convolutional_network_sees_a_smaller_photo_through_the_same_input(
    colour_bundle, tmp_path
):
    got = toolkit.get(colour_bundle.path, variant="pruned", **POSITIONS)
    pruning = got.bundle.info.pruning
    assert (got.variant, pruning.positions) == ("pruned", "12x12 pixels")
    assert pruning.ratio == pytest.approx(1 - (12 / 16) ** 2, abs=0.01)
    assert got.bundle.info.inputs == colour_bundle.info.inputs

    # On a smooth ramp, Pillow's resampling and ONNX's agree.
    ramp = np.linspace(0, 1, 16, dtype=np.float32) * np.ones((16, 1), np.float32)
    small = np.asarray(Image.fromarray(ramp).resize((12, 12), Image.Resampling.BILINEAR))
    large, small = (np.stack([own, own.T / 2, -own])[None] for own in (ramp, small))
    want = tiny.bare_run(tiny.colour_net(side=12), {"photo": small})
    np.testing.assert_allclose(tiny.bare_run(got.model_file, {"photo": large}), want, atol=0.02)


def test_int8_is_pruned_too_and_keeps_its_answers(colours):
    options = {**POSITIONS, **colours.description, "calibration": colours.data}
    row = toolkit.evaluate(colours.model, colours.data, variant="pruned-int8", **options).rows[0]
    assert (row.variant, row.value, row.agreement) == ("pruned-int8", 90, 100)


def test_a_model_with_its_size_built_in_is_named(tmp_path, text_bundle):
    nodes = [
        tiny.node("Conv", ["x", "w"], ["c"]),
        tiny.node("Flatten", ["c"], ["flat"]),
        tiny.node("MatMul", ["flat", "head"], ["y"]),
    ]
    weights = {"w": np.ones((2, 3, 1, 1)), "head": np.ones((128, 2))}
    flat = tiny.build(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 2]}, weights)
    for model in (tiny.save(flat, tmp_path / "flat.onnx"), text_bundle.path):
        with pytest.raises(InputError, match=r"positions of \w+ cannot be pruned"):
            toolkit.get(model, variant="pruned", **POSITIONS)


def test_tune_tries_fewer_positions(colours):
    options = {"max_drop": 10, "budget": AMPLE_BUDGET, "backend": "onnxruntime"}
    with scripted_timings():
        rows = toolkit.tune(
            colours.model, colours.data, **options, **colours.description
        ).candidates
    reduced = {row.positions: row for row in rows if row.positions}
    assert len(reduced) >= 3
    assert all(row.search.agreement == 100 and row.prune >= 0.2 for row in reduced.values())
