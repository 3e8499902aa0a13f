"""The zoo's real weights on real data."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import toolkit
from tests.marks import without_vnni
from toolkit.bundle import seal
from toolkit.data import read_texts
from toolkit.errors import SystemFault
from toolkit.models.sources.hub import download_pinned
from toolkit.models.sources.manifests import entries
from toolkit.tasks import task_of

pytestmark = pytest.mark.real

PIPELINE = """
import json, sys, transformers
task, checkpoint, *inputs = sys.argv[1:]
print(json.dumps(transformers.pipeline(task, checkpoint)(inputs, top_k=2)))
"""


def assert_answers_as_transformers(cli, in_transformers, name, inputs):
    entry = entries()[name]
    checkpoint = download_pinned(entry.source, entry.revision, entry.files)
    expected = json.loads(in_transformers(PIPELINE, entry.task, checkpoint, *inputs))
    predictions = cli("run", name, *inputs, "--top-k", 2, "--json").json["predictions"]
    for ours, theirs in zip(predictions, expected, strict=True):
        assert [c["label"] for c in ours["top"]] == [c["label"] for c in theirs]
        assert ours["score"] == pytest.approx(theirs[0]["score"], abs=1e-4)


def test_images_are_answered_as_transformers_does(cli, in_transformers, shared):
    images = sorted((shared / "data/imagenet/calib").glob("*/*"))[::250]
    images.append(shared / "data/awkward_images/Landscape_6.jpg")
    assert_answers_as_transformers(cli, in_transformers, "resnet50", images)


def test_every_awkward_image_runs(cli, shared):
    ran = cli("run", "resnet50", shared / "data/awkward_images", "--variant", "int8", "--json")
    labels = {p["input"].rsplit("/", 1)[1]: p["label"] for p in ran.json["predictions"]}
    assert len(labels) == 10
    assert labels["pil123p.png"] == labels["pil123rgba.png"] == "toucan"


def test_resnet50_int8_keeps_its_accuracy(cli, shared):
    data = ["--data", shared / "data/imagenet/val", "--max-drop", 1.5]
    before, after = cli("eval", "resnet50", "--variant", "float,int8", *data, "--json").json["rows"]
    assert before["samples"] == 1000
    assert before["value"] > 84
    assert after["agreement"] > 92


def test_distilbert_int8_keeps_its_accuracy(shared):
    data = shared / "data/sst2/dev.tsv"
    result = toolkit.evaluate("distilbert-sst2", data, variant="int8", max_drop=1)
    assert result.baseline.value == pytest.approx(91.06, abs=0.01)
    assert result.passed


@pytest.mark.parametrize("name", ["resnet50", "distilbert-sst2"])
def test_openvino_reproduces_the_int8_references(name):
    with toolkit.load(name, variant="int8", backend="openvino") as model:
        rows = task_of(model.bundle).processor.reference_inputs()[1]
        want = toolkit.load(name, variant="int8").infer(rows)["logits"]
        assert np.corrcoef(model.infer(rows)["logits"].ravel(), want.ravel())[0, 1] > 0.99


def test_an_int8_answer_depends_on_neither_neighbours_nor_padding(shared):
    model = toolkit.load("distilbert-sst2", variant="int8")
    texts, task = read_texts(shared / "data/sst2/train.tsv").inputs[:48], task_of(model.bundle)
    alone = [model.infer(task.processor.prepare([text]))["logits"][0] for text in texts]
    np.testing.assert_allclose(
        model.infer(task.processor.prepare(texts))["logits"], alone, atol=1e-4
    )


@without_vnni
@pytest.mark.parametrize("seven_bits", [True, False])
def test_the_parity_check_tells_a_sound_distilbert_from_one_that_overflows(tmp_path, seven_bits):
    """ONNX Runtime's own quantizer: per channel it scores 47%, and with 7 bits over 90%."""
    plain, ours = (toolkit.get("distilbert-sst2", variant=v).bundle for v in ("float", "int8"))
    theirs = tmp_path / "bundle" / "model.onnx"
    ours.copy_files(theirs.parent)
    options = {"op_types_to_quantize": ["MatMul"], "reduce_range": seven_bits}
    quantize_dynamic(onnx.load(plain.model_path), theirs, per_channel=True, **options)
    for model in (seal(theirs.parent, ours.info).path, theirs):
        if seven_bits:
            assert toolkit.load(model).variant == "int8"
        else:
            with pytest.raises(SystemFault, match="wrong answers"):
                toolkit.load(model)
