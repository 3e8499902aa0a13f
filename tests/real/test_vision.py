"""Detectors, segmenters, image embeddings and timm's models, against their own libraries."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import toolkit
from tests import search, vision
from tests.reference import checkpoint_of
from toolkit.backends.torch import BACKEND, TIMM_PACKAGES
from toolkit.builds.environments import add_on
from toolkit.data import DatasetSpec
from toolkit.hardware import detect
from toolkit.models.recipes import apply_steps
from toolkit.models.sources.hub import find_snapshot
from toolkit.models.steps.step import StepContext
from toolkit.models.steps.vision import FewerDecoderLayers, FewerQueries, SmallerInput

pytestmark = pytest.mark.real

EXAMPLE = Path(__file__).parents[2] / "examples/fastestdet.py"
WITH_TIMM = """
import json, sys, types
folder, photo, *more = sys.argv[1:]
sys.path += more
for name in ("_meta_registrations", "_autograd_registrations"):
    sys.modules[f"torchvision.{name}"] = types.ModuleType(name)
import torch, transformers
from PIL import Image
torch.set_grad_enabled(False)
image = Image.open(photo).convert("RGB")
"""
DETECT = """
processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
model = transformers.AutoModelForObjectDetection.from_pretrained(folder)
outputs = model(**processor(image, return_tensors="pt"))
(found,) = processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]])
print(json.dumps(torch.column_stack([found["boxes"], found["scores"]]).tolist()))
"""
EMBED_SMALL = """
sizes = {"size": {"shortest_edge": 192}, "crop_size": {"height": 168, "width": 168}}
processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **sizes)
outputs = transformers.AutoModel.from_pretrained(folder)(**processor(image, return_tensors="pt"))
print(json.dumps(outputs.pooler_output[0].tolist()))
"""
CLASSIFY = """
import timm
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
features = model.forward_head(model.forward_features(pixels), pre_logits=True)
print(json.dumps([model(pixels).softmax(1).topk(3)[0][0].tolist(), features.tolist()]))
"""
SEGMENT = """
import json, sys, numpy, torch, transformers
torch.manual_seed(0)
config = transformers.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 16, 40, 32], num_labels=4,
    decoder_hidden_size=16, initializer_range=0.3)
transformers.SegformerForSemanticSegmentation(config).save_pretrained(sys.argv[1])
processor = transformers.SegformerImageProcessorPil(size={"height": 96, "width": 96})
processor.save_pretrained(sys.argv[1])
found = transformers.pipeline("image-segmentation", sys.argv[1])(sys.argv[2])
numpy.savez(sys.argv[1] + "/masks.npz", **{own["label"]: own["mask"] for own in found})
"""
YOLOS = """
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.YolosConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1,
    num_attention_heads=2, image_size=[128, 160], num_detection_tokens=10, num_labels=3)
