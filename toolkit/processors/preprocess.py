"""Reading `--preprocess` and `--max-length` into the settings of a model's processor."""

import json
import shutil
from pathlib import Path
from typing import Any

from toolkit.bundle import TOKENIZER_FILE, BundleInfo, TextSettings
from toolkit.errors import InputError, suggest
from toolkit.processors.image_transforms import PRESET_NAMES, preset, settings_from_config
from toolkit.processors.tokenization import pad_id_of, read_tokenizer

_MAX_CONFIG_BYTES = 1 << 20
_DEFAULT_MAX_LENGTH = 512


def preprocess_file(preprocess: str | Path) -> Path | None:
    """Return the file that `--preprocess` names, or None if it names a preset."""
    if preprocess in PRESET_NAMES:
        return None
    path = Path(preprocess)
    if path.is_dir():
        inside = (path / name for name in (TOKENIZER_FILE, "preprocessor_config.json"))
        path = next((file for file in inside if file.is_file()), path)
    if not path.is_file():
        raise InputError(
            f"--preprocess {preprocess} is not a recipe, a preprocessor_config.json or a "
            "tokenizer.json.",
            suggest(str(preprocess), PRESET_NAMES),
        )
    return path


def read_preprocess(preprocess: str | Path, info: BundleInfo, folder: Path) -> dict[str, Any]:
    """Return the fields that `--preprocess` changes in `info`. A tokenizer is copied to `folder`.

    A model that has no task yet is taken for a classifier.
    """
    if (path := preprocess_file(preprocess)) is None:
        spec = info.main_input
        height, width = map(spec.size, (1, 2) if spec.size(3) == 3 else (2, 3))
        image = preset(str(preprocess), (height or 224, width or 224))
    elif (config := _read_if_small(path)) is not None and "model" not in config:
        image = settings_from_config(config, path)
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


def _read_if_small(path: Path) -> dict[str, Any] | None:
    """Read a JSON object. A file that is too large to be an image config gives None."""
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        return None
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise InputError(
            f"{path} is not a JSON object.",
            "Give --preprocess a preprocessor_config.json or a tokenizer.json.",
        )
    return document
