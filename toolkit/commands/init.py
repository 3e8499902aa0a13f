"""`toolkit init`, which writes a commented project file."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from toolkit.data import Columns
from toolkit.errors import InputError, flag_for
from toolkit.files import check_parents, staged
from toolkit.models.resolve import check_name
from toolkit.models.sources.manifests import entry_named
from toolkit.models.spec import ModelSpec
from toolkit.projects.inputs import PATH_KEYS, description_files
from toolkit.projects.plans import targets_of
from toolkit.projects.project_file import PROJECT_FILE, Project, read_project_file
from toolkit.rendering import render

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# The keys that every model's table shows, each with an example and its meaning.
_SHOWN_KEYS = (
    ("source", '"resnet50"', "A zoo name, a Hugging Face id, or a path."),
    ("data", '"data/"', "Typical inputs, best with labels. With none, the model stays as it is."),
    ("calibration", '"train/"', "Unlabelled inputs to calibrate on. Default: a third of the data."),
    ("max_drop", "1.0", "The accuracy budget: the points that may be lost on the data."),
    ("goal", '"latency"', "What to tune for: latency or throughput."),
    ("budget", '"15m"', "The most time that the search may take."),
    ("variant", '"int8"', "Make this variant and gate it, with no search, goal or budget."),
)


def init(
    models: Names,
    *,
    output: str | os.PathLike[str] = PROJECT_FILE,
    target: Names = (),
    tags: str | Sequence[str] = (),
    force: bool = False,
    columns: Columns | None = None,
    **keys: Any,
) -> Path:
    """Write a project file for these models, and return its path. It downloads nothing.

    `keys` are further keys for every model, such as `data` and `max_drop`. Paths among them are
    from the current folder. With `tags`, the project has an image.
    """
    path = Path(output).absolute()
    path = path / PROJECT_FILE if path.is_dir() or not path.suffix else path
    if path.suffix != ".toml":
        raise InputError(f"{output} is not a name for a project file.", "End it in .toml.")
    if os.path.lexists(path) and not force:
        raise InputError(f"{path} already exists.", "Edit it, or add --force to replace it.")
    if not (sources := _texts(models)):
        raise InputError("No MODEL was given.", "Name one or more, such as resnet50.")
    check_parents(path)
    given = _relocated(_given_keys(keys, columns or Columns()), path.parent)
    tables: dict[str, dict[str, Any]] = {}
    for source in dict.fromkeys(sources):
        is_local = not entry_named(source) and os.path.exists(source)  # noqa: PTH110
        if not is_local:
            check_name(source)
        written = _from_folder(source, path.parent) if is_local else source
        # A file that has a zoo model's name must not be taken for that.
        written = f"./{written}" if is_local and entry_named(written) else written
        tables[_unused_name(source, is_local, tables)] = {"source": written, **given}
    captures = [
        _from_folder(own, path.parent) if os.path.lexists(own) else own for own in _texts(target)
    ]
    shown = [key for key, *_ in _SHOWN_KEYS]
    text = render(
        "toolkit.toml",
        keys=_SHOWN_KEYS,
        targets=captures and _toml(captures),
        tags=tags and _toml(_texts(tags)),
        models=[
            {
                "name": name if "." not in name else _toml(name),
                "given": {key: _toml(value) for key, value in table.items()},
                "others": {key: _toml(value) for key, value in table.items() if key not in shown},
            }
            for name, table in tables.items()
        ],
    )
    with staged(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
        _check(temporary, path)
    return path


def _texts(names: Names) -> list[str]:
    return [os.fspath(own) for own in ([names] if isinstance(names, str | os.PathLike) else names)]


def _given_keys(keys: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    defaults = {own.name: getattr(ModelSpec(), own.name) for own in fields(ModelSpec)}
    named = {f"{name}_column": getattr(columns, name) for name in ("text", "text_pair", "label")}
    named |= {"sheet": columns.sheet, "header": columns.header}
    named["skip_bad_rows"] = columns.skip_bad_rows or None
    given = {k: v for k, v in {**named, **keys}.items() if v is not None and v != defaults.get(k)}
    for key in ("budget", "recover"):
        if isinstance(seconds := given.get(key), int | float):
            given[key] = f"{seconds / 60:g}m" if seconds % 60 == 0 else f"{seconds:g}s"
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}


def _relocated(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Rewrite the paths among the keys, so that they start from the project's folder."""
    files = {key: given[key] for key in PATH_KEYS if key in given} | description_files(given)
    for key, file in files.items():
        if not os.path.exists(file):  # noqa: PTH110
            raise InputError(f"There is no file or folder {file!r}.", f"Check {flag_for(key)}.")
    return given | {
        k: given[k].replace(file, _from_folder(file, folder), 1) for k, file in files.items()
    }


def _from_folder(path: str, folder: Path) -> str:
    """Return a path as the project has it. An absolute one outside the project stays so."""
    if Path(path).is_absolute() and not Path(path).is_relative_to(folder):
        return path
    return os.path.relpath(path, folder)


def _unused_name(source: str, is_local: bool, taken: Mapping[str, object]) -> str:
    path = Path(source).resolve() if is_local else Path(source)
    stem = path.stem if is_local and path.is_file() else path.name
    name = re.sub(r"[^\w.-]+", "-", stem, flags=re.ASCII).strip(".-")[:120] or "model"
    numbered = (f"{name}-{number}" for number in range(2, len(taken) + 2))
    return next(own for own in (name, *numbered) if own not in taken)


def _toml(value: Any) -> str:
    """Write a value as TOML, whose texts, numbers and lists are written as JSON's are."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _check(written: Path, path: Path) -> None:
    """Refuse a file that `apply` would, in the words that it would use."""
    try:
        project = Project(path, read_project_file(written))
        targets_of(project)
    except InputError as error:
        message = re.sub(r"^.*?(\.partial|\.toml)(, line \d+)?: ", "", error.message)
        raise InputError(f"{path.name} was not written: {message}", error.hint) from None
