"""`tune` on annotated photos."""

import pytest
from PIL import Image

import toolkit
from tests import vision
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


def test_a_detector_with_built_in_anchors_keeps_its_size(tune, tmp_path):
    document = vision.coco_document(vision.squares(tmp_path / "val", 36))
    data = vision.write_coco(tmp_path / "val.json", document)
    result = tune(vision.cell_detector(tmp_path / "net.onnx"), data, max_drop=5)
    assert result.metric == "map" and any("input size built in" in own for own in result.notes), (
        result.notes
    )
    assert any(row.variant == "int8" and row.search.value > 95 for row in result.candidates)
