"""Masks at the photo's size, and their IoU."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import zoom
from sklearn.metrics import jaccard_score

import toolkit
from tests import search, tiny, vision
from tests.serving.servers import ask
from tests.vision import NAMES
from toolkit.agreement.recording import Recorded
from toolkit.errors import InputError
from toolkit.models.steps.vision import QuickDecoding, SmallerInput
from toolkit.tasks import task_of
from toolkit.tasks.vision.mask_layouts import packed
from toolkit.tuning.gate import score

DESCRIBED = {"task": "image-segmentation", "preprocess": "size=64,scale=1/255"}
FLAGS = tiny.Project(None, DESCRIBED).flags


def pixels_of(file):
    with Image.open(io.BytesIO(base64.b64decode(file)) if isinstance(file, str) else file) as image:
        return np.asarray(image)


@pytest.fixture
def truths(tmp_path):
    return vision.stripes(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.cell_segmenter(tmp_path_factory.mktemp("model") / "cells.onnx")


@pytest.mark.parametrize("size", [(40, 24), (5, 4)])
@pytest.mark.parametrize("channels", [1, 2, 5])
def test_scores_are_resized_before_a_class_is_chosen(cli, tmp_path, channels, size):
    logits = np.random.default_rng(0).normal(size=(channels, 8, 8))
    net = vision.constant_net(tmp_path / "net.onnx", {"out": logits})
    Image.new("RGB", size).save(tmp_path / "a.png")
    large = zoom(logits, (1, size[1] / 8, size[0] / 8), order=1, grid_mode=True, mode="nearest")
    want = large.argmax(axis=0) if channels > 1 else large[0] > 0
    (found,) = json.loads(cli("run", net, tmp_path / "a.png", *FLAGS, "--json").out)["predictions"]
    assert (pixels_of(found["mask"]) == want).all()
    shares = {own["index"]: own["share"] for own in found["classes"]}
    assert shares == pytest.approx({at: np.mean(want == at) for at in np.unique(want).astype(int)})


def test_a_letterbox_is_cut_from_the_mask(model, tmp_path):
    photo = Image.new("RGB", (256, 64), "blue")
    photo.paste("red", (0, 0, 256, 32))
    letterbox = "size=64,scale=1/255,resize=letterbox,fill=0,255,0"
    found = toolkit.pipeline("image-segmentation", model, preprocess=letterbox)(photo)
    masks = {own["label"]: np.asarray(own["mask"]) for own in found}
    assert (
        masks["0"].shape == (64, 256) and masks["0"][2:30].min() == masks["2"][34:62].min() == 255
    )


def test_miou_equals_scikit_learns(cli, model, truths, tmp_path):
    labels = "--labels", tmp_path / "classes.txt"
    ran = cli("run", model, tmp_path / "val", *FLAGS, *labels, "--masks", tmp_path / "out")
    assert ran.code == 0, ran.err
    truth = np.array(truths)
    ours = np.array([pixels_of(tmp_path / f"out/{at}.png") for at in range(len(truth))])
    want = 100 * jaccard_score(truth[truth < 255], ours[truth < 255], average=None)
    assert 70 < want.min() < 99
    for data in (tmp_path, tmp_path / "val"):
        (row,) = toolkit.evaluate(model, data, labels=labels[1], **DESCRIBED).rows
        assert [*row.metrics] == ["miou", *(f"iou:{name}" for name in NAMES)]
        assert [own.value for own in row.metrics.values()] == pytest.approx([want.mean(), *want])
    assert "IoU of" in cli("eval", model, "--data", tmp_path, *FLAGS).out


def test_several_masks_are_scored_where_labels_are_joined_to_them(cli, truths, tmp_path):
    net = vision.cell_segmenter(tmp_path / "two.onnx", is_split=True)
    found = json.loads(cli("run", net, tmp_path / "val", *FLAGS, "--json").out)["predictions"]
    cold = np.array([pixels_of(own["other_masks"][0]["mask"]) for own in found])
    truth = np.array(truths)
    want = 100 * jaccard_score(truth[truth < 255] == 2, cold[truth < 255] > 0)
    ran = cli("eval", net, "--data", tmp_path, *FLAGS, "--label-map", "blue=cold", "--json")
    metrics = json.loads(ran.out)["rows"][0]["metrics"]
    assert metrics.keys() == {"miou", "iou:blue"} and want > 70
    assert metrics["miou"]["value"] == pytest.approx(want)
    assert "No label judges the mask 'warm'" in ran.err
    assert "--label-map" in cli("eval", net, "--data", tmp_path, *FLAGS).err


def test_a_ruined_model_does_not_agree(model, truths, tmp_path):
    ruined = vision.constant_net(tmp_path / "ruined.onnx", {"out": np.ones((3, 8, 8))})
    (tmp_path / "val").rename(tmp_path / "photos")
    result = toolkit.evaluate(ruined, tmp_path / "photos", baseline=model, max_drop=1, **DESCRIBED)
    assert result.passed is False and result.rows[0].value < 20 and result.rows[0].differences


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("0.png", np.zeros((10, 10), np.uint8), "0.png is 10x10, and its photo is 96x48"),
        ("0.png", np.full((48, 96), 7, np.uint8), "0.png holds 7.*--ignore-index 7"),
        ("0.png", np.full((48, 96, 3), (9, 0, 0), np.uint8), "0.png is in colour"),
        ("gone.png", np.zeros((48, 96), np.uint8), "gone.png annotates"),
    ],
)
def test_a_faulty_mask_is_named(model, truths, tmp_path, name, mask, message):
    Image.fromarray(mask).save(tmp_path / "val_masks" / name)
    with pytest.raises(InputError, match=message):
        toolkit.evaluate(model, tmp_path, **DESCRIBED)


def test_palette_masks_and_another_ignore_index_give_the_same_score(model, truths, tmp_path):
    want = toolkit.evaluate(model, tmp_path, **DESCRIBED).rows[0].value
    for at, mask in enumerate(truths):
        image = Image.fromarray(np.minimum(mask, 9))
        image.putpalette(np.random.default_rng(at).integers(0, 256, 30, np.uint8).tobytes())
        image.save(tmp_path / f"val_masks/{at}.png")
    found = toolkit.evaluate(model, tmp_path, task_options={"ignore_index": 9}, **DESCRIBED)
    assert found.rows[0].value == want


def test_the_server_sends_each_class_as_a_png(model, truths, tmp_path):
    photo = tmp_path / "val/0.png"
    with toolkit.Server(model, name="m", http_port=0, grpc_port=None, **DESCRIBED) as server:
        (served,) = ask(server.url, "/v1/models/m:predict", photo.read_bytes())[1]["predictions"]
    found = toolkit.pipeline(model=model, **DESCRIBED)(photo)
    assert [own["label"] for own in served] == ["0", "1", "2"]
    assert all(
        (pixels_of(a["mask"]) == b["mask"]).all() for a, b in zip(served, found, strict=True)
    )


def test_a_fixed_graph_takes_a_smaller_input_and_masks_keep_the_photos_size(model, tmp_path):
    bundle = toolkit.get(model, variant="float", **DESCRIBED).bundle
    small = search.with_step(search.with_step(bundle, QuickDecoding()), SmallerInput(0.5))
    assert (small.info.inputs[0].shape, small.info.outputs[0].shape) == (
        (1, 3, 32, 32),
        (1, 3, 4, 4),
    )
    photo = Image.new("RGB", (800, 600), "blue")
    photo.paste("red", (0, 0, 200, 600))
    photo.save(tmp_path / "a.jpg")
    red, _ = toolkit.pipeline(model=small.path)(tmp_path / "a.jpg")
    assert red["mask"].size == (800, 600)
    assert np.mean(np.asarray(red["mask"]) > 0) == pytest.approx(0.25, abs=0.01)


def test_a_smaller_input_is_compared_with_the_file_that_it_came_from(model, truths, tmp_path):
    bundle = toolkit.get(model, variant="float", **DESCRIBED).bundle
    small = search.with_step(bundle, SmallerInput(0.25))
    (reduced,) = toolkit.evaluate(small.path, tmp_path, baseline=model, **DESCRIBED).rows
    (source,) = toolkit.evaluate(model, tmp_path, **DESCRIBED).rows
    assert reduced.drop.value == pytest.approx(source.value - reduced.value)
    assert reduced.drop.value > 10


@pytest.mark.parametrize(("count", "is_doubted"), [(5, True), (400, False)])
def test_a_gain_from_shifted_masks_is_believed_only_on_many_photos(
    model, tmp_path, count, is_doubted
):
    def road(width):
        return (np.arange(100) < width).astype(np.uint8)[None]

    Image.fromarray(road(60)).save(file := tmp_path / "truth.png")
    truth = {"mask": str(file), "values": [[0, 0], [1, 1]], "classes": [[1, "road"]]}
    ours, floats = (Recorded([[packed(road(own))]] * count, (), ()) for own in (55, 70))
    task = task_of(toolkit.get(model, variant="float", **DESCRIBED).bundle)
    found = score(task, ours, floats, [truth] * count)
    assert found.drop.value == pytest.approx(100 * (60 / 70 - 55 / 60))
    assert found.expected_drop > 5 if is_doubted else found.expected_drop < 0
