"""Reading the values of --labels and --label-map."""

import json
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

from toolkit.data.formats.delimited import unquote
from toolkit.data.formats.json_files import parse_json
from toolkit.data.labels import WORDNET_ID
from toolkit.data.text_files import excerpt, read_text
from toolkit.errors import InputError

_Value = TypeVar("_Value")

_MAP_FORMS = "Write pairs such as neg=NEGATIVE,pos=1, or give the path of a JSON object."
_NAME_FORMS = (
    "Give one name a line, a JSON list, a JSON object of index to name, or a config.json with "
    "id2label."
)


def parse_label_map(text: str) -> dict[str, str]:
    """Map each label to a class name or index, from `a=b,c=1` or from a JSON file's path."""
    # Path.is_file raises on a long list of pairs, which is too long to be a file's name.
    if text.strip() and ("=" not in text or os.path.isfile(text)):  # noqa: PTH113
        return _read_label_map(text)
    pairs = []
    for item in filter(str.strip, text.split(",")):
        label, _, target = (part.strip() for part in item.partition("="))
        if not label or not target:
            raise InputError(f"--label-map has {excerpt(item)}, not LABEL=CLASS.", _MAP_FORMS)
        pairs.append((label, target))
    if not pairs:
        raise InputError("--label-map is empty.", _MAP_FORMS)
    return _without_conflicts(pairs, "--label-map")


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read a model's class names in order. A leading WordNet id stays part of its name."""
    text = read_text(path)
    if path.suffix.lower() == ".json" or re.match(r'\s*(\{|\[\s*["\[\]\d])', text):
        return _names_from_json(path, _parse_json(path, text))
    return _names_from_lines(path, text)


def _read_label_map(name: str) -> dict[str, str]:
    if not os.path.exists(name):  # noqa: PTH110
        raise InputError(f"--label-map {name!r} is neither LABEL=CLASS nor a file.", _MAP_FORMS)
    path = Path(name)
    document = _parse_json(path, read_text(path))
    if not isinstance(document, dict) or not document:
        raise InputError(f"{path} is not a JSON object of label to class.", _MAP_FORMS)
    return {label.strip(): _class_name(path, label, target) for label, target in document.items()}


def _names_from_json(path: Path, document: object) -> tuple[str, ...]:
    if isinstance(document, dict):
        document = document.get("id2label", document)
    if isinstance(document, list):
        document = dict(enumerate(document))
    if not isinstance(document, dict) or not document:
        raise InputError(f"{path} holds no class names.", _NAME_FORMS)
    names = {}
    for key, value in document.items():
        if not re.fullmatch("[0-9]{1,9}", str(key)):
            raise InputError(f"{path} has the key {excerpt(key)}, not a class index.", _NAME_FORMS)
        # Keras writes each class as [id, name].
        parts = value if isinstance(value, list) and len(value) == 2 else [value]
        names[int(key)] = " ".join(_class_name(path, key, part) for part in parts)
    if missing := [index for index in range(len(document)) if index not in names]:
        raise InputError(
            f"{path} has no name for class {missing[0]}.",
            "Number the classes from 0, with no gaps.",
        )
    return tuple(names[index] for index in range(len(names)))


def _names_from_lines(path: Path, text: str) -> tuple[str, ...]:
    lines = [line.strip() for line in text.rstrip().split("\n")]
    numbered = [re.fullmatch(rf"{at}\s*[:,\t]\s*(.+)", line) for at, line in enumerate(lines)]
    if all(numbered):
        lines = [match[1] for match in numbered if match]
    names = []
    for number, line in enumerate(lines, 1):
        name = unquote(line)
        if not name:
            # Skipping it would shift every later class if it stands for one with no name.
            raise InputError(
                f"{path}, line {number}, is empty.", "Delete the line, or give its class a name."
            )
        wordnet = WORDNET_ID.match(name)
        if "\t" in name[wordnet.end() if wordnet else 0 :]:
            raise InputError(f"{path}, line {number}, has several columns.", _NAME_FORMS)
        names.append(" ".join(name.split()))
    return tuple(names)


def _class_name(path: Path, key: object, value: object) -> str:
    if (
        isinstance(value, bool)
        or not isinstance(value, str | int | float)
        or not str(value).strip()
    ):
        raise InputError(
            f"{path} has {excerpt(json.dumps(value))} for {key!r}.",
            "Put a class name or a number there.",
        )
    return str(value).strip()


def _parse_json(path: Path, text: str) -> object:
    return parse_json(path, text, make_object=partial(_without_conflicts, source=str(path)))


def _without_conflicts(pairs: Iterable[tuple[str, _Value]], source: str) -> dict[str, _Value]:
    result: dict[str, _Value] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise InputError(f"{source} gives {key!r} two different values.", "Keep one of them.")
        result[key] = value
    return result
