"""Reading the values of --labels and --label-map."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from toolkit import progress
from toolkit.data.formats.delimited import unquote, warn_of_titles
from toolkit.data.formats.headers import SEPARATORS
from toolkit.data.formats.json_files import parse_json
from toolkit.data.labels import WORDNET_ID
from toolkit.data.tables import name_key
from toolkit.data.text_files import excerpt, numbered_lines, read_text
from toolkit.errors import InputError

_Value = TypeVar("_Value")

_MAP_FORMS = "Write pairs such as neg=NEGATIVE,pos=1, or give the path of a JSON object."
_NAME_FORMS = (
    "Give one name a line, lines such as `3 cat`, `id,name` rows, a JSON list, or JSON with "
    "id2label or label2id."
)

# The usual names of a table's two columns, the preferred ones first.
_INDEX_KEYS = (
    *("index", "idx", "classindex", "labelindex", "id", "classid", "labelid", "categoryid"),
    *("number", "label", "class", ""),
)
_NAME_KEYS = (
    *("name", "displayname", "classname", "labelname", "categoryname", "signname", "labeltext"),
    *("label", "class", "category", "description"),
)
# pandas and spreadsheets may write the index 3 as 3.0.
_INDEX = r"(?P<index>[0-9]{1,9})(?:\.0)?"
_MARK = rf"(?P<mark>\s*[:={SEPARATORS}]\s*|[.)]?\s+(?:-\s+)?)"
_NUMBERED_FORMS = (
    re.compile(rf'"?{_INDEX}"?{_MARK}(?P<name>.+)'),
    re.compile(rf'(?P<name>.+?){_MARK}"?{_INDEX}"?'),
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
    """Read a model's class names, in the order of the indices if the file has any.

    A leading WordNet id stays part of its name.
    """
    text = read_text(path)
    if path.suffix.lower() == ".json" or re.match(r'\s*(\{|\[\s*["\[\]{\d])', text):
        return _names_from_json(path, _parse_json(path, text))
    lines = [line.strip() for line in text.rstrip().split("\n")]
    # A spreadsheet pads rows with separators.
    filled = dict(numbered_lines(line.rstrip(f"{SEPARATORS} ") for line in lines))
    numbered = _entries_below_header(path, filled) or _numbered_entries(path, filled)
    return _in_order(path, numbered) if numbered else _names_from_lines(path, lines)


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
        by_name = None if document.get("id2label") else document.get("label2id")
        for name, index in by_name.items() if isinstance(by_name, dict) else ():
            if not _is_index(index):
                raise InputError(
                    f"{path} gives {excerpt(name)} the index {excerpt(json.dumps(index))}.",
                    "Give each class in label2id a whole number, counting from 0.",
                )
        document = document.get("id2label") or document.get("label2id") or document
    if isinstance(document, list):
        return _in_order(path, [_list_entry(path, *own) for own in enumerate(document)])
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no class names.", _NAME_FORMS)
    keys_are_indices = all(map(_is_index, document))
    if all(map(_is_index, document.values())):
        # If both sides are numbers, the indices are the side that counts from 0.
        counted = set(map(str, range(len(document))))
        values_count = set(map(str, document.values())) == counted
        are_numbers = not any(isinstance(own, str) for own in document.values())
        if not keys_are_indices or (values_count and (are_numbers or set(document) != counted)):
            return _in_order(
                path, [(own, _class_name(path, own, k)) for k, own in document.items()]
            )
    return _in_order(path, [(key, _json_name(path, key, own)) for key, own in document.items()])


def _list_entry(path: Path, position: int, item: object) -> tuple[object, str]:
    """Return the index and the name of an item, which may be like {"id": 3, "name": "cat"}."""
    if isinstance(item, dict) and (found := _index_and_name(list(item))):
        index, name = (list(item.values())[at] for at in found)
        return index, _class_name(path, index, name)
    if isinstance(item, list) and sorted(map(_is_index, item)) == [False, True]:
        name, index = sorted(item, key=_is_index)
        return index, _class_name(path, index, name)
    return position, _json_name(path, position, item)


def _json_name(path: Path, key: object, value: object) -> str:
    if not _is_index(key):
        raise InputError(f"{path} has the key {excerpt(str(key))}, not a class index.", _NAME_FORMS)
    # Keras writes each class as [id, name].
    parts = value if isinstance(value, list) and len(value) == 2 else [value]
    return " ".join(_class_name(path, key, part) for part in parts)


def _is_index(value: object) -> bool:
    return re.fullmatch(_INDEX, str(value).strip()) is not None


def _in_order(path: Path, entries: Sequence[tuple[object, str]]) -> tuple[str, ...]:
    """Sort the names by their indices, which must count from 0."""
    if not entries:
        raise InputError(f"{path} holds no class names.", _NAME_FORMS)
    names: dict[int, str] = {}
    for index, name in entries:
        if not _is_index(index) or not name:
            raise InputError(
                f"{path} has the index {excerpt(str(index))} with the name {excerpt(name)}.",
                "Give each class a whole number and a name.",
            )
        if names.setdefault(number := int(float(str(index))), name) != name:
            raise InputError(
                f"{path} gives class {number} two names, {names[number]!r} and {name!r}.",
                "Keep one of them.",
            )
    if missing := [index for index in range(len(names)) if index not in names]:
        raise InputError(
            f"{path} has no name for class {missing[0]}.",
            "Number the classes from 0, with no gaps.",
        )
    return tuple(names[index] for index in range(len(names)))


def _index_and_name(header: Sequence[str]) -> tuple[int, int] | None:
    """Return the positions of the columns of indices and of names, if both have usual names."""
    keys = list(map(name_key, header))
    index = next((keys.index(key) for key in _INDEX_KEYS if key in keys), None)
    names = (keys.index(key) for key in _NAME_KEYS if key in keys)
    name = next((at for at in names if at != index), None)
    return None if index is None or name is None else (index, name)


def _entries_below_header(path: Path, lines: Mapping[int, str]) -> list[tuple[object, str]]:
    texts = [text[: csv.field_size_limit()] for text in lines.values()]
    for start, separator in ((at, mark) for at in range(len(texts))[:5] for mark in SEPARATORS):
        split = partial(csv.reader, delimiter=separator, skipinitialspace=True)
        header = next(split([texts[start]]))
        if found := _index_and_name(header):
            rows = [next(split([text])) for text in texts[start + 1 :]]
            if not rows:
                raise InputError(f"{path} has no class names below its header.", _NAME_FORMS)
            # The last column may hold separators without quotes, as ImageNet's names do.
            last = len(header) - 1
            rows = [[*(row + [""] * last)[:last], f"{separator} ".join(row[last:])] for row in rows]
            # Either of `label` and `class` may hold the indices.
            index, name = (
                found if all(_is_index(row[found[0]]) for row in rows[:1]) else found[::-1]
            )
            warn_of_titles(path, texts[:start])
            return [(row[index], " ".join(row[name].split())) for row in rows]
    return []


def _numbered_entries(path: Path, lines: Mapping[int, str]) -> list[tuple[object, str]]:
    """Read lines such as `3 cat` or `cat,3`. Return nothing if the numbers belong to the names."""
    for form in _NUMBERED_FORMS:
        found = {number: own for number, line in lines.items() if (own := form.fullmatch(line))}
        others = [number for number in lines if number not in found]
        if len(found) <= len(others) or not _are_indices(path, list(found.values()), not others):
            continue
        if odd := [number for number in others if number > min(found)]:
            raise InputError(
                f"{path}, line {odd[0]}, has no index, unlike the lines above: "
                f"{excerpt(lines[odd[0]])}.",
                "Give it its class's index, or delete it.",
            )
        warn_of_titles(path, [lines[number] for number in others])
        for number, own in found.items():
            _check_one_column(path, number, own["name"])
        return [(own["index"], " ".join(unquote(own["name"]).split())) for own in found.values()]
    return []


def _are_indices(path: Path, lines: Sequence[re.Match[str]], is_whole_file: bool) -> bool:
    """Tell `1 cat` from `1 star`, `30 km/h` and `Boeing 737`."""
    numbers = [int(line["index"]) for line in lines]
    if all(line["mark"].strip(" ") not in ("", "-") for line in lines):
        return is_whole_file or 0 in numbers
    if len({line["name"].removesuffix("s") for line in lines}) == 1:
        return False
    counts_from_1 = sorted(numbers) == list(range(1, len(numbers) + 1))
    if counts_from_1 and numbers == sorted(numbers):
        progress.warn(
            f"The numbers in {path} start at 1, so they are read as part of the names, and "
            f"{excerpt(lines[0].string)} is class 0. If they are indices, count from 0."
        )
        return False
    return 0 in numbers or (counts_from_1 and is_whole_file)


def _check_one_column(path: Path, number: int, name: str) -> None:
    wordnet = WORDNET_ID.match(name)
    if "\t" in name[wordnet.end() if wordnet else 0 :]:
        raise InputError(f"{path}, line {number}, has several columns.", _NAME_FORMS)


def _names_from_lines(path: Path, lines: Sequence[str]) -> tuple[str, ...]:
    names = []
    for number, line in enumerate(lines, 1):
        name = unquote(line)
        if not name:
            # Skipping it would shift every later class if it stands for one with no name.
            raise InputError(
                f"{path}, line {number}, is empty.", "Delete the line, or give its class a name."
            )
        _check_one_column(path, number, name)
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
