"""A user's own processor, and the trust that a Bundle with one needs."""

import json
import re

import numpy as np
import pytest

import toolkit
from tests import vision
from tests.serving.servers import ask
from toolkit.errors import InputError


@pytest.fixture
def described(tmp_path):
    (tmp_path / "mine.py").write_text(vision.PROCESSORS)
    model = vision.cell_segmenter(tmp_path / "net.onnx")
    return lambda name: {"model": model, "processor": f"{tmp_path / 'mine.py'}:{name}"}


@pytest.fixture
def photos(tmp_path):
    square = list(vision.squares(tmp_path / "val").items())[::2]
    return dict(square)


def test_it_has_its_tasks_metrics(described, photos, tmp_path):
    data = vision.write_coco(tmp_path / "val.json", vision.coco_document(photos))
    assert toolkit.evaluate(data=data, **described("Cells")).rows[0].value == pytest.approx(100)
    vision.stripes(tmp_path / "stripes")
    (row,) = toolkit.evaluate(data=tmp_path / "stripes", **described("Masks")).rows
    assert row.metric == "miou" and 80 < row.value < 100


def test_preprocess_may_be_a_recipe(described, photos, tmp_path):
    with (tmp_path / "mine.py").open("a") as file:
        for name, scale in (("ByRecipe", "1/255"), ("Misspelt", "1,sizes=3")):
            file.write(f"\nclass {name}(Vectors):\n    preprocess = 'size=64,scale={scale}'\n")
    photo = np.full((20, 30, 3), (40, 255, 90), np.uint8)
    found, want = (toolkit.pipeline(**described(own))(photo) for own in ("ByRecipe", "Vectors"))
    np.testing.assert_allclose(found, want, atol=1e-4)
    with pytest.raises(InputError, match=r"recipe of Misspelt cannot be used.*'sizes'"):
        toolkit.pipeline(**described("Misspelt"))


def test_embeddings_and_classes(described):
    green = np.full((20, 20, 3), (0, 255, 0), np.uint8)
    assert np.allclose(toolkit.pipeline(**described("Vectors"))(green), [[-8, 8, -8]], atol=1e-3)
    best = toolkit.pipeline(**described("Classes"))(green)[0]
    assert best == {"label": "green", "score": pytest.approx(8, abs=1e-3)}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Failing", r"Failing.postprocess failed at line \d+: ZeroDivisionError"),
        ("Odd", "What Odd.postprocess returns is not understood"),
        ("Small", "What Small.preprocess returns does not fit the model"),
        ("Silent", "which task"),
        ("Cels", "Did you mean 'Cells'"),
    ],
)
def test_a_fault_in_it_is_explained(cli, described, photos, name, message):
    model, processor = described(name).values()
    ran = cli("run", model, next(iter(photos)), "--processor", processor)
    assert ran.code == 2 and re.search(message, " ".join(ran.err.split()))


def test_a_bundle_runs_no_code_without_trust(cli, described, photos, tmp_path, monkeypatch):
    (repository := tmp_path / "models").mkdir()
    for name in ("folder", "packed.zip"):
        toolkit.get(variant="float", output=repository / name, **described("Cells"))
    (tmp_path / "entry.toml").write_text('path = "net.onnx"\nprocessor = "mine.py:Cells"')
    photo, ran_file = list(photos)[1], tmp_path / "ran"
    monkeypatch.setenv("RAN", str(ran_file))
    monkeypatch.setenv("TOOLKIT_ZOO", str(tmp_path))
    for model in (repository / "folder", repository / "packed.zip", "entry"):
        ran = cli("run", model, photo, "--trust-pickle")
        assert ran.code == 2 and "--trust-code" in ran.err
    with pytest.raises(InputError, match="--trust-code"):
        toolkit.load(repository / "folder")
    options = {"repository": repository, "allow_load": True, "http_port": 0, "grpc_port": None}
    with toolkit.Server(**options) as server:
        status, answer = ask(server.url, "/v2/repository/models/folder/load", b"")
    assert status == 400 and "--trust-code" in answer["error"]
    assert not ran_file.exists()

    (tmp_path / "mine.py").unlink()
    ran = cli("run", repository / "packed.zip", photo, "--trust-code", "--json")
    assert len(json.loads(ran.out)["predictions"][0]["detections"]) == 2 and ran_file.exists()
    with toolkit.Server(trust_code=True, **options) as server:
        assert ask(server.url, "/v2/repository/models/folder/load", b"")[0] == 200
        _, answer = ask(server.url, "/v1/models/folder:predict", photo.read_bytes())
    assert len(answer["predictions"][0]) == 2
