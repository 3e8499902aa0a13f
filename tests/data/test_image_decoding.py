import io

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from toolkit.data import open_image, read_images, to_rgb
from toolkit.data.images import decoding as images
from toolkit.errors import InputError

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), dtype=np.uint8))


def encoded(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


@pytest.fixture
def decode(tmp_path):
    def decode(content, name="image"):
        (tmp_path / name).write_bytes(content)
        image = open_image(tmp_path / name)
        assert image.mode == "RGB"
        assert to_rgb(image).tobytes() == image.tobytes()
        return np.asarray(image)

    return decode


def test_an_ordinary_jpeg_is_untouched(decode):
    content = encoded(NOISE, "JPEG")
    with Image.open(io.BytesIO(content)) as image:
        assert np.array_equal(decode(content), image.convert("RGB"))
        assert to_rgb(image) is image


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(decode, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(NOISE, kind, exif=exif)
    with Image.open(io.BytesIO(content)) as image:
        expected = ImageOps.exif_transpose(image)
    assert expected.size == ((24, 32) if orientation > 4 else (32, 24))
    assert np.array_equal(decode(content), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0junkjunk", b"Exif\0\0II*\0\x08", b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01"]
)
def test_damaged_metadata_is_ignored(decode, kind, exif):
    assert decode(encoded(NOISE, kind, exif=exif)).shape == (24, 32, 3)


@pytest.mark.parametrize("key", ["Raw profile type exif", "exif"])
def test_damaged_metadata_in_the_text_of_a_png_is_ignored(decode, key):
    text = PngImagePlugin.PngInfo()
    text.add_itxt(key, "\nexif\n8\nnot hex")
    assert decode(encoded(NOISE, "PNG", pnginfo=text)).shape == (24, 32, 3)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (9, 200, 9, 0), "PNG", {}, [255, 255, 255]),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, [255, 127, 127]),
        ("LA", (0, 51), "PNG", {}, [204, 204, 204]),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, [255, 255, 255]),
        ("P", (9, 200, 9), "PNG", {"transparency": 0}, [255, 255, 255]),
        ("P", (9, 200, 9), "GIF", {}, [9, 200, 9]),
        ("I;16", 7, "PNG", {"transparency": 7}, [255, 255, 255]),
        ("L", 80, "PNG", {}, [80, 80, 80]),
        ("1", 1, "PNG", {}, [255, 255, 255]),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, [255, 0, 0]),
        ("CMYK", (0, 255, 255, 0), "JPEG", {"icc_profile": b"damaged"}, [255, 0, 0]),
    ],
)
def test_modes(decode, mode, colour, kind, options, expected):
    pixels = decode(encoded(Image.new(mode, (8, 8), colour), kind, **options))
    assert pixels[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("<u2", [0, 100 * 257, 65535], [0, 100, 255]),
        (">u2", [0, 100 * 257, 200 * 257], [0, 100, 200]),
        ("<u2", [0, 2048, 4095], [0, 128, 255]),
        ("<u2", [0, 100, 200], [0, 100, 200]),
        ("i4", [-1000, 0, 4000], [0, 51, 255]),
        ("f4", [0, 0.2, 0.8], [0, 51, 204]),
        ("f4", [0, 0.3, 1.5], [0, 51, 255]),
        ("f4", [0, 100, 200], [0, 100, 200]),
        ("f4", [np.nan, 0.2, np.inf], [0, 51, 255]),
        ("f4", [-1, -1, -1], [0, 0, 0]),
    ],
)
def test_deep_grey(decode, dtype, values, expected):
    pixels = decode(encoded(Image.fromarray(np.array([values], dtype)), "TIFF"))
    assert pixels[0].tolist() == [[level] * 3 for level in expected]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"])
@pytest.mark.parametrize("share", [0.01, 0.6])
def test_truncated_images(decode, kind, share):
    content = encoded(NOISE, kind)
    with pytest.raises(InputError, match=r"cut\.jpg is damaged"):
        decode(content[: int(len(content) * share)], "cut.jpg")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jpg", b"", "is empty"),
        ("a.jpg", b"<html>Not found</html>", "not an image"),
        ("a.heic", b"\0\0\0\x18ftypheic", r"\(HEIC\). Convert it"),
        ("a.pgm", b"P5 10000 10000 255\n", f"limit of {images.MAX_PIXELS:,} pixels"),
        ("a.pgm", b"P5 90000 90000 255\n", f"limit of {images.MAX_PIXELS:,} pixels"),
    ],
)
def test_unusable_files(decode, name, content, message):
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        decode(content, name)


def test_a_missing_image(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_image(tmp_path / "none.jpg")


# Sizes and mean colours as OpenCV decodes them, with alpha composited on white.
AWKWARD = {
    "Landscape_1.jpg": ((1800, 1200), (98.3, 115.6, 134.0)),
    "Landscape_6.jpg": ((1800, 1200), (98.4, 115.7, 134.2)),
    "flower.webp": ((480, 360), (119.4, 132.1, 94.3)),
    "hopper_gray.jpg": ((128, 128), (84.7, 84.7, 84.7)),
    "pil123p.png": ((162, 150), (190.1, 188.8, 171.6)),
    "pil123rgba.png": ((162, 150), (190.4, 188.9, 172.0)),
    "pil_sample_cmyk.jpg": ((100, 100), (31.1, 6.4, 7.6)),
    "tiff_16bit_RGB.tiff": ((100, 40), (42.1, 29.2, 22.1)),
    "transparent.webp": ((200, 150), (210.9, 202.7, 204.2)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_images(shared, name):
    size, colour = AWKWARD[name]
    image = open_image(shared / "data/awkward_images" / name)
    assert (image.mode, image.size) == ("RGB", size)
    assert np.mean(image, axis=(0, 1)) == pytest.approx(colour, abs=1.5)


def test_awkward_orientation_depth_and_listing(shared):
    folder = shared / "data/awkward_images"
    upright, turned = (np.asarray(open_image(folder / f"Landscape_{n}.jpg")) for n in (1, 6))
    assert np.abs(upright.astype(np.int16) - turned).mean() < 4
    # Its values run from 291 to 694, which is 10-bit data.
    assert open_image(folder / "16bit.cropped.tif").getextrema() == ((73, 173),) * 3
    assert len(read_images(folder)) == len(AWKWARD) + 1
