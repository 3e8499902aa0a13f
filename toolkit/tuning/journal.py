"""Finished pieces of work, kept by what went into them, so that a run can be resumed."""

import json
from collections.abc import Callable
from contextlib import suppress

from toolkit.files import home, value_digest, write_atomically

FORMAT_VERSION = 1


def remembered(inputs: object, count: int, work: Callable[[], list[int]]) -> tuple[list[int], bool]:
    """`work`'s `count` numbers, and whether an earlier run had found them."""
    file = home() / "trials" / f"{value_digest([FORMAT_VERSION, inputs])[:32]}.json"
    with suppress(OSError, ValueError, RecursionError):
        found = json.loads(file.read_bytes())
        if isinstance(found, list) and [type(item) for item in found] == [int] * count:
            return found, True
    result = work()
    write_atomically(file, json.dumps(result))
    return result, False
