"""A cache of finished work, keyed by its inputs, so that a run can be resumed."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolkit.files import home, value_digest, write_atomically

FORMAT_VERSION = 5


def cached(inputs: object, work: Callable[[], list[Any]]) -> tuple[list[Any], bool]:
    """Return the result of `work`, and whether it came from the cache."""
    file = home() / "trials" / f"{value_digest([FORMAT_VERSION, inputs])[:32]}.json"
    with suppress(OSError, ValueError, TypeError, RecursionError):
        checksum, found = json.loads(file.read_bytes())
        if checksum == value_digest(found):
            return found, True
    result = work()
    write_atomically(file, json.dumps([value_digest(result), result]))
    return result, False
