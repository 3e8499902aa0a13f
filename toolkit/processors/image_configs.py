"""Reading a Hugging Face `preprocessor_config.json` as the processor that it names would.

The same keys mean different things to different processors, and each has its own defaults.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from PIL import Image

from toolkit import progress
from toolkit.bundle import ImageSettings
from toolkit.errors import InputError
from toolkit.processors.image_transforms import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    first_problem,
    within_limit,
)

_Size = int | tuple[int, int]

_COMMON = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_BICUBIC = {"resample": 3, "image_mean": 0.5, "image_std": 0.5, "size": 224}
_BILINEAR = _BICUBIC | {"resample": 2}
_IMAGENET = _BICUBIC | {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_CLIP = _BICUBIC | {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_CROP = {"do_center_crop": True, "crop_size": 224}
# To these processors, a `size` of one number is the short side. To the others it is a square.
_SHORT = {"default_to_square": False}
# Detectors keep the whole photo, so they limit its long side and do not crop it.
_DETR = _IMAGENET | _SHORT | {"resample": 2, "size": 800, "max_size": 1333}

# The processors that toolkit reproduces, with their defaults.
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": _BICUBIC | {"crop_size": 224},
    "Bit": _CLIP | _CROP | _SHORT,
    "Blip": _CLIP | {"size": 384},
    "ChineseCLIP": _CLIP | _CROP | _SHORT,
    "CLIP": _CLIP | _CROP | _SHORT,
    "ConditionalDetr": _DETR,
    "ConvNext": _BICUBIC | _SHORT | {"size": 384, "crop_pct": 0.875},
    "DeiT": _BICUBIC | _CROP | {"size": 256},
    "DeformableDetr": _DETR,
    "Detr": _DETR,
    "EfficientNet": _BICUBIC | {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _IMAGENET | _CROP | _SHORT,
    "MobileNetV1": _BILINEAR | _CROP | _SHORT | {"size": 256},
    "MobileNetV2": _BILINEAR | _CROP | _SHORT | {"size": 256},
    "MobileViT": _BICUBIC | _CROP | _SHORT | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _IMAGENET | _CROP | _SHORT | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "RTDetr": _IMAGENET | _SHORT | {"resample": 2, "size": [640, 640], "do_normalize": False},
    "Segformer": _IMAGENET | {"resample": 2, "size": 512},
    "Siglip": _BICUBIC | _SHORT | {"size": [224, 224]},
    "ViT": _BILINEAR,
    "Yolos": _DETR,
}
_TWO_WORDS = ("Chinese", "Conditional", "Deformable", "MobileNet", "RT")
# The processor for each `model_type` of config.json, which decides if the file names none.
MODEL_TYPES = {
    **{name.lower(): name for name in PROCESSORS if not name.startswith(_TWO_WORDS)},
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_msn"), "ViT"),
    **dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit"),
    "rt_detr": "RTDetr",
    "chinese_clip": "ChineseCLIP",
    "conditional_detr": "ConditionalDetr",
    "deformable_detr": "DeformableDetr",
    "data2vec-vision": "Beit",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
    "mobilevitv2": "MobileViT",
    "pvt_v2": "Pvt",
}
# Keys that show which processor wrote a file that names none.
_OWN_KEYS = {
    "do_flip_channel_order": "MobileViT",
    "do_flip_channels": "MobileViT",
    "include_top": "EfficientNet",
    "rescale_offset": "EfficientNet",
    "crop_pct": "ConvNext",
}
_YOLOS_PATCH = 16
TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
_HINT = "Write the model's steps in an image recipe of your own, and give that to --preprocess."
# A command reads the file several times.
_warn_once = cache(progress.warn)


def settings_from_config(
    config: Mapping[str, Any], origin: object, model_type: str | None = None
) -> ImageSettings:
    """Read the settings in a `preprocessor_config.json`, or refuse what cannot be reproduced."""
    named = next((str(config[key]) for key in TYPE_KEYS if config.get(key)), None)
    if named:
        processor = processor_name(named)
    elif model_type:
        processor = MODEL_TYPES.get(model_type, "")
    else:
        processor = next((name for key, name in _OWN_KEYS.items() if key in config), "")
    if processor not in PROCESSORS and (named or model_type):
        raise InputError(
            f"{origin} is for {named or f'the processor of {model_type} models'}, whose steps "
            "toolkit cannot reproduce.",
            _HINT,
        )
    try:
        defaults = PROCESSORS.get(processor) or _assumed(config)
        settings = within_limit(_settings(processor, {**_COMMON, **defaults, **config}))
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_problem(error)
        raise InputError(
            f"The image preprocessing in {origin} cannot be reproduced: {cause}.", _HINT
        ) from None
    is_explicit = not processor and "resample" in config and not isinstance(config["size"], int)
    if not (named or model_type or is_explicit):
        _warn_once(
            f"{origin} names no image processor, so it is read as that of "
            f"{processor or ('CLIP' if settings.crop else 'ViT')}. If that is wrong, put the "
            "model's config.json beside it."
        )
    return settings


def settings_from_timm(config: Mapping[str, Any]) -> ImageSettings:
    """Read the `pretrained_cfg` of a timm model, as timm does for evaluation."""
    size = tuple(config.get("input_size", (3, 224, 224))[1:])
    larger = tuple(int(side / (config.get("crop_pct") or 0.875)) for side in size)
    is_square = size[0] == size[1] and config.get("crop_mode") != "squash"
    fields = {"resize": larger[0] if is_square else larger, "crop": size, "rounds_crop": True}
    fields |= {"mean": config.get("mean", IMAGENET_MEAN), "std": config.get("std", IMAGENET_STD)}
    resample = config.get("interpolation") or "bicubic"
    return ImageSettings.model_validate({**fields, "resample": resample, "scale": 1 / 255})


def processor_name(class_name: str) -> str:
    return re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", class_name)


def _assumed(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the few defaults for a file whose processor is unknown: CLIP's if it crops."""
    return _SHORT | {"resample": 3} if config.get("do_center_crop") else {"resample": 2}


