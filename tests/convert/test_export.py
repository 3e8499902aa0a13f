"""Real torch and transformers, on tiny models with random weights."""

import json
import shutil

import numpy as np
import onnx
import pytest

import toolkit
from tests import redundant, tiny
from toolkit.backends.checks.loading import ROUNDED_TOLERANCE
from toolkit.convert.torch.export import export
from toolkit.errors import InputError, SystemFault
from toolkit.models.sources import checkpoints
from toolkit.tasks import task_of

pytestmark = pytest.mark.real

TEXTS = ["a warm film", "the film was not good and not funny , a dull dull film", "BAD"]
MAKE = """
import json, sys, torch, transformers as t
from PIL import Image
folder, photo, words, texts = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
torch.manual_seed(0)
small = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64,
             num_labels=3, initializer_range=0.3)
bert = t.BertForSequenceClassification(t.BertConfig(vocab_size=32, **small)).eval()
tokenizer = t.BertTokenizer(vocab={w: i for i, w in enumerate([*words, "[MASK]"])})
vit = t.ViTForImageClassification(t.ViTConfig(image_size=16, patch_size=8, **small)).eval()
processor = t.ViTImageProcessorPil(size={"height": 16, "width": 16})
config = t.ViTConfig(image_size=16, patch_size=2, **{**small, "num_hidden_layers": 6})
deep = t.ViTForImageClassification(config), processor
for name, parts in {"bert": (bert, tokenizer), "vit": (vit, processor), "deep": deep}.items():
    for part in parts:
        part.save_pretrained(f"{folder}/{name}")
print(json.dumps({
    "bert": [bert(**tokenizer(x, return_tensors="pt")).logits.softmax(-1)[0].tolist()
             for x in texts],
    "vit": vit(**processor(Image.open(photo), return_tensors="pt")).logits.softmax(-1).tolist(),
}))
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory, in_torch):
    folder = tmp_path_factory.mktemp("checkpoints")
    photo = tiny.write_photo(folder / "photo.png", "red")
    printed = in_torch(MAKE, folder, photo, json.dumps(tiny.VOCABULARY), json.dumps(TEXTS))
    return folder, json.loads(printed)


def scores(document):
    return [
        [entry["score"] for entry in sorted(prediction["top"], key=lambda entry: entry["index"])]
        for prediction in document["predictions"]
    ]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch", "torch-compile"])
def test_every_backend_answers_as_transformers_does(made, cli, backend):
    folder, expected = made
    got = cli("run", folder / "bert", *TEXTS, "--backend", backend, "--json").json
    np.testing.assert_allclose(scores(got), expected["bert"], atol=1e-4)


def test_a_vision_transformer_exports_and_needs_no_data_for_int8(made, cli):
    folder, expected = made
    for variant, tolerance in (("float", 1e-4), ("int8", 0.1)):
        got = cli("run", folder / "vit", folder / "photo.png", "--variant", variant, "--json").json
        np.testing.assert_allclose(scores(got), expected["vit"], atol=tolerance)


def test_backends_race_in_one_table(made):
    result = toolkit.bench(made[0] / "bert", backend="torch,openvino", seq_len=8, duration=0.2)
    assert [(row.backend, row.variant, row.error) for row in result.rows] == [
        ("torch", "float", None),
        ("openvino", "float", None),
        ("openvino", "int8", None),
    ]
    assert result.rows[0].build["torch"].startswith("2.")


def test_a_torch_bundle_from_elsewhere_needs_trust(made, tmp_path):
    toolkit.get(made[0] / "bert", format="torch", output=tmp_path / "program")
    with pytest.raises(InputError, match="--trust-pickle"):
        toolkit.load(tmp_path / "program")
    inputs = tiny.tokens([2, 4, 11, 6, 3]) | {"token_type_ids": np.zeros((1, 5), np.int64)}
    with toolkit.load(tmp_path / "program", trust_pickle=True) as model:
        shares = np.exp(model.infer(inputs)["logits"][0])
    np.testing.assert_allclose(shares / shares.sum(), made[1]["bert"][0], atol=1e-4)


def test_a_wrong_export_is_caught_and_not_stored(made, tmp_path, monkeypatch, session_home):
    good = toolkit.get(made[0] / "bert", variant="float").bundle
    real_run_job = checkpoints.run_job

    def ignoring_the_mask(title, backend, function, *arguments):
        if function is not export:
            return real_run_job(title, backend, function, *arguments)
        import onnx

        model = onnx.load(good.model_path)
        for node in model.graph.node:
            node.input[:] = ["ones" if name == "attention_mask" else name for name in node.input]
        model.graph.node.insert(0, tiny.node("Mul", ["input_ids", "input_ids"], ["squares"]))
        model.graph.node.insert(1, tiny.node("Pow", ["squares", "nought"], ["ones"]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "nought"))
        good.copy_files(arguments[1])
        onnx.save(model, arguments[1] / "model.onnx")
        return type(good)(arguments[1], good.info)

    monkeypatch.setattr(checkpoints, "run_job", ignoring_the_mask)
    with pytest.raises(SystemFault, match="export of unsound is wrong"):
        toolkit.get(shutil.copytree(made[0] / "bert", tmp_path / "unsound"))
    assert not list(session_home.glob("store/*unsound*"))


def test_damaged_weights_are_reported(made, tmp_path):
    folder = shutil.copytree(made[0] / "bert", tmp_path / "cut")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:999])
    with pytest.raises(InputError, match="cut could not be loaded"):
        toolkit.get(folder)


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_an_export_with_scrambled_names_prunes_and_runs_on_both_runtimes(made, tmp_path, name):
    exported = toolkit.get(made[0] / name, variant="float").bundle
    assert "2 attentions fused" in exported.info.savings
    path = tiny.save(redundant.scrambled(onnx.load(exported.model_path)), tmp_path / "own.onnx")
    if name == "vit":
        inputs = {"pixel_values": redundant.photos(400, 0)}
    else:
        inputs = task_of(exported).processor.prepare(redundant.sentences(400, 0))
    np.savez(tmp_path / "inputs.npz", **inputs)
    options = {"prune": 0.2, "recipe": "static", "calibration": tmp_path / "inputs.npz"}
    got = toolkit.get(path, variant="pruned-int8", **options)
    assert got.bundle.info.pruning.ratio >= 0.2
    want = tiny.bare_run(path, inputs)
    for backend in ("onnxruntime", "openvino"):
        with toolkit.load(got, backend=backend) as model:
            assert tiny.relative_error(model.infer(inputs)["logits"], want) < 0.5


def test_a_vision_transformers_alike_tokens_merge_with_no_loss(made, tmp_path):
    """With no positions and one colour, all the patches are one token many times over."""
    model = onnx.load(toolkit.get(made[0] / "deep", variant="float").model_file)
    table = next(t for t in model.graph.initializer if "position" in t.name)
    table.CopyFrom(onnx.numpy_helper.from_array(np.zeros(table.dims, np.float32), table.name))
    path = tiny.save(redundant.scrambled(model), tmp_path / "flat.onnx")
    got = toolkit.get(path, variant="pruned", prune=0.3, prune_by="positions")
    assert got.bundle.info.pruning.ratio == pytest.approx(0.3, abs=0.02)
    assert "from 65 to" in got.bundle.info.pruning.removed
    photos = np.random.default_rng(0).normal(size=(3, 3, 1, 1)) * np.ones((16, 16))
    photos[1, :, 8:] *= -1
    inputs = {"pixel_values": photos.astype(np.float32)}
    for backend in ("onnxruntime", "openvino"):
        with toolkit.load(got, backend=backend) as loaded:
            found = loaded.infer(inputs)["logits"]
        np.testing.assert_allclose(found, tiny.bare_run(path, inputs), atol=1e-3)
    with pytest.raises(InputError, match=r"At most \d+% of this model"):
        toolkit.get(path, variant="pruned", prune=0.9, prune_by="positions")


BF16 = """
import sys, pathlib
from toolkit.backends import BACKENDS, Settings
from toolkit.backends.checks.parity import read_cases, run_parity_check
path = pathlib.Path(sys.argv[1])
session = BACKENDS["torch"].open(path, Settings(1, bf16=True))
print(run_parity_check(session, read_cases(path.parent)))
"""


def test_torch_computes_in_bf16_when_asked(made, cli):
    """Without the instructions, torch does the same arithmetic slowly."""
    program = toolkit.get(made[0] / "bert", variant="float", format="torch").model_file
    ran = cli("exec", "--backend", "torch", "--", "python", "-c", BF16, program)
    assert 1e-4 < float(ran.out) < ROUNDED_TOLERANCE
