"""Users' .h5 and .tflite files, compared with what the Keras that made them answers."""

import shutil

import numpy as np
import pytest

import toolkit
from tests import tiny
from toolkit.backends import BACKENDS
from toolkit.builds.environments import add_on
from toolkit.errors import InputError

pytestmark = pytest.mark.real

MAKE = """
import pathlib, sys, zipfile
folder = pathlib.Path(sys.argv[1])
sys.path.append(sys.argv[2])
import h5py, keras, numpy as np, tensorflow as tf, tf_keras

random = np.random.default_rng(0)
photos = random.uniform(-0.5, 0.5, (20, 16, 16, 3)) + random.uniform(-0.5, 0.5, (20, 1, 1, 3))
np.save(folder / "photos.npy", photos := photos.astype("f"))
for version, library in ((2, tf_keras), (3, keras)):
    library.utils.set_random_seed(0)
    layers, photo = library.layers, library.Input((16, 16, 3), name="photo")
    # Keras 3 has another hard sigmoid, and cannot read this layer as Keras 2 saves it.
    x = layers.DepthwiseConv2D(3, 2, activation="hard_sigmoid")(photo / 0.25)
    x = layers.Dense(32, activation="relu")(layers.Flatten()(x))
    model = library.Model(photo, layers.Dense(3, activation="softmax", name="chances")(x))
    model.save(str(folder / f"keras{version}.h5"))
    np.save(folder / f"keras{version}.npy", model(photos))
model.save_weights(folder / "only.weights.h5")


class Twice(tf_keras.layers.Layer):
    def call(self, x):
        return x * 2


for name, layer in (("custom", Twice()), ("lambda", tf_keras.layers.Lambda(lambda x: x * 2))):
    tf_keras.Sequential([tf_keras.Input((4,)), layer]).save(str(folder / f"{name}.h5"))
(folder / "calls.h5").write_bytes((folder / "keras2.h5").read_bytes())
with h5py.File(folder / "calls.h5", "a") as file:
    file.attrs["model_config"] = file.attrs["model_config"].replace('"math.truediv"', '"print"')

model.export(folder / "saved", verbose=False)
for name in ("float", "float16", "dynamic", "uint8", "int8"):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"))
    converter.optimizations = [] if name == "float" else [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16] if name == "float16" else []
    if "int8" in name:
        converter.representative_dataset = lambda: ([photo[None]] for photo in photos)
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(name)
    (folder / f"{name}.tflite").write_bytes(converter.convert())
with zipfile.ZipFile(folder / "uint8.tflite", "a") as archive:
    archive.writestr("vocab.txt", "a\\nb\\nc\\n")
    archive.writestr("labels.txt", "ant\\nbee\\ncow\\n")
interpreter = tf.lite.Interpreter(str(folder / "uint8.tflite"))
pixels = random.integers(0, 256, (1, 16, 16, 3), "uint8")
(raw,) = interpreter.get_signature_runner()(photo=pixels).values()
np.savez(folder / "raw.npz", pixels=pixels, chances=raw / 256)

# With a fixed batch, no signature, a fused LSTM and ids that are floats.
ids, extra = tf_keras.Input((5,)), tf_keras.Input((2,))
state = tf_keras.layers.LSTM(4)(tf_keras.layers.Embedding(9, 4)(ids) * 20)
model = tf_keras.Model([ids, extra], [state, extra + state[:, :2]])
specs = tf.TensorSpec((1, 5), name="ids"), tf.TensorSpec((1, 2), name="extra")
function = tf.function(lambda *given: model(given)).get_concrete_function(*specs)
converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
(folder / "words.tflite").write_bytes(converter.convert())
given = {"ids": random.integers(0, 9, (3, 5)).astype("f"), "extra": np.ones((3, 2), "f")}
np.savez(folder / "words.npz", **given)
np.save(folder / "words.npy", np.hstack(model(list(given.values()))))

for name, layer in (
    ("bytes", lambda x: tf.nn.softmax(tf.reduce_mean(tf.cast(x, "float32"), [1, 2]) / 50)),
    ("flex", lambda x: tf.math.erf(tf.cast(x, "float32"))),
):
    function = tf.function(layer).get_concrete_function(tf.TensorSpec((1, 8, 8, 3), "uint8"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.target_spec.supported_ops.add(tf.lite.OpsSet.SELECT_TF_OPS)
    (folder / f"{name}.tflite").write_bytes(converter.convert())
"""


