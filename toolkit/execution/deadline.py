"""A time by which every job must have ended."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """The deadline passed. This is not a ToolkitError, so only the code that set it catches it."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Set a deadline. A wait for a worker that passes it ends the worker and raises OutOfTime."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()
