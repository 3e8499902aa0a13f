"""mAP against pycocotools, the layouts of annotated photos, and joining their classes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import toolkit
from tests import vision
from toolkit.data.class_joining import join_classes
from toolkit.data.images.boxes import read_boxes
from toolkit.errors import InputError
from toolkit.tasks.object_detection import ObjectDetection

SPLITS = "val", "test"


def random_case(seed, photos=25):
    """Objects with crowds among them, and detections near them, repeated, tied and made up."""
    random, answers, expected = np.random.default_rng(seed), [], []
    for _ in range(photos):
        starts = random.integers(0, 60, (count := random.integers(0, 7), 2))
        boxes = np.hstack([starts, starts + random.integers(5, 40, (count, 2))])
        classes = random.integers(0, 4, count)
        rows = np.column_stack([boxes, classes, random.random(count) < 0.15, np.zeros(count)])
        near = random.integers(0, max(count, 1), count * random.choice([0, 3, 3, 70]))
        moved = boxes[near] + random.integers(-2, 3, (len(near), 4))
        guessed = np.where(random.random(len(near)) < 0.2, 4, classes[near])
        scores = random.random(len(near)).round(2)
        answers.append([0.5, np.column_stack([moved, scores, guessed]).tolist()])
        expected.append(rows.tolist())
    return answers, expected


def reference(answers, expected):
    def placed(photo, row, category):
        box = [row[0], row[1], row[2] - row[0], row[3] - row[1]]
        return {"image_id": photo, "category_id": int(category), "bbox": box}

    objects = [
        placed(photo, row, row[4]) | {"iscrowd": int(row[5]), "area": 1}
        for photo, rows in enumerate(expected)
        for row in rows
    ]
    document = {
        "images": [{"id": at} for at in range(len(expected))],
        "annotations": [own | {"id": at} for at, own in enumerate(objects, 1)],
        "categories": [{"id": at} for at in range(5)],
    }
    results = [
        placed(photo, row, row[5]) | {"score": row[4]}
        for photo, (_, rows) in enumerate(answers)
        for row in rows
    ]
    return vision.by_pycocotools(document, results)


@pytest.mark.parametrize("seed", range(4))
def test_map_equals_pycocotools(seed):
    answers, expected = random_case(seed)
    found = [own.points for own in ObjectDetection.score(answers, expected).values()]
    assert 1 < found[0] < found[1] < 99
    assert found == pytest.approx(reference(answers, expected), abs=1e-9)


def test_a_resampling_scores_as_those_photos_would():
    answers, expected = random_case(7)
    random = np.random.default_rng(0)
    for row in (row for _, rows in answers for row in rows):
        row[4] = random.random()
    scores, drawn = ObjectDetection.score(answers, expected)["map"], random.integers(0, 25, 25)
    want = reference([answers[at] for at in drawn], [expected[at] for at in drawn])[0]
    assert 100 * scores.overall(scores.rows[drawn]) == pytest.approx(want, abs=1e-9)


@pytest.fixture
def photos(tmp_path):
    return vision.squares(tmp_path / "images/val")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.cell_detector(tmp_path_factory.mktemp("model") / "cells.onnx")


def test_every_layout_gives_pycocotools_score(cli, model, photos, tmp_path):
    # Some boxes are off, and one reaches past the photo's edge.
    for shift, boxes in enumerate(photos.values()):
        boxes[:1] = [(x1 - shift / 2, *rest) for x1, *rest in boxes[:1]]
    list(photos.values())[1].append((120, 50, 136, 66, 0))
    document = vision.coco_document(photos)
    ran = cli("run", model, tmp_path / "images/val", "--threshold", "0.001", "--json")
    want = vision.by_pycocotools(
        document, vision.coco_results(document, json.loads(ran.out)["predictions"])
    )
    assert 30 < want[0] < 95
    coco = vision.write_coco(tmp_path / "images/instances_val.json", document)
    voc = vision.write_voc(tmp_path, photos) / "Annotations"
    for data in (coco, voc, vision.write_yolo(tmp_path, photos), tmp_path / "images/val"):
        (row,) = toolkit.evaluate(model, data).rows
        assert (row.metric, row.samples) == ("map", 12) and row.low < row.value < row.high
        assert [own.value for own in row.metrics.values()] == pytest.approx(want)


def test_a_ruined_model_fails_with_and_without_labels_and_the_report_shows_where(
    model, photos, tmp_path
):
    ruined = onnx.load(model)
    (centres,) = (own for own in ruined.graph.initializer if own.name == "centres")
    centres.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(centres) + 2, "centres"))
    onnx.save(ruined, tmp_path / "ruined.onnx")
    coco = vision.write_coco(tmp_path / "val.json", vision.coco_document(photos))
    for data in (coco, tmp_path / "images/val"):
        result = toolkit.evaluate(tmp_path / "ruined.onnx", data, baseline=model, max_drop=1)
        assert result.passed is False and result.rows[0].drop.low > 50
    assert result.rows[0].metric == "agreement" and result.baseline.value == 100
    shown = [own.photo for own in result.rows[0].differences]
    assert sorted(len(photos[tmp_path / "images/val" / name]) for name in shown) == [2, 3, 3, 3]
    toolkit.write_report(result, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('src="data:image/jpeg;base64,/9j/') == 8


def test_photos_in_which_float_finds_nothing_give_no_verdict(model, photos, tmp_path):
    empty = tmp_path / "images/val/p00.png"
    with pytest.raises(InputError, match="finds no object"):
        toolkit.evaluate(model, empty, variant="int8", calibration=empty.parent, max_drop=1)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("images", {"file_name": "gone.png"}, "annotates .*gone.png, which is missing"),
        ("images", {"width": 50}, "gives 50x128 for .*p00.png"),
        ("annotations", {"image_id": 77}, "the id 77, which is missing"),
        ("annotations", {"bbox": [500, 5, 9, 9]}, "p01.png a box .* outside"),
        ("annotations", {"bbox": [50, 5, -9, 9]}, "p01.png a box .* negative"),
        ("annotations", {"bbox": [5, 9]}, "annotations.0.bbox"),
        ("annotations", {"category_id": 3}, "class 3, which is not among"),
    ],
)
def test_a_fault_in_coco_names_the_file(photos, tmp_path, part, change, message):
    document = vision.coco_document(photos)
    document[part][0] |= change
    with pytest.raises(InputError, match=f"val.json.*{message}"):
        read_boxes(vision.write_coco(tmp_path / "val.json", document), SPLITS)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/val/p01.txt", "0 64 32 16 16", "p01.txt, line 1, is not a box"),
        ("labels/val/gone.txt", "0 .5 .5 .1 .1", "gone.txt annotates"),
        ("Annotations/gone.xml", "<annotation/>", "gone.xml annotates"),
        ("Annotations/p01.xml", "<annotation><object/></annotation>", "p01.xml.*has no name"),
        ("Annotations/p01.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation/>', "defines entities"),
    ],
)
def test_a_fault_in_a_photos_own_file_names_it(photos, tmp_path, name, text, message):
    (vision.write_yolo if name.endswith("txt") else vision.write_voc)(tmp_path, photos)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_boxes(tmp_path, SPLITS)


COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
BY_ID = [(number, f"thing {chr(0x100 + 2 * number)}") for number in COCO_IDS]
BY_INDEX = [(at, name) for at, (_, name) in enumerate(BY_ID)]
NAMES_80, NAMES_91 = [name for _, name in BY_ID], [dict(BY_ID).get(n, "N/A") for n in range(91)]


@pytest.mark.parametrize(
    ("classes", "names", "count", "want"),
    [
        (BY_ID, NAMES_80, 80, range(80)),
        (BY_ID, NAMES_91, 91, COCO_IDS),
        (BY_INDEX, NAMES_91, 91, COCO_IDS),
        (BY_ID, None, 80, range(80)),
        (BY_ID, None, 91, COCO_IDS),
        (BY_INDEX, None, 91, "cannot be told"),
        ([(0, ""), (79, "")], NAMES_91, 91, "80 indices or the model's 91 ids"),
        ([(1, ""), (90, "")], NAMES_80, 80, "from 1 to 90"),
        ([(0, "sofa"), (1, "Potted_Plant")], ["potted plant", "couch"], 2, [1, 0]),
        ([(0, "cat")], ["dog"], 1, "None of the classes"),
    ],
)
def test_the_80_and_the_91_ids_are_never_confused(classes, names, count, want):
    if isinstance(want, str):
        with pytest.raises(InputError, match=want):
            join_classes(Path("data"), classes, names, count, None)
    else:
        assert [*join_classes(Path("data"), classes, names, count, None).values()] == [*want]


def test_a_label_map_joins_classes_and_the_rest_are_named(cli, model, photos, tmp_path):
    document = vision.coco_document(photos, names=["rot", "green", "blau"])
    data = vision.write_coco(tmp_path / "val.json", document)
    ran = cli("eval", model, "--data", data, "--label-map", "rot=red", "--json")
    assert "no class for 'blau'" in ran.err and json.loads(ran.out)["rows"][0]["value"] > 99.9
    ran = cli("eval", model, "--data", data, "--label-map", "rot=blue", "--json")
    assert json.loads(ran.out)["rows"][0]["value"] == pytest.approx(50, abs=1)
