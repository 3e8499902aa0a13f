"""int8 of published detectors and a segmenter, checked against ONNX Runtime's float answers."""

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.published import bare_outputs
from tests.ruined import arrays, snr_db

pytestmark = pytest.mark.real


def images_in(folder, size, count):
    files = sorted(folder.rglob("*.jpg"))[:count]
    pixels = [Image.open(own).convert("RGB").resize(size, Image.BILINEAR) for own in files]
    return np.stack(pixels).transpose(0, 3, 1, 2).astype(np.float32)


def test_a_face_detector_keeps_its_faces(shared, tmp_path):
    source = shared / "models/ultraface.onnx"
    seen, unseen = (
        (images_in(shared / "data/coco" / part, (320, 240), 60) - 127) / 128
        for part in ("calib", "val")
    )
    options = {"variant": "int8", "calibration": arrays(tmp_path / "seen.npz", input=seen)}
    int8 = toolkit.get(source, **options)
    assert not int8.bundle.info.quantization.check.repairs
    right, found = (
        np.array([bare_outputs(model, input=own[None])["scores"][0, :, 1] for own in unseen])
        for model in (source, int8.model_file)
    )
    assert (right > 0.8).sum() > 20
    assert (found[right > 0.8] > 0.6).mean() > 0.9

    (row,) = toolkit.evaluate(source, arrays(tmp_path / "unseen.npz", input=unseen), **options).rows
    assert {(own.name, own.kind) for own in row.outputs} == {
        ("scores", "scores"),
        ("boxes", "values"),
    }
    assert row.agreement > 80


def test_a_segmenters_masks_raise_no_false_alarm(shared, tmp_path):
    source = shared / "models/twinlitenet.onnx"
    seen, unseen = (
        images_in(shared / "data/camvid" / part, (640, 360), 6) / 255 for part in ("calib", "val")
    )
    options = {"variant": "int8", "calibration": arrays(tmp_path / "seen.npz", images=seen)}
    options["recipe"] = "plain"
    data = arrays(tmp_path / "unseen.npz", images=unseen)
    result = toolkit.evaluate(source, data, max_drop=3, **options)
    assert result.passed
    assert [(own.kind, own.axis) for own in result.rows[0].outputs] == [("classes", 1)] * 2
    right, found = (
        bare_outputs(model, images=unseen[:1])["da"]
        for model in (source, toolkit.get(source, **options).model_file)
    )
    assert snr_db(right, found) > 20
