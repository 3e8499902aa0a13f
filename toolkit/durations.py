"""Times that are written with a unit, such as `30s`, in an option or in a project file."""

import re

DURATION = r"^([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+)\s*(ms|s|m|h|d)$"

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds_in(text: str) -> float | None:
    """Return the seconds that a text stands for, or None if it is not a duration."""
    match = re.fullmatch(DURATION, text)
    return float(match[1]) * _SECONDS[match[2]] if match else None
