"""A user's own image recipe."""

import numpy as np
import pytest
from PIL import Image

from tests import tiny
from toolkit.bundle import ImageSettings
from toolkit.errors import InputError
from toolkit.processors.image_transforms import preset, transform
from toolkit.processors.preprocess import preprocess_identity


def read(folder, text, name="recipe.toml"):
    (folder / name).write_text(text.replace("; ", "\n"))
    return ImageSettings(**preprocess_identity(folder / name))


def test_a_recipe_can_say_what_a_preset_does(tmp_path):
    text = (
        'format_version = 1; size = 256; resize = "short-side"; crop = 224; scale = "1/255"; '
        "mean = [0.485, 0.456, 0.406]; std = [0.229, 0.224, 0.225]"
    )
    assert read(tmp_path, text) == preset("imagenet", (224, 224))


def test_a_recipe_can_be_a_line_of_options(cli, colours):
    line = "size=256,resize=short-side,crop=224x224,scale=1/255,mean=0.485,0.456,0.406"
    found = ImageSettings(**preprocess_identity(f"{line}, std=[0.229, 0.224, 0.225]"))
    assert found == preset("imagenet", (224, 224))
    with pytest.raises(InputError, match="gives size twice"):
        preprocess_identity(f"{line},size=8")
    line = "size=16,channel-order=bgr,scale=1/255,mean=0.2,std=0.5"
    options = "--labels", colours.description["labels"], "--preprocess", line, "--json"
    ran = cli("run", colours.model, colours.data / "red" / "00.png", *options)
    assert ran.json["predictions"][0]["label"] == "blue"


def test_a_size_may_be_written_with_a_point(tmp_path):
    assert read(tmp_path, '{"size": [8.0, 9.0], "scale": 1}', "own.json").size == (8, 9)


def test_mean_and_deviation_are_in_the_models_channel_order(tmp_path):
    text = '{"size": [2, 3], "channel_order": "BGR", "scale": 2, "mean": [1, 2, 3], "std": 0.5}'
    pixels = transform(read(tmp_path, text, "own.json"), Image.new("RGB", (9, 7), (10, 20, 30)))
    assert pixels.tolist() == [[[118, 76, 34]] * 3] * 2


@pytest.mark.parametrize("shape", [(37, 53), (5, 7), (16, 9), (1, 1)])
def test_bilinear_without_antialiasing_is_onnxs(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    settings = read(tmp_path, 'size = [16, 20]; scale = 1; filter = "bilinear-no-antialias"')
    nodes = [tiny.node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear")]
    weights = {"sizes": np.array([1, 3, 16, 20])}
    graph = tiny.build(nodes, {"x": [1, 3, *shape]}, {"y": [1, 3, 16, 20]}, weights)
    (want,) = tiny.bare_run(graph, {"x": np.float32(pixels).transpose(2, 0, 1)[None]})
    got = transform(settings, Image.fromarray(pixels))
    np.testing.assert_allclose(got, want.transpose(1, 2, 0), atol=2e-3)


@pytest.mark.parametrize("name", ["bicubic", "bilinear-no-antialias"])
@pytest.mark.parametrize(
    ("size", "rows", "columns"),
    [((40, 10), (2, 5), (0, 12)), ((10, 20), (0, 8), (4, 8)), ((5000, 1), (3, 4), (0, 12))],
)
def test_a_letterbox_keeps_the_whole_image(tmp_path, name, size, rows, columns):
    text = f'size = [8, 12]; resize = "letterbox"; fill = [1, 2, 3]; scale = 1; filter = "{name}"'
    want = np.full((8, 12, 3), (1, 2, 3))
    want[slice(*rows), slice(*columns)] = (200, 0, 0)
    got = transform(read(tmp_path, text), Image.new("RGB", size, (200, 0, 0)))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("size = 8", "scale: Field required"),
        ("size = 8; scale = 1; means = 0", "Did you mean 'mean'"),
        ("size = 8; scale = 1; format_version = 2", "Upgrade"),
        ('size = 8; scale = "1/0"', "division"),
        ("size = 8; scale = 1; std = 0", "std"),
        ("size = 8; scale = 1; crop = 9", "larger than size"),
        ("size = 8; scale = 1; fill = 114", "only for a letterbox"),
        ('size = [8, 9]; scale = 1; resize = "short-side"', "one number"),
        ('size = 8; scale = 1; resize = "fit"', "letterbox"),
        ("size = 9000; scale = 1", "8,192"),
        ("size: 8", "line 1"),
    ],
)
def test_a_wrong_recipe_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_a_bundle_keeps_its_recipe(cli, colours, tmp_path):
    read(tmp_path, 'size = 16; channel_order = "bgr"; scale = "1/255"; mean = 0.2; std = 0.5')
    options = "--labels", colours.description["labels"], "--preprocess", tmp_path / "recipe.toml"
    got = cli("get", colours.model, "--variant", "float", *options, "--output", tmp_path / "out")
    assert got.code == 0, got.err
    ran = cli("run", tmp_path / "out", colours.data / "red" / "00.png", "--json")
    assert ran.json["predictions"][0]["label"] == "blue"
