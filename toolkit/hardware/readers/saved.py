"""The file that `toolkit detect --save` writes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.errors import InputError
from toolkit.hardware.machine import Machine

FORMAT_VERSION = 1


def save_machine(machine: Machine, path: str | os.PathLike[str]) -> None:
    from toolkit.files import write_atomically

    destination = Path(os.path.realpath(path))
    # An atomic write would put the file in place of a folder or a device.
    if destination.exists() and not destination.is_file():
        raise InputError(
            f"Cannot save to {path}: it is not a regular file.",
            "Give a file name, such as machine.json.",
        )
    document = {"format_version": FORMAT_VERSION, **machine.to_json()}
    write_atomically(destination, json.dumps(document, indent=2) + "\n")


def read_saved(document: Mapping[str, Any]) -> Machine:
    """Read what `--save` wrote, what `detect --json` printed, or a result that holds a machine."""
    for key in ("format_version", "schema"):
        version = document.get(key, FORMAT_VERSION)
        if type(version) is not int or version < 1:
            raise ValueError(f"its {key} is {version!r:.40}, not a version number")
        if version > FORMAT_VERSION:
            raise InputError(
                f"Its {key} is {version}, and this toolkit reads up to {FORMAT_VERSION}.",
                "Upgrade toolkit, or save the machine again with this version.",
            )
    inner = document.get("machine")
    return Machine.from_json(inner if isinstance(inner, dict) else document)
