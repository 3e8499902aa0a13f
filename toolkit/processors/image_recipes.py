"""A user's own image recipe, which is a small TOML or JSON file, or a line of options."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, FiniteFloat, PositiveFloat, StrictInt

from toolkit.bundle import ImageSettings, Record
from toolkit.errors import InputError, suggest
from toolkit.processors.image_transforms import first_problem, within_limit


def _repeated(count: int) -> BeforeValidator:
    """Let one number stand for `count` equal ones."""
    return BeforeValidator(lambda value: value if isinstance(value, list) else [value] * count)


def _number(value: Any) -> Any:
    if isinstance(value, str) and "/" in value:
        numerator, _, denominator = value.partition("/")
        return float(numerator) / float(denominator)
    return value


def _whole(value: Any) -> Any:
    """Take 224.0 for 224, as some programs write every number so."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_KEY = r"[a-z_-]+\s*="
_Side = Annotated[StrictInt, Field(gt=0), BeforeValidator(_whole)]
_Size = Annotated[tuple[_Side, _Side], _repeated(2)]
_Byte = Annotated[int, Field(ge=0, le=255)]
_Word = BeforeValidator(lambda value: str(value).lower().replace("_", "-").replace(" ", "-"))
_Filter = Literal[
    "nearest", "bilinear", "bicubic", "lanczos", "box", "hamming", "bilinear-no-antialias"
]


class ImageRecipe(Record):
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1] = 1
    size: _Size
    resize: Annotated[Literal["squash", "short-side", "letterbox"], _Word] = "squash"
    filter: Annotated[_Filter, _Word] = "bilinear"
    crop: _Size | None = None
    fill: Annotated[tuple[_Byte, _Byte, _Byte], _repeated(3)] | None = None
    channel_order: Annotated[Literal["rgb", "bgr"], _Word] = "rgb"
    # This has no default, because a wrong one would give wrong answers and no error.
    scale: Annotated[FiniteFloat, BeforeValidator(_number), Field(gt=0)]
    mean: Annotated[tuple[FiniteFloat, FiniteFloat, FiniteFloat], _repeated(3)] = (0, 0, 0)
    std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _repeated(3)] = (1, 1, 1)

    def settings(self) -> ImageSettings:
        by_short_side, is_letterbox = self.resize == "short-side", self.resize == "letterbox"
        if by_short_side and self.size[0] != self.size[1]:
            raise ValueError("with short-side, size is one number")
        if self.crop and (self.crop[0] > self.size[0] or self.crop[1] > self.size[1]):
            raise ValueError("crop is larger than size")
        if self.crop and is_letterbox:
            raise ValueError("a letterbox keeps the whole image, so it takes no crop")
        if self.fill and not is_letterbox:
            raise ValueError("fill is only for a letterbox")
        return ImageSettings(
            resize=self.size[0] if by_short_side else self.size,
            crop=self.crop or (self.size if by_short_side else None),
            resample="tensorflow" if self.filter == "bilinear-no-antialias" else self.filter,
            letterbox=(self.fill or (0, 0, 0)) if is_letterbox else None,
            channel_order=self.channel_order,
            scale=self.scale,
            mean=self.mean,
            std=self.std,
        )


def is_recipe_line(preprocess: object) -> bool:
    """Return whether `--preprocess` is a recipe itself, such as `size=224,scale=1/255`."""
    is_like_one = isinstance(preprocess, str) and re.match(rf"\s*{_KEY}", preprocess)
    return bool(is_like_one) and not os.path.exists(str(preprocess))  # noqa: PTH110  (never raises)


def settings_from_line(line: str, origin: str = "in --preprocess") -> ImageSettings:
    """Read `KEY=VALUE` pairs. A list is written as `480x640` or as `0.5,0.4,0.3`."""
    document: dict[str, Any] = {}
    for pair in re.split(rf"[,;\s]+(?={_KEY})", line.strip(" ,")):
        name, _, value = (part.strip() for part in pair.partition("="))
        if (key := name.replace("-", "_")) in document:
            raise InputError(f"The image recipe {origin} gives {name} twice.", "Keep one of them.")
        items = re.split(r"\s*,\s*|(?<=\d)x(?=\d)", value.strip("[] "))
        parsed = [int(item) if item.isdecimal() else item for item in items]
        document[key] = parsed if len(parsed) > 1 else parsed[0]
    return settings_from_recipe(document, origin)


def is_recipe(document: Mapping[str, Any]) -> bool:
    """Return whether a JSON object has a key that only a recipe has."""
    return bool(document.keys() & ImageRecipe.model_fields.keys() - {"size"})


def settings_from_recipe(document: Mapping[str, Any], origin: object) -> ImageSettings:
    keys, hint = ImageRecipe.model_fields, "Correct it. The manual's page on models lists the keys."
    if isinstance(version := document.get("format_version"), int) and version > 1:
        cause, hint = f"its format_version is {version}, and toolkit reads 1", "Upgrade toolkit."
    elif unknown := [key for key in document if key not in keys]:
        cause, hint = f"it has the unknown key {unknown[0][:40]!r}", suggest(unknown[0], keys)
    else:
        try:
            return within_limit(ImageRecipe.model_validate(document).settings())
        except (ArithmeticError, ValueError) as error:
            cause = first_problem(error)
    raise InputError(f"The image recipe {origin} cannot be used: {cause}.", hint)
