"""The limit on how much accuracy or agreement a changed model may lose."""

import math

from toolkit.errors import InputError


def check_max_drop(max_drop: float | None) -> None:
    """Refuse a --max-drop that is negative, infinite or not a number."""
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop cannot be {max_drop}.", "Give it in points, from 0 up.")