transformers.YolosForObjectDetection(config).save_pretrained(sys.argv[1])
size = {"shortest_edge": 128, "longest_edge": 213}
transformers.YolosImageProcessorPil(size=size).save_pretrained(sys.argv[1])
"""


@pytest.fixture
def photo(shared):
    return shared / "data/coco/val/000000001000.jpg"


@pytest.fixture
def with_timm(in_torch, photo):
    folders = [add_on(BACKEND.build, own) for own in TIMM_PACKAGES]
    return lambda script, model: json.loads(in_torch(WITH_TIMM + script, model, photo, *folders))


def test_detr_gives_transformers_boxes(cli, with_timm, photo):
    want = np.array(with_timm(DETECT, checkpoint_of("detr-resnet50")))
    (found,) = json.loads(cli("run", "detr-resnet50", photo, "--json").out)["predictions"]
    ours = np.array([[*own["box"].values(), own["score"]] for own in found["detections"]])
    best_first = want[np.argsort(-want[:, 4])]
    assert_allclose(ours[:, :4], best_first[:, :4], atol=0.5)
    assert_allclose(ours[:, 4], best_first[:, 4], atol=0.001)
    piped = toolkit.pipeline("object-detection")(str(photo))
    assert_allclose([[*own["box"].values()] for own in piped], want[:, :4].astype(int), atol=1)
    assert piped[0].keys() == {"score", "label", "box"} and "person" in str(piped)


def test_dinov2_at_a_smaller_size_embeds_as_transformers_does_there(with_timm, photo):
    bundle = toolkit.get("dinov2-small", variant="float").bundle
    small = search.with_step(bundle, SmallerInput(0.75))
    assert (small.info.image.resize, small.info.image.crop) == (192, (168, 168))
    want = np.array(with_timm(EMBED_SMALL, checkpoint_of("dinov2-small")))
    with toolkit.pipeline(model=small.path, pool=True) as embed:
        (ours,) = np.array(embed(photo))
    cosine = ours @ want / np.linalg.norm(ours) / np.linalg.norm(want)
    # They are not equal: ours resizes the exported position embeddings, which were resized once.
    assert cosine > 0.98


def test_detr_works_at_a_smaller_size_with_a_shorter_decoder(photo):
    bundle = search.with_step(
        toolkit.get("detr-resnet50", variant="float").bundle, SmallerInput(0.5)
    )
    context = StepContext(bundle, (detect(),), DatasetSpec.of(photo))
    short = apply_steps(bundle, [FewerDecoderLayers(2), FewerQueries(80)], context)
    assert short.info.image.resize == 400 and short.info.outputs[0].shape[1] == 80
    assert short.size_bytes < bundle.size_bytes - 10e6
    (row,) = toolkit.evaluate(short.path, photo, baseline=bundle.path).rows
    assert 40 < row.value < 100


def test_dinov2_gives_transformers_features(as_transformers, photo):
    calls = [((str(photo),), {}), (([str(photo)],), {"pool": True})]
    as_transformers("image-feature-extraction", "dinov2-small", calls)


def test_a_timm_model_classifies_and_embeds_as_timm_does(with_timm, photo):
    name = "timm/resnet18.a1_in1k"
    ours = toolkit.pipeline(model=name)(str(photo), top_k=3)
    scores, features = with_timm(CLASSIFY, find_snapshot(name, None).folder)
    assert_allclose([own["score"] for own in ours], scores, atol=1e-4)
    assert not ours[0]["label"].startswith("LABEL")
    embed = toolkit.pipeline("image-feature-extraction", name, pool=True)
    assert_allclose(embed(str(photo)), features, atol=1e-3)


def test_a_segformer_gives_transformers_masks(in_torch, photo, tmp_path):
    in_torch(SEGMENT, tmp_path, photo)
    with np.load(tmp_path / "masks.npz") as saved:
        want = dict(saved)
    ours = {own["label"]: own["mask"] for own in toolkit.pipeline(model=tmp_path)(str(photo))}
    assert [*ours] == [*want] and len(want) > 1
    assert all(np.mean(want[name] != ours[name]) < 1e-4 for name in want)


def test_a_yolos_with_resized_position_embeddings_becomes_int8(in_torch, photo, tmp_path):
    in_torch(YOLOS, tmp_path)
    floats, int8 = (
        toolkit.pipeline(model=tmp_path, variant=own)(str(photo), threshold=0)
        for own in ("float", "int8")
    )
    assert len(floats) == 10
    assert_allclose([own["score"] for own in int8], [own["score"] for own in floats], atol=0.02)


def test_fastestdet_with_its_processor_scores_as_pycocotools_does(cli, shared):
    model, data = shared / "models/fastestdet.onnx", shared / "data/coco"
    flags = "--processor", f"{EXAMPLE}:FastestDet", "--labels", "coco", "--threshold", "0.2"
    found = json.loads(cli("run", model, data / "val", *flags, "--json").out)["predictions"]
    document = json.loads((data / "instances_val.json").read_text())
    want = vision.by_pycocotools(document, vision.coco_results(document, found))
    (row,) = json.loads(cli("eval", model, "--data", data, *flags, "--json").out)["rows"]
    assert want[1] > 20
    assert [own["value"] for own in row["metrics"].values()] == pytest.approx(want)


def test_ultraface_finds_faces_in_a_turned_photo(shared, photo, tmp_path):
    recipe = "size=240x320,scale=1,mean=127,std=128"
    find = toolkit.pipeline("object-detection", shared / "models/ultraface.onnx", preprocess=recipe)
    with Image.open(photo) as image:
        exif = Image.Exif()
        exif[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert len(faces := find(photo)) >= 5 and find(tmp_path / "turned.png") == faces


def test_twinlitenet_finds_camvids_road(shared):
    described = {"task": "image-segmentation", "preprocess": "size=360x640,scale=1/255"}
    model, data = shared / "models/twinlitenet.onnx", shared / "data/camvid"
    (row,) = toolkit.evaluate(model, data, label_map={"road": "da"}, limit=10, **described).rows
    assert row.metrics["iou:road"].value == row.value > 60