def _settings(processor: str, config: dict[str, Any]) -> ImageSettings:
    if not config["do_resize"]:
        raise ValueError("do_resize is off, so images would not all have one size")
    if config.get("do_pad") and config.get("pad_size"):
        raise ValueError("it pads images to pad_size")
    longest = config["max_size"] if "max_size" in PROCESSORS.get(processor, ()) else None
    if longest and isinstance(size := config["size"], dict):
        longest, config = size.get("longest_edge"), config | {"size": size | {"longest_edge": None}}
    resize, crop = _geometry(processor, config)
    longest = longest if isinstance(resize, int) else None
    if isinstance(resize, int) and not (crop or longest):
        raise ValueError("it resizes the short side and does not crop, so sizes would differ")
    normalizes = config["do_normalize"] and processor != "MobileViT"
    mean = _channels(config["image_mean"] if normalizes else 0)
    std = _channels(config["image_std"] if normalizes else 1)
    if processor == "EfficientNet":
        if config["do_rescale"] and config.get("rescale_offset"):
            mean = [value + 1 for value in mean]
        if config["include_top"]:
            # It divides by the deviation a second time.
            std = [a * b for a, b in zip(std, _channels(config["image_std"]), strict=True)]
    is_bgr = processor == "MobileViT" and config["do_flip_channel_order"]
    fields = {"resize": resize, "crop": crop, "mean": mean, "std": std, "longest": longest}
    fields["stride"] = _YOLOS_PATCH if processor == "Yolos" and longest else None
    return ImageSettings.model_validate(
        {
            **fields,
            "resample": Image.Resampling(config["resample"]).name.lower(),
            "scale": config["rescale_factor"] if config["do_rescale"] else 1,
            "channel_order": "bgr" if is_bgr else "rgb",
        }
    )


def _geometry(processor: str, config: dict[str, Any]) -> tuple[_Size, _Size | None]:
    """Return what the image is resized to, and what is then cropped from its centre."""
    size = _size(config["size"], config.get("default_to_square", True))
    crops = config.get("do_center_crop") and not processor.endswith(("Detr", "Segformer", "Yolos"))
    crop = _size(config["crop_size"], True) if crops else None
    if processor == "CLIP" and config.get("use_square_size"):
        return (224, 224), crop
    if processor == "Levit" and isinstance(size, int):
        return int(256 / 224 * size), crop
    if processor == "PoolFormer" and (share := config["crop_pct"]):
        height, width = (size, size) if isinstance(size, int) else size
        larger = int(height / share), int(width / share)
        return larger[0] if height == width else larger, crop
    if processor == "ConvNext":
        if not isinstance(size, int):
            raise ValueError("ConvNext's processor needs a size with shortest_edge")
        if size >= 384:
            return (size, size), crop
        if crop not in (None, (size, size)):
            raise ValueError("it crops twice, by crop_pct and by crop_size")
        return int(size / config["crop_pct"]), (size, size)
    return size, crop


def _size(size: Any, number_is_square: bool) -> _Size:
    """Return a short side, or a height and a width."""
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
    match size:
        case int():
            return (size, size) if number_is_square else size
        case [int(height), int(width)]:
            return height, width
        case {"height": int(height), "width": int(width), **others} if not others:
            return height, width
        case {"shortest_edge": int(side), **others} if not others:
            return side
    raise ValueError(f"the size {repr(size)[:80]} is not a short side, or a height and a width")


def _channels(value: Any) -> list[float]:
    return list(value) if isinstance(value, list | tuple) else [value] * 3
