"""Reading `--preprocess` and `--max-length` into the settings of a model's processor."""

import json
import shutil
import tomllib
from pathlib import Path
from typing import Any

from toolkit.bundle import TOKENIZER_FILE, BundleInfo, ImageSettings, TextSettings
from toolkit.data.text_files import read_text
from toolkit.errors import InputError, first_words, suggest
from toolkit.files import file_digest
from toolkit.processors.image_configs import TYPE_KEYS, settings_from_config
from toolkit.processors.image_recipes import (
    is_recipe,
    is_recipe_line,
    settings_from_line,
    settings_from_recipe,
)
from toolkit.processors.image_transforms import PRESET_NAMES, preset
from toolkit.processors.tokenization import pad_id_of, read_tokenizer

# transformers 5 can also save an image processor's settings inside processor_config.json.
IMAGE_CONFIGS = ("preprocessor_config.json", "processor_config.json")

_MAX_CONFIG_BYTES = 1 << 20
_DEFAULT_MAX_LENGTH = 512


def names_a_file(preprocess: str | Path) -> bool:
    """Return whether `--preprocess` is a path, and not a preset or a recipe on one line."""
    return preprocess not in PRESET_NAMES and not is_recipe_line(preprocess)


def preprocess_file(preprocess: str | Path) -> Path | None:
    """Return the file that `--preprocess` names, or None if it names none."""
    if not names_a_file(preprocess):
        return None
    path = Path(preprocess)
    if path.is_dir():
        inside = (path / name for name in (TOKENIZER_FILE, *IMAGE_CONFIGS))
        path = next((file for file in inside if file.is_file()), path)
    if not path.is_file():
        raise InputError(
            f"--preprocess {preprocess} is not a preset, an image recipe, a "
            "preprocessor_config.json or a tokenizer.",
            suggest(str(preprocess), PRESET_NAMES),
        )
    return path


def preprocess_identity(preprocess: str | Path) -> object:
    """Validate `--preprocess`, and return what identifies it in the store."""
    if is_recipe_line(preprocess):
        return settings_from_line(str(preprocess)).model_dump(exclude_defaults=True)
    if (path := preprocess_file(preprocess)) is None:
        return preprocess
    image = _image_settings(path)
    return image.model_dump(exclude_defaults=True) if image else file_digest(path)


def read_preprocess(preprocess: str | Path, info: BundleInfo, folder: Path) -> dict[str, Any]:
    """Return the fields that `--preprocess` changes in `info`. A tokenizer is copied to `folder`.

    A model that has no task yet is taken for a classifier.
    """
    if is_recipe_line(preprocess):
        image = settings_from_line(str(preprocess))
    elif (path := preprocess_file(preprocess)) is None:
        spec = info.main_input
        height, width = map(spec.size, (1, 2) if spec.size(3) == 3 else (2, 3))
        image = preset(str(preprocess), (height or 224, width or 224))
    elif settings := _image_settings(path):
        image = settings
    else:
        pad_id = pad_id_of(read_tokenizer(path))
        shutil.copyfile(path, folder / TOKENIZER_FILE)
        text = TextSettings(max_length=info.max_length or _DEFAULT_MAX_LENGTH, pad_id=pad_id)
        return {"text": text, "task": info.task or "text-classification"}
    return {"image": image, "task": info.task or "image-classification"}


def with_max_length(info: BundleInfo, max_length: int) -> BundleInfo:
    if info.text is None:
        raise InputError(
            f"--max-length is for text, and {info.name} has no tokenizer.",
            "Leave it out, or give --preprocess a tokenizer.json.",
        )
    return info.model_copy(update={"text": info.text.model_copy(update={"max_length": max_length})})


def read_config(path: Path) -> dict[str, Any]:
    """Read a small file of settings, in TOML if its name says so and otherwise in JSON."""
    is_toml = path.suffix.lower() == ".toml"
    try:
        document = (tomllib.loads if is_toml else json.loads)(read_text(path))
        if isinstance(document, dict):
            return document
        cause = "it has no keys"
    except (ValueError, RecursionError) as error:
        cause = first_words(error)
    raise InputError(
        f"{path} is not {'valid TOML' if is_toml else 'a JSON object'}: {cause}.",
        "Correct it. An image recipe is JSON, or TOML with a name that ends in .toml.",
    )


def _image_settings(path: Path) -> ImageSettings | None:
    """Read an image recipe or an image processor's config. A tokenizer gives None."""
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        return None
    config = read_config(path)
    if path.suffix.lower() == ".toml":
        return settings_from_recipe(config, path)
    if "model" in config:
        return None
    if isinstance(config.get("image_processor"), dict):
        config = config["image_processor"]
    if any(map(config.get, TYPE_KEYS)):
        return settings_from_config(config, path)
    if is_recipe(config):
        return settings_from_recipe(config, path)
    beside = path.with_name("config.json")
    model_type = read_config(beside).get("model_type") if beside.is_file() else None
    return settings_from_config(config, path, str(model_type) if model_type else None)
