"""Reading a TOML or JSON file into a record, with errors that give the line and the next step."""

import json
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError

from toolkit.bundle import Record
from toolkit.data.text_files import read_text
from toolkit.errors import InputError, first_words, suggest

Place = Sequence[str | int]
Parse = Callable[[str], Any]

_MARK = "_marked_"
# The places in a file that are tried to find the line of a key.
_MAX_TRIES = 200


class StrictRecord(Record):
    """A record of a file that people read, in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, regex_engine="python-re"
    )


class KeyFault(ValueError):
    """A validator raises this for a fault that it blames on one key of its record."""

    def __init__(self, key: str, cause: str, hint: str) -> None:
        super().__init__(cause)
        self.key, self.hint = key, hint


R = TypeVar("R", bound=StrictRecord)


def read_document(path: Path, record: type[R], parse: Parse, max_bytes: int, remedy: str) -> R:
    """Read and validate a file. `remedy` is the next step for a fault that has no better one."""
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes.", remedy)
    text = read_text(path)
    try:
        document = parse(text)
        as_json = json.dumps(document, default=str)
    except (ValueError, RecursionError) as error:
        kind = "TOML" if parse is tomllib.loads else "JSON"
        cause = "it is nested too deeply" if type(error) is RecursionError else first_words(error)
        raise InputError(f"{path} is not valid {kind}: {cause}.", remedy) from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > (known := schema_version(record)):
        raise InputError(
            f"{path} has format version {version}; this toolkit reads up to {known}.",
            "Upgrade toolkit.",
        )
    try:
        return record.model_validate_json(as_json, strict=True)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, which says less.
        problem = min(error.errors(), key=lambda own: own["type"] != "extra_forbidden")
    place, cause, hint = _explained(problem, record.model_json_schema())
    line = line_of(place, text, parse)
    raise InputError(f"{path}{f', line {line}' if line else ''}: {cause}", hint or remedy)


def schema_version(record: type[StrictRecord]) -> int:
    return int(record.model_fields["format_version"].default)


def _explained(problem: Mapping[str, Any], schema: dict[str, Any]) -> tuple[Place, str, str]:
    """Return where a problem is, its cause, and the next step if there is a particular one."""
    place = [part for part in problem["loc"] if part != "[key]"]
    *parents, key = place or [""]
    table = f"in {_dotted(parents)}" if parents else "at the top level"
    fault = problem.get("ctx", {}).get("error")
    if isinstance(fault, KeyFault):
        return [*place, fault.key], str(fault), fault.hint
    if problem["type"] == "extra_forbidden":
        hint = suggest(str(key), _schema_at(parents, schema).get("properties", ()))
        if parents and key in schema["properties"]:
            hint = "It belongs at the top of the file, above the first table."
        return place, f"there is no key {key!r} {table}.", hint
    if problem["type"] == "missing":
        return parents, f"the key {key!r} is missing {table}.", ""
    own, value = _schema_at(place, schema), problem["input"]
    if "enum" in own and isinstance(value, str):
        return place, f"{_dotted(place)} cannot be {value!r}.", suggest(value, own["enum"])
    shown = json.dumps(value, default=str, ensure_ascii=False)
    shown = shown if len(shown) <= 60 else f"{shown[:57]}..."
    wanted = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    wanted = wanted.replace("an object", "a table").replace("a valid array", "a list in brackets")
    return place, f"{_dotted(place) or 'the file'} cannot be {shown}: {wanted}.", ""


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))


def _schema_at(place: Place, schema: dict[str, Any]) -> dict[str, Any]:
    def resolved(part: Any) -> dict[str, Any]:
        part = part.get("anyOf", [part])[0] if isinstance(part, dict) else {}
        return dict(schema["$defs"][part["$ref"].rpartition("/")[2]] if "$ref" in part else part)

    found = schema
    for key in place:
        others = found.get("items") or found.get("additionalProperties")
        found = resolved(found.get("properties", {}).get(key, others))
    return found


def line_of(place: Place, text: str, parse: Parse) -> int | None:
    """Return the line of the last key in `place` that the file has.

    Neither parser keeps positions. So each occurrence of the key's name is changed in turn, until
    the parser shows the changed name in that place.
    """
    if not place:
        return None
    *parents, key = place
    found = (
        re.finditer(rf"(?<![\w-]){re.escape(key)}(?![\w-])", text) if isinstance(key, str) else ()
    )
    for match in islice(found, _MAX_TRIES):
        try:
            table = parse(text[: match.end()] + _MARK + text[match.end() :])
            for parent in parents:
                table = table[parent]
            if f"{key}{_MARK}" in table:
                return text.count("\n", 0, match.start()) + 1
        except (ValueError, LookupError, TypeError):
            continue
    return line_of(parents, text, parse)
