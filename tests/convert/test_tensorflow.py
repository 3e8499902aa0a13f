"""Users' TensorFlow models, compared with what Keras and TensorFlow themselves answer."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import toolkit
from tests import tiny
from toolkit.convert.tensorflow import from_onnx
from toolkit.data import open_image
from toolkit.errors import InputError
from toolkit.processors.image_transforms import preset, transform

pytestmark = pytest.mark.real

MAKE = """
import pathlib, sys
import keras, numpy as np, tensorflow as tf
from keras import layers
from PIL import Image

folder = pathlib.Path(sys.argv[1])
keras.utils.set_random_seed(0)
photo = keras.Input((24, 24, 3), name="photo")
x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(photo)))
inner = layers.Conv2D(16, 1)(layers.Conv2D(32, 3, padding="same", activation="relu")(x))
x = layers.DepthwiseConv2D(3, 2, padding="same")(layers.MaxPooling2D()(layers.ReLU()(x + inner)))
x = layers.GlobalAveragePooling2D()(x)
model = keras.Model(photo, layers.Dense(3, activation="softmax", name="chances")(x))
model.save(folder / "net.keras")
model.export(folder / "saved", verbose=False)
batch = np.random.default_rng(0).normal(size=(40, 24, 24, 3)).astype("float32")
batch += np.random.default_rng(1).normal(0, 2, (40, 1, 1, 3)).astype("float32")
np.savez(folder / "inputs.npz", photo=batch)
np.save(folder / "wanted.npy", model(batch))
keras.Sequential([keras.Input((4,)), layers.Lambda(lambda x: x * 2)]).save(folder / "lambda.keras")


def frozen(name, build):
    with tf.Graph().as_default() as graph:
        build(tf.compat.v1.placeholder(tf.float32, (None, None, None, 3), "input"))
    (folder / name).write_bytes(graph.as_graph_def().SerializeToString())


def colours(x):
    same = tf.nn.conv2d(x, np.eye(3, dtype="f")[None, None], 1, "SAME")
    means = tf.reduce_mean(same, [1, 2], name="means")
    table = np.zeros((3, 1001), "f")
    table[[0, 1, 2], [1, 2, 3]] = 10
    tf.argmax(tf.nn.softmax(tf.matmul(means, table), name="net/predictions"), 1, name="best")


frozen("colours.pb", colours)
frozen("odd.pb", lambda x: tf.math.digamma(tf.abs(x) + 1, name="y"))
frozen("fake.pb", lambda x: tf.quantization.fake_quant_with_min_max_args(x, name="y"))
frozen("reads.pb", lambda x: x + tf.strings.to_number(tf.io.read_file("secret")))
odd = (folder / "odd.pb").read_bytes()
(folder / "vitis.pb").write_bytes(odd.replace(b"\\x12\\x07Digamma", b"\\x12\\x07VitisOp"))

