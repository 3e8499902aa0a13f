"""The entries whose weights are not fetched: the whole path on seeded ones, against timm's."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import toolkit
from tests import reference, tiny
from toolkit.data import open_image
from toolkit.errors import InputError
from toolkit.tasks import task_of

pytestmark = pytest.mark.real

MAKE = """
import pathlib, sys
from unittest.mock import MagicMock
import numpy as np, torch, transformers
from safetensors.torch import save_file

folder = pathlib.Path(sys.argv[1])
torch.manual_seed(0)


def settled(model, shape):
    # Seeded weights would otherwise let the signal fade or explode on its way through.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(4, *shape))
    return model.eval()


def record(name, model, shape):
    batch = torch.randn(2, *shape)
    with torch.no_grad():
        found = model(batch)
    np.savez(folder / name, pixel_values=batch, wanted=getattr(found, "logits", found))


config = transformers.MobileNetV1Config(num_labels=1001, depth_multiplier=0.25)
mobile = settled(transformers.MobileNetV1ForImageClassification(config), (3, 224, 224))
mobile.save_pretrained(folder / "mobilenet-v1")
transformers.MobileNetV1ImageProcessorPil().save_pretrained(folder / "mobilenet-v1")
record("mobilenet-v1.npz", mobile, (3, 224, 224))

words = "[PAD] [UNK] [CLS] [SEP] [MASK] the film was good who made it".split()
sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}
config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)
transformers.BertForQuestionAnswering(config).save_pretrained(folder / "bert")
vocabulary = {word: at for at, word in enumerate(words)}
transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder / "bert")

# timm's networks need none of torchvision, which it imports for its data sets.
sys.path.append(sys.argv[2])
for part in "datasets transforms transforms.functional ops ops.misc models".split():
    sys.modules[f"torchvision.{part}"] = MagicMock()
sys.modules["torchvision"] = sys.modules["torchvision.models.feature_extraction"] = MagicMock()
sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (), {})
import timm

for name, model, side in (
    ("inception-v3", timm.create_model("inception_v3"), 299),
    ("vgg16", timm.create_model("vgg16", mlp_ratio=1 / 32), 224),
):
    record(f"{name}.npz", settled(model, (3, side, side)), (3, side, side))
    save_file(model.state_dict(), folder / f"{name}.safetensors")

# As torchreid saves it: from DataParallel, with its classifier and its scores.
model = settled(timm.create_model("resnet50", num_classes=0, zero_init_last=False), (3, 256, 128))
record("personreid-resnet50.npz", model, (3, 256, 128))
state = {**model.state_dict(), "classifier.weight": torch.zeros(751, 2048)}
saved = {"state_dict": {f"module.{k}": v for k, v in state.items()}, "rank1": np.float32(0.9)}
torch.save(saved, folder / "personreid-resnet50.pth.tar")
"""


@pytest.fixture(scope="module")
def made(in_torch, session_home, tmp_path_factory):
    timm = reference.install_beside(session_home / "timm", "timm==1.0.32")
    in_torch(MAKE, folder := tmp_path_factory.mktemp("networks"), timm)
    return folder


def given(made, name):
    weights = next(path for path in made.glob(f"{name}*") if path.suffix != ".npz")
    return {"weights": weights, "trust_pickle": True}


@pytest.mark.parametrize("name", ["inception-v3", "vgg16", "mobilenet-v1", "personreid-resnet50"])
def test_a_network_is_its_publishers_in_float_and_comes_pruned_in_int8(made, colours, name):
    case = np.load(made / f"{name}.npz")
    with toolkit.load(name, **given(made, name)) as model:
        (found,) = model.infer({"pixel_values": case["pixel_values"]}).values()
    assert tiny.relative_error(found, case["wanted"]) < 1e-3
    if name == "mobilenet-v1":
        small = toolkit.get(
            name, variant="pruned-int8", calibration=colours.data, **given(made, name)
        )
        assert small.bundle.info.pruning.ratio >= 0.2
        assert small.size_bytes < model.bundle.size_bytes


def test_bert_tiny_answers_in_int8(made):
    with toolkit.pipeline(
        model="bert-tiny-squad2", weights=made / "bert", variant="int8"
    ) as answer:
        assert (
            answer(question="who made it", context="the film was good")["answer"]
            in "the film was good"
        )
        assert (answer.bundle.info.name, answer.model.variant) == ("bert-tiny-squad2", "int8")


def test_people_are_scored_by_the_market_protocol(made, tmp_path):
    random = np.random.default_rng(0)
    looks = random.integers(0, 256, (6, 8, 4, 3))

    def photo(folder, person, camera, shot=0):
        pixels = (looks[person] + random.normal(0, 70, (8, 4, 3))).clip(0, 255).astype(np.uint8)
        path = tmp_path / folder / f"{person:04}_c{camera}s1_{shot:06}_00.jpg".replace("-001", "-1")
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).resize((64, 128)).save(path)
        return path, person, camera

    gallery = [
        photo("bounding_box_test", p, c, s) for p in range(5) for c in (1, 2) for s in (0, 1)
    ]
    queries = [photo("query", person, camera) for person in range(1, 5) for camera in (1, 2)]
    photo("bounding_box_test", -1, 1)
    photo("query", 5, 1)
    options = given(made, name := "personreid-resnet50")
    with toolkit.load(name, **options) as model:
        task = task_of(model.bundle)
        known, asked = (
            model.infer(task.processor.prepare(open_image(p) for p, *_ in own))["embedding"]
            for own in (gallery, queries)
        )
    firsts, precisions = [], []
    for query, (_, person, camera) in zip(asked, queries, strict=True):
        counts = np.array([own[1:] != (person, camera) for own in gallery])
        is_right = np.array([own[1] == person for own in gallery])[counts]
        distances = np.linalg.norm(known[counts] - query, axis=1)
        firsts.append(is_right[distances.argmin()])
        precisions.append(average_precision_score(is_right, -distances))
    (row,) = toolkit.evaluate(name, tmp_path, **options).rows
    assert (row.metric, row.samples, row.value) == ("rank1", 8, 100 * np.mean(firsts))
    assert row.metrics["mAP"].value == pytest.approx(100 * np.mean(precisions))
    assert row.metrics["mAP"].value < 100


def test_weights_must_be_given_trusted_and_of_that_network(made):
    with pytest.raises(InputError, match="Give --weights"):
        toolkit.get("personreid-resnet50")
    with pytest.raises(InputError, match="--trust-pickle"):
        toolkit.get("personreid-resnet50", weights=made / "personreid-resnet50.pth.tar")
    with pytest.raises(InputError, match=r"lack conv1\.weight"):
        toolkit.get("personreid-resnet50", weights=made / "vgg16.safetensors")
