"""Decoding an image to upright 8-bit RGB."""

import io
import os
import re
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from toolkit.data.text_files import open_binary
from toolkit.errors import InputError

# A width and a height.
Size = tuple[int, int]

# Pillow's own threshold, above which it warns of a decompression bomb.
MAX_PIXELS = 89_478_485

# Only these are tried, as Pillow's other formats include PostScript, which runs Ghostscript.
_FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "ICO", "PSD", "TGA"]
if find_spec("PIL.AvifImagePlugin"):
    _FORMATS.insert(-1, "AVIF")
_DECODED = "jpg jpeg jpe jfif mpo png apng webp tif tiff bmp gif ppm pgm pbm pnm pfm jp2 j2k avif"
_NOT_DECODED = "heic heif hif jxl exr hdr dcm dng cr2 cr3 nef arw orf raf rw2"
IMAGE_SUFFIXES = frozenset(f".{name}" for name in f"{_DECODED} ico psd tga {_NOT_DECODED}".split())
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0"
    rb"|....ftyp(?:hei[cx]|mif1|avif)",
    re.DOTALL,
)
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = [_TRANSPOSITIONS[orientation] for orientation in (5, 6, 7, 8)]
# How Pillow reports a bad EXIF header, a block that is cut short, bad hex in a PNG's text, and a
# value of the wrong type.
_DAMAGED_EXIF = (SyntaxError, struct.error, ValueError, TypeError)
_CHANNELS = (1, 3, 4)
_warnings_lock = threading.RLock()


def looks_like_image(path: Path) -> bool:
    """Check for an image's suffix or signature, whether or not the file can be decoded."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return bool(_SIGNATURE.match(stream.read(16)))


def open_image(path: str | Path) -> Image.Image:
    """Decode an image in full, to upright 8-bit RGB."""
    with _opened(path) as image:
        return to_rgb(image)


def open_as_stored(path: Path) -> Image.Image:
    """Decode an image and leave its mode and its orientation, as a mask needs."""
    with _opened(path) as image:
        image.load()
        return image


def upright_size(path: Path) -> Size:
    with _opened(path) as image:
        return _upright(image, image.size)


def reduced_image(source: object, needed: Callable[[Size], Size]) -> tuple[Image.Image, Size]:
    """Return what `as_image` does, and its size. A JPEG file is decoded no larger than `needed`.

    `needed` is given the upright size. JPEG can be decoded at a half, a quarter or an eighth of it.
    """
    if not isinstance(source, str | os.PathLike | bytes):
        return (image := as_image(source)), image.size
    with _opened(source) as image:
        size = _upright(image, image.size)
        image.draft(None, _upright(image, needed(size)))
        return to_rgb(image), size


def _upright(image: Image.Image, size: Size) -> Size:
    # Pillow itself turns a TIFF file, and gives its upright size.
    is_turned = image.format != "TIFF" and _exif_transposition(image) in _QUARTER_TURNS
    return size[::-1] if is_turned else size


def as_image(source: object) -> Image.Image:
    """Convert a path, a file's bytes, a PIL image or an array of pixels to upright 8-bit RGB."""
    if isinstance(source, str | os.PathLike | bytes):
        with _opened(source) as opened:
            return to_rgb(opened)
    image = source if isinstance(source, Image.Image) else _from_pixels(source)
    if not image.width * image.height:
        raise InputError("An image has no pixels.", "Leave it out.")
    return to_rgb(image)


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    """Read the header of a file, or of its content. Any fault in decoding becomes an InputError."""
    name = Path("The content" if isinstance(source, bytes) else source)
    with io.BytesIO(source) if isinstance(source, bytes) else open_binary(name) as stream:
        if isinstance(stream, io.BufferedReader) and not stream.peek(1):
            raise InputError(f"{source!s} is empty, not an image.", "Replace or remove it.")
        try:
            with _without_pillow_warnings():
                image = Image.open(stream, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except MemoryError:
            raise
        # Pillow's decoders report damage with many kinds of exception besides OSError.
        except Exception as error:
            raise _undecodable(name, error) from error


def _from_pixels(source: object) -> Image.Image:
    pixels = np.asarray(source) if hasattr(source, "__array__") else np.empty(0)
    if pixels.ndim == 3 and len(pixels) in _CHANNELS and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    is_shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if not (is_shaped and pixels.size and pixels.dtype.kind in "iuf"):
        raise InputError(
            f"A {type(source).__name__} {getattr(source, 'shape', '')}".strip()
            + " is not an image.",
            "Give a path, a PIL image, or an array of height x width x 1, 3 or 4 channels.",
        )
    if not 0 <= pixels.min() <= pixels.max() <= 255:
        raise InputError(
            f"An image's values run from {pixels.min():g} to {pixels.max():g}.",
            "Give pixels from 0 to 255, or floats from 0 to 1, before any normalization.",
        )
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels * (255 if pixels.max() <= 1 else 1))
    is_grey = pixels.shape[2:] == (1,)
    return Image.fromarray((pixels[..., 0] if is_grey else pixels).astype(np.uint8))


