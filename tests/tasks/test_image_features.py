"""Image embeddings, from a model that gives them and from a classifier."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import toolkit
from tests import tiny
from tests.tiny import node
from toolkit.data import Columns
from toolkit.models.embeddings import for_tuning
from toolkit.tasks import task_of
from toolkit.tuning.split import split

DESCRIBED = {"task": "image-feature-extraction", "preprocess": "size=16,scale=1/255"}
HEAD = np.random.default_rng(0).normal(size=(4, 3))


def network(path, outputs):
    """Its tokens are the three channels, and its embedding is the first of them."""
    nodes = [
        node("AveragePool", ["image"], ["small"], kernel_shape=[8, 8], strides=[8, 8]),
        node("Reshape", ["small", "tokens"], ["last_hidden_state"]),
        node("Gather", ["last_hidden_state", "first"], ["pooler_output"], axis=1),
        node("MatMul", ["pooler_output", "head"], ["unbiased"]),
        node("Add", ["bias", "unbiased"], ["scores"]),
        node("Softmax", ["scores"], ["chances"]),
    ]
    weights = {"tokens": np.array([-1, 3, 4]), "first": 0, "head": HEAD, "bias": np.ones(3)}
    return tiny.save(tiny.build(nodes, {"image": ["batch", 3, 16, 16]}, outputs, weights), path)


@pytest.fixture
def model(tmp_path):
    outputs = {"last_hidden_state": ["batch", 3, 4], "pooler_output": ["batch", 4]}
    return network(tmp_path / "net.onnx", outputs)


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for at in range(48):
        (folder := tmp_path / "photos" / f"class{at % 6}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(at % 6).integers(0, 150, (2, 2, 3))
        pixels += random.integers(0, 90, (2, 2, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{at}.png")
    return sorted((tmp_path / "photos").glob("*/*.png"))


def test_top1_is_that_of_the_nearest_other_photo(cli, model, photos, tmp_path):
    flags = tiny.Project(model, DESCRIBED).flags
    assert cli("run", model, *photos, *flags, "--output", tmp_path / "a.npy").code == 0
    nearest, labels = KNeighborsClassifier(1, metric="cosine"), [own.parent.name for own in photos]
    want = (
        100 * cross_val_score(nearest, np.load(tmp_path / "a.npy"), labels, cv=LeaveOneOut()).mean()
    )
    (row,) = toolkit.evaluate(model, tmp_path / "photos", **DESCRIBED).rows
    assert 30 < want < 100 and (row.metric, row.value) == ("top1", pytest.approx(want))


def test_a_pipeline_gives_states_unless_it_pools_and_tuning_keeps_only_the_embedding(model, photos):
    extract = toolkit.pipeline(model=model, **DESCRIBED)
    states, pooled = np.array(extract(photos[0])), extract(photos[0], pool=True)
    assert states.shape == (1, 3, 4) and states[:, 0].tolist() == pooled
    cut = for_tuning(extract.bundle)
    assert [own.name for own in cut.info.outputs] == ["pooler_output"]
    assert toolkit.pipeline(model=cut.path)(photos[0]) == pooled


def test_a_classifier_gives_what_its_last_layer_reads(model, photos, tmp_path):
    classifier = network(tmp_path / "classifier.onnx", {"chances": ["batch", 3]})
    want = toolkit.pipeline(model=model, **DESCRIBED)(photos[0], pool=True)
    assert_allclose(toolkit.pipeline(model=classifier, **DESCRIBED)(photos[0]), want)


def test_tune_keeps_photos_of_a_class_together(model, photos, tmp_path):
    bundle = toolkit.get(model, variant="float", **DESCRIBED).bundle
    parts = split(bundle, task_of(bundle).read(tmp_path / "photos", Columns()), None, 0)
    for part in (parts.search, parts.confirm):
        assert np.unique(part.examples.labels, return_counts=True)[1].min() >= 4