# AMD's three recipes, on TensorFlow's own resizing.
pixels = np.random.default_rng(0).integers(0, 256, (301, 417, 3), dtype="uint8")
Image.fromarray(pixels).save(folder / "noise.png")
crop = tf.image.resize(pixels, (256, 256 * 417 // 301))[16:240, 65:289].numpy()
centre = tf.image.resize(tf.image.central_crop(pixels / 255, 0.875), (224, 224)).numpy()
less = crop - [123.68, 116.78, 103.94]
np.savez(folder / "recipes.npz", crop=crop, cropwithmeansub=less, bilinear=(centre - 0.5) * 2)
"""
SHAPES = {"input": (1, 8, 8, 3)}


@pytest.fixture(scope="module")
def made(in_tensorflow, tmp_path_factory):
    in_tensorflow(MAKE, folder := tmp_path_factory.mktemp("tensorflow"))
    return folder


@pytest.mark.parametrize("name", ["net.keras", "saved"])
def test_a_model_runs_natively_and_converted_as_in_keras(made, name):
    for backend in ("tensorflow", "onnxruntime"):
        with toolkit.load(made / name, backend=backend) as model:
            (found,) = model.infer(dict(np.load(made / "inputs.npz"))).values()
        np.testing.assert_allclose(found, np.load(made / "wanted.npy"), atol=1e-5)
        assert set(model.bundle.info.activations.values()) == {"none"}


def test_with_no_task_it_is_quantized_pruned_and_scored_by_agreement(made):
    data = made / "inputs.npz"
    result = toolkit.evaluate(
        made / "net.keras",
        data,
        variant="int8,pruned",
        backend="onnxruntime,tensorflow",
        calibration=data,
        prune=0.1,
    )
    assert [(own.backend, own.variant) for own in result.unsupported] == [
        ("tensorflow", "int8"),
        ("tensorflow", "pruned"),
    ]
    with toolkit.load(made / "net.keras", variant="int8", calibration=data) as model:
        found = model.infer(dict(np.load(data)))["chances"]
        assert "static scales" in model.bundle.info.quantization.recipe
    same = found.argmax(1) == np.load(made / "wanted.npy").argmax(1)
    assert (result.rows[0].metric, result.rows[0].value) == ("agreement", 100 * same.mean())
    assert min(row.value for row in result.rows) >= 85


def test_a_zip_of_float_and_quantized_graphs_gives_variants(made, tmp_path):
    for name, place in (("colours.pb", "float/model.pb"), ("fake.pb", "quantized/model.pb")):
        (tmp_path / "amd" / place).parent.mkdir(parents=True)
        shutil.copy(made / name, tmp_path / "amd" / place)
    archive = shutil.make_archive(tmp_path / "amd", "zip", tmp_path, "amd")
    given = toolkit.get(archive, variant="int8", shapes=SHAPES)
    assert (given.format, given.bundle.info.quantization.recipe) == (
        "tensorflow",
        "quantized elsewhere",
    )
    rows = toolkit.bench(archive, backend="tensorflow", shapes=SHAPES, duration=0.1).rows
    assert [(row.variant, row.error) for row in rows] == [("float", None), ("int8", None)]


def test_inner_layers_can_be_the_input_and_the_output(made):
    names = {"input_name": "means:0", "output_name": "net/predictions"}
    with toolkit.load(made / "colours.pb", **names) as model:
        assert model.infer({"means": [[0.0, 1.0, 0.0]]})["net/predictions"].argmax() == 2


@pytest.mark.parametrize(
    ("name", "options", "phrase"),
    [
        (
            "colours.pb",
            {"output_name": "net/prediction"},
            "outputs are best. Did you mean 'net/predictions'",
        ),
        ("colours.pb", {}, "--shape input=1x"),
        ("odd.pb", {"shapes": SHAPES}, "no operator Digamma.*--backend tensorflow"),
        ("vitis.pb", {}, "operator VitisOp"),
        ("reads.pb", {}, "ReadFile, which reaches outside"),
        ("lambda.keras", {}, "--trust-pickle"),
    ],
)
def test_what_cannot_be_used_is_named(made, name, options, phrase):
    with pytest.raises(InputError, match=phrase):
        toolkit.get(made / name, **options)


IMPORT_AS_IF_LARGE = """
import pathlib, sys
from toolkit.convert.describe import Description
from toolkit.convert.tensorflow import importer
from toolkit.errors import InputError
importer.MAX_FROZEN_BYTES = 1000
for path in map(pathlib.Path, sys.argv[2:]):
    try:
        importer.import_tensorflow(path, pathlib.Path(sys.argv[1]), Description(), "float", False)
    except InputError as error:
        print(error)
"""


def test_a_model_too_large_to_freeze_is_refused_with_another_way_in(cli, made, tmp_path):
    script = "python", "-c", IMPORT_AS_IF_LARGE, tmp_path, made / "saved", made / "net.keras"
    ran = cli("exec", "--backend", "tensorflow", "--", *script)
    assert ran.out.count("holds at most 2 GiB") == ran.out.count("--large_model") == 2, ran.err


def test_an_onnx_model_too_large_to_freeze_is_refused(colour_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(from_onnx, "MAX_FROZEN_BYTES", 10)
    with pytest.raises(InputError, match=r"at most 2 GiB.*--backend onnxruntime"):
        from_onnx.to_tensorflow(colour_bundle, tmp_path)


@pytest.mark.parametrize("name", ["crop", "cropwithmeansub", "bilinear"])
def test_amds_recipes_are_tensorflows(made, name):
    found = transform(preset(name, (224, 224)), open_image(made / "noise.png"))
    np.testing.assert_allclose(found, np.load(made / "recipes.npz")[name], atol=0.02)


def test_amds_sample(made, tmp_path):
    for colour in tiny.COLOURS:
        tiny.write_photo(tmp_path / f"{colour}.png", colour)
    flags = {
        "model_file": made / "colours.pb",
        "input_height": 16,
        "input_width": 20,
        "input_layer": "input",
        "output_layer": "net/predictions",
        "data_resize_method": "bilinear",
        "batch_size": 64,
        "data_location": tmp_path,
    }
    script = Path(__file__).parents[2] / "examples/tf_sample.py"
    command = [sys.executable, script, *(f"--{name}={value}" for name, value in flags.items())]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    # Class 0 of the 1,001 is the background.
    assert [line.split(" (")[0] for line in lines[1::3]] == [
        f"  top-1: {own}" for own in ("great white shark", "goldfish", "tench")
    ]
    assert lines[2].count(",") == 4
    assert lines[-1].startswith("Batch size 3: ")