def to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` upright and in 8-bit RGB. An image that already is both is not copied."""
    if image.format == "TIFF":
        with _without_pillow_warnings():
            image.load()
    else:
        image.load()
    transposition = _exif_transposition(image)
    result = _convert_to_rgb(image)
    if transposition is not None:
        result = result.transpose(transposition)
    if result is not image:
        # The orientation must not be applied twice, and the profile describes other pixels.
        result.info = {}
    return result


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """Silence Pillow's warnings about metadata. Warning filters are global, hence the lock."""
    with _warnings_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _exif_transposition(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose copies every image, and fails on metadata that it cannot write back.
    # Damaged metadata does not make the pixels unreadable.
    with _without_pillow_warnings(), suppress(*_DAMAGED_EXIF):
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey_to_8_bits(image).convert("RGB")
    if image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        background = Image.new("RGB", image.size, "white")
        background.paste(layer, mask=layer)
        return background
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            ):
                return converted
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit or float grey, which Pillow's `convert` would clip at 255."""
    with np.errstate(invalid="ignore"):
        values = np.asarray(image).astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    black, white = _black_and_white_levels(low, high, image.mode == "F")
    levels = np.nan_to_num(((values - black) * (255 / (white - black))).clip(0, 255)).round()
    # Pillow inverts a TIFF whose zero is white only at depths up to 8 bits.
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels.astype(np.uint8))


def _black_and_white_levels(low: float, high: float, floating: bool) -> tuple[float, float]:
    if floating and low >= 0 and high <= 1:
        return 0, 1
    if low < 0 or high > 65535 or (floating and high < 16):
        return (low, high) if high > low else (low, low + abs(low))
    # Sensors store 8, 10 or 12 bits in 16-bit files; on the full scale those are all but black.
    return 0, next(white for white in (255, 1023, 4095, 65535) if high <= white)


def _undecodable(path: Path, error: Exception) -> InputError:
    if isinstance(error, Image.DecompressionBombError):
        return InputError(
            f"{path} is larger than the limit of {MAX_PIXELS:,} pixels.", "Scale it down."
        )
    suffix = path.suffix.lower()[1:]
    if suffix in _NOT_DECODED.split():
        return InputError(
            f"{path} is in a format that cannot be decoded ({suffix.upper()}).",
            "Convert it to JPEG or PNG.",
        )
    if isinstance(error, UnidentifiedImageError):
        return InputError(
            f"{path} is damaged, or not an image in a known format.",
            "Remove it, or replace it with a JPEG, PNG, WebP or TIFF file.",
        )
    return InputError(f"{path} is damaged: {str(error).rstrip('.')}.", "Replace or remove it.")