@pytest.fixture(scope="module")
def made(in_tensorflow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    in_tensorflow(MAKE, folder, add_on(BACKENDS["tensorflow"].build, "tf-keras==2.21.*"))
    for name, whole in (("cut.h5", "keras2.h5"), ("cut.tflite", "float.tflite")):
        (folder / name).write_bytes((folder / whole).read_bytes()[:9000])
    return folder


def chances(made, name, **options):
    with toolkit.load(made / name, **options) as model:
        (found,) = model.infer({"photo": np.load(made / "photos.npy")}).values()
    assert set(model.bundle.info.activations.values()) == {"none"}
    return found, model.bundle.info


@pytest.mark.parametrize("name", ["keras2", "keras3"])
def test_an_h5_file_gives_the_answers_of_the_keras_that_saved_it(made, name):
    found, _ = chances(made, f"{name}.h5", backend="tensorflow")
    np.testing.assert_allclose(found, np.load(made / f"{name}.npy"), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "backend", "variant", "tolerance"),
    [
        ("float", None, "float", 1e-5),
        ("float16", None, "float", 1e-3),
        ("dynamic", None, "int8", 0.02),
        ("uint8", None, "int8", 0.02),
        ("int8", None, "int8", 0.02),
        ("uint8", "onnxruntime", "int8", 0.02),
    ],
)
def test_a_tflite_file_gives_the_answers_of_its_source(made, name, backend, variant, tolerance):
    found, info = chances(made, f"{name}.tflite", backend=backend)
    wanted = np.load(made / "keras3.npy")
    assert wanted.std(axis=0).min() > tolerance
    np.testing.assert_allclose(found, wanted, atol=tolerance)
    assert (info.variant, info.format) == (variant, "onnx" if backend else "tflite")


def test_a_quantized_input_also_takes_its_own_integers(made):
    raw = np.load(made / "raw.npz")
    with toolkit.load(made / "uint8.tflite") as model:
        (found,) = model.infer({"photo": raw["pixels"]}).values()
    np.testing.assert_allclose(found, raw["chances"], atol=1 / 256)


def test_packed_labels_name_the_classes_and_another_scale_is_refused(made, tmp_path, cli):
    tiny.write_photo(tmp_path / "red.png", "red")
    arguments = "run", made / "uint8.tflite", tmp_path / "red.png", "--preprocess"
    ran = cli(*arguments, "bilinear")
    assert all(name in ran.out for name in ("ant", "bee", "cow")), ran.err
    assert "gives values from 0 to 255" in cli(*arguments, "crop").err


def test_an_image_input_of_bytes_takes_unscaled_pixels(made, tmp_path, cli):
    tiny.write_photo(tmp_path / "green.png", "green")
    arguments = "run", made / "bytes.tflite", tmp_path / "green.png", "--json", "--preprocess"
    assert cli(*arguments, "crop").json["predictions"][0]["index"] == 1
    assert "keeps values in 0..255" in cli(*arguments, "bilinear").err


def test_each_sample_starts_from_a_fresh_state_in_a_file_with_no_signature(made):
    given = np.load(made / "words.npz")
    with toolkit.load(made / "words.tflite") as model:
        assert model.bundle.info.fixed_batch == 1
        for row, wanted in enumerate(np.load(made / "words.npy")):
            found = model.infer({name: given[name][[row]] for name in given})
            np.testing.assert_allclose(np.hstack(list(found.values()))[0], wanted, atol=1e-5)


def test_a_folder_of_tflite_files_gives_variants_and_its_h5_file_is_left_out(made, tmp_path):
    for name in ("float.tflite", "int8.tflite", "only.weights.h5", "keras2.h5"):
        shutil.copy(made / name, tmp_path)
    rows = toolkit.bench(tmp_path, backend="litert", duration=0.05).rows
    assert [(row.variant, row.error) for row in rows] == [("float", None), ("int8", None)]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("only.weights.h5", "weights alone.*load_weights"),
        ("cut.h5", "cut short"),
        ("cut.tflite", "cut short|damaged"),
        ("flex.tflite", "FlexErf.*TFLITE_BUILTINS"),
        ("custom.h5", "does not know 'Twice'.*model.export"),
        ("lambda.h5", "a Lambda layer.*--trust-pickle"),
        ("calls.h5", "a call of tf.print.*--trust-pickle"),
    ],
)
def test_what_cannot_be_used_is_named(made, name, phrase):
    with pytest.raises(InputError, match=phrase):
        toolkit.get(made / name)
