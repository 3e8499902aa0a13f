"""Boxes in each layout, from a photo's pixels and back to them."""

import json

import numpy as np
import onnx
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import toolkit
from tests import tiny, vision
from tests.serving.servers import ask
from tests.vision import KNOWN, NAMES, constant_net, outputs_in, yolo_metadata
from toolkit.bundle import ImageSettings
from toolkit.errors import InputError
from toolkit.processors.image_transforms import placement, transform
from toolkit.tasks.vision.boxes import Detections, overlaps, suppressed

SQUASH = "size=64,scale=1/255"


@pytest.fixture
def photo(tmp_path):
    """256x128 when upright. Letterboxed to 64, it lies between the rows 16 and 48."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (128, 256), "grey").save(tmp_path / "photo.jpg", exif=exif)
    return tmp_path / "photo.jpg"


def rows_of(detections):
    return [[*own["box"].values(), own["score"], NAMES.index(own["label"])] for own in detections]


def detected(cli, *arguments):
    ran = cli("run", *arguments, "--json")
    assert ran.code == 0, ran.err
    return json.loads(ran.out)["predictions"][0]["detections"]


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "end-to-end"])
def test_a_yolo_file_needs_no_options(cli, tmp_path, photo, layout):
    model = constant_net(tmp_path / "yolo.onnx", outputs_in(layout), yolo_metadata())
    want = KNOWN[[0, 2, 3]]
    want[:, :4] = (4 * (want[:, :4] - [0, 16, 0, 16])).clip(0)
    assert_allclose(rows_of(detected(cli, model, photo)), want, atol=1e-4)


def test_the_threshold_and_the_iou_overrule_the_defaults(cli, tmp_path, photo):
    model = constant_net(tmp_path / "yolo.onnx", outputs_in("yolov8"), yolo_metadata())
    found = detected(cli, model, photo, "--threshold", "0.05", "--iou", "0.95")
    assert [own["score"] for own in found] == pytest.approx(KNOWN[:, 4])
    assert "No object" in cli("run", model, photo, "--threshold", "0.95").out


@pytest.mark.parametrize(("layout", "kept"), [("ssd", [0, 2, 3]), ("detr", [0, 1, 2, 3])])
def test_scores_beside_boxes(cli, tmp_path, photo, layout, kept):
    model = constant_net(tmp_path / "net.onnx", outputs_in(layout))
    (labels := tmp_path / "names.txt").write_text("\n".join(NAMES))
    flags = "--task", "object-detection", "--preprocess", SQUASH, "--labels", labels
    want = KNOWN[kept] * [4, 2, 4, 2, 1, 1]
    assert_allclose(rows_of(detected(cli, model, photo, *flags)), want, atol=1e-4)


def test_a_layout_that_is_not_certain_must_be_named(cli, tmp_path, photo):
    model = constant_net(tmp_path / "net.onnx", {"out": np.tile([30, 30, 40, 44, 0.8, 1], (9, 1))})
    ran = cli("run", model, photo, "--task", "object-detection")
    assert ran.code == 2 and "--box-format yolov5 or --box-format end-to-end" in ran.err
    boxes = [
        [*detected(cli, model, photo, "--box-format", name)[0]["box"].values()]
        for name in ("yolov5", "end-to-end")
    ]
    assert boxes == [[40, 0, 200, 128], [120, 56, 160, 112]]


def test_outputs_that_are_no_boxes_are_refused(colours):
    with pytest.raises(InputError, match=r"not boxes in a known layout.*--processor"):
        toolkit.get(colours.model, task="object-detection", preprocess="size=16,scale=1")


def test_a_yolo_file_still_takes_arrays(cli, tmp_path):
    model = constant_net(tmp_path / "yolo.onnx", outputs_in("yolov8"), yolo_metadata())
    np.savez(tmp_path / "x.npz", images=np.zeros((1, 3, 64, 64), np.float32))
    (found,) = json.loads(cli("run", model, tmp_path / "x.npz", "--json").out)["predictions"]
    assert_allclose(found["values"], outputs_in("yolov8")["output0"], atol=1e-6)


def test_free_axes_are_filled_only_up_to_the_stride(tmp_path, photo):
    metadata = yolo_metadata(imgsz="[96, 96]")
    model = constant_net(tmp_path / "yolo.onnx", outputs_in("yolov8"), metadata, ("h", "w"))
    # The photo becomes 96x48, in an input of 96x64.
    box = toolkit.pipeline(model=model)(photo)[0]["box"]
    assert box == {"xmin": 21, "ymin": 32, "xmax": 85, "ymax": 85}


@pytest.mark.parametrize("size", [(200, 90), (91, 203)])
@pytest.mark.parametrize(
    "fields",
    [
        {"resize": (48, 64)},
        {"resize": (64, 64), "letterbox": (0, 0, 0)},
        {"resize": (64, 64), "letterbox": (0, 0, 0), "stride": 8},
        {"resize": 70, "crop": (64, 64), "rounds_crop": True},
        {"resize": 60, "longest": 100},
        {"resize": (64, 64), "central_fraction": 0.8},
    ],
)
def test_the_placement_says_where_a_spot_goes(size, fields):
    settings = ImageSettings(resample="bilinear", scale=1, mean=(0, 0, 0), std=(1, 1, 1), **fields)
    image, spot = Image.new("RGB", size), np.array(size) // 2 + (9, -12)
    image.paste("white", (*(spot - 8).tolist(), *(spot + 8).tolist()))
    pixels, where = transform(settings, image)[..., 0], placement(settings, size)
    seen = [np.average(axis + 0.5, weights=pixels) for axis in np.indices(pixels.shape)[::-1]]
    start, end = np.reshape(where.corners, (2, 2))
    assert pixels.shape[::-1] == where.size
    assert_allclose(start + spot / size * (end - start), seen, atol=0.05)


def test_suppression_equals_the_plain_loop():
    random = np.random.default_rng(0)
    starts = random.uniform(0, 40, (900, 2))
    boxes = np.hstack([starts, starts + random.uniform(20, 40, (900, 2))])
    found = Detections(boxes, random.random(900), random.integers(0, 3, 900)).best_first()
    kept = []
    for at, (box, category) in enumerate(zip(found.boxes, found.classes, strict=True)):
        rivals = [own for own in kept if found.classes[own] == category]
        if overlaps(box[None], found.boxes[rivals]).max(initial=0) <= 0.5:
            kept.append(at)
    assert 20 < len(kept) < 300
    assert_allclose(suppressed(found, 0.5).scores, found.scores[kept])


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    return vision.cell_detector(folder / "cells.onnx"), vision.squares(folder / "photos", 40)


def test_many_photos_keep_their_order_in_a_pipeline_and_in_a_file(cli, cells, tmp_path):
    model, photos = cells
    want = [sorted(own) for own in photos.values()]

    def boxes(detections):
        return sorted((*(round(x / 2) * 2 for x in row[:4]), row[5]) for row in rows_of(detections))

    assert (
        cli("run", model, next(iter(photos)).parent, "--output", tmp_path / "a.parquet").code == 0
    )
    rows = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert [boxes(row["detections"]) for row in rows] == want
    found = toolkit.pipeline("object-detection", model)(list(photos))
    assert [sorted(NAMES.index(d["label"]) for d in own) for own in found] == [
        sorted(box[4] for box in own) for own in want
    ]


def test_the_server_takes_a_photo(cells):
    model, photos = cells
    photo = list(photos)[3]
    with toolkit.Server(model, name="m", http_port=0, grpc_port=None) as server:
        _, answer = ask(server.url, "/v1/models/m:predict?threshold=0.4", photo.read_bytes())
    assert answer["predictions"] == [toolkit.pipeline(model=model)(photo, threshold=0.4)]
    assert len(answer["predictions"][0]) == 3


def test_int8_leaves_the_decoding_of_distances_in_float(cells):
    model, photos = cells
    made = toolkit.get(model, variant="int8", calibration=next(iter(photos)).parent, recipe="plain")
    graph = onnx.load(made.model_file).graph
    weights = {own.name for own in graph.initializer}
    convolutions = [own for own in graph.node if own.op_type == "Conv"]
    assert [own.input[0] for own in convolutions if own.input[1] in weights] == ["chances"]
    assert len(convolutions) == 4


def test_draw_saves_every_photo_and_overwrites_none(cli, tmp_path):
    model = constant_net(tmp_path / "yolo.onnx", outputs_in("yolov8"), yolo_metadata())
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (640, 640), "white").save(tmp_path / name / "same.jpg")
    ran = cli("run", model, tmp_path / "a", tmp_path / "b", "--draw", tmp_path / "out")
    assert ran.code == 0, ran.err
    assert {own.name for own in (tmp_path / "out").iterdir()} == {"same.jpg", "same-2.jpg"}
    with Image.open(tmp_path / "out/same.jpg") as image:
        on_edge, inside = image.getpixel((400, 250)), image.getpixel((500, 250))
    assert min(on_edge) < 200 < min(inside)
    ran = cli("run", model, tmp_path / "a", "--draw", tmp_path / "a")
    assert ran.code == 2 and "holds the photos themselves" in ran.err


def test_a_classifier_has_nothing_to_draw(cli, colours, tmp_path):
    tiny.write_photo(tmp_path / "a.png", "red")
    ran = cli("run", colours.model, tmp_path / "a.png", *colours.flags, "--draw", tmp_path / "out")
    assert ran.code == 2 and "nothing for --draw" in ran.err
