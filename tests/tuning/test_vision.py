"""`tune` on annotated photos."""

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests import tiny, vision
from toolkit.tuning import timing, vision_search

pytestmark = pytest.mark.slow


@pytest.fixture
def tune(monkeypatch):
    monkeypatch.setattr(vision_search, "_WEIGHT_RATIOS", ())
    monkeypatch.setattr(vision_search, "_SCALES", (0.75, 0.25))
    monkeypatch.setattr(vision_search, "_SMALL_SECONDS", 0)
    monkeypatch.setattr(timing.Timer, "explore", lambda *_: None)
    measure = timing.measure_with_control
    monkeypatch.setattr(timing, "measure_with_control", lambda c, _, t: measure(c, 0.05, t))
    return lambda *given, **named: toolkit.tune(*given, budget=280, backend="onnxruntime", **named)


def test_a_segmenters_input_shrinks_until_it_loses_too_much(tune, tmp_path):
    vision.stripes(tmp_path, 18)
    for photo in tmp_path.glob("val/*.png"):
        with Image.open(photo) as image:
            image.resize((192, 96)).save(photo.with_suffix(".jpg"), quality=95)
        photo.unlink()
        with Image.open(file := tmp_path / "val_masks" / photo.name) as mask:
            mask.resize((192, 96), Image.Resampling.NEAREST).save(file)
    described = {"task": "image-segmentation", "preprocess": "size=64,scale=1/255"}
    result = tune(vision.cell_segmenter(tmp_path / "net.onnx"), tmp_path, max_drop=15, **described)
    drops = {row.positions: row.expected_drop for row in result.candidates}
    assert result.metric == "miou"
    assert drops["48x48 pixels"] < 15 < drops["16x16 pixels"]
    assert drops["48x48 pixels, quick decoding"] < 15


def test_an_encoders_crop_and_position_embeddings_shrink_together(tune, tmp_path):
    random = np.random.default_rng(0)
    nodes = [
        tiny.node("Conv", ["image", "filters"], ["patches"], strides=[4, 4]),
        tiny.node("Reshape", ["patches", "shape"], ["flat"]),
        tiny.node("Transpose", ["flat"], ["tokens"], perm=[0, 2, 1]),
        tiny.node("Add", ["tokens", "positions"], ["x0"]),
        *(tiny.node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"]) for at in range(4)),
        tiny.node("ReduceMean", ["x4"], ["embedding"], axes=[1], keepdims=0),
    ]
    weights = {f"w{at}": np.linalg.qr(random.normal(size=(16, 16)))[0] for at in range(4)}
    weights |= {"filters": random.normal(size=(16, 3, 4, 4)), "shape": np.array([-1, 16, 64])}
    weights["positions"] = np.linspace(0, 1, 64)[None, :, None] * np.ones(16)
    graph = tiny.build(nodes, {"image": ["n", 3, 32, 32]}, {"embedding": ["n", 16]}, weights)
    for at in range(48):
        (folder := tmp_path / "photos" / f"class{at % 3}").mkdir(parents=True, exist_ok=True)
        colour = 200 * np.eye(3, dtype=int)[at % 3] + random.integers(0, 40, 3)
        Image.new("RGB", (120, 100), tuple(colour)).save(folder / f"{at}.jpg")
    recipe = "size=40,resize=short-side,crop=32,scale=1/255"
    described = {"task": "image-feature-extraction", "preprocess": recipe}
    model = tiny.save(graph, tmp_path / "net.onnx")
    result = tune(model, tmp_path / "photos", max_drop=5, **described)
    scores = {row.positions: row.search for row in result.candidates}
    assert scores["24x24 pixels"].value == 100 and scores["24x24 pixels"].agreement > 95


def test_a_detector_with_built_in_anchors_keeps_its_size(tune, tmp_path):
    document = vision.coco_document(vision.squares(tmp_path / "val", 36))
    data = vision.write_coco(tmp_path / "val.json", document)
    result = tune(vision.cell_detector(tmp_path / "net.onnx"), data, max_drop=5)
    assert result.metric == "map" and any("input size built in" in own for own in result.notes), (
        result.notes
    )
    assert any(row.variant == "int8" and row.search.value > 95 for row in result.candidates)
