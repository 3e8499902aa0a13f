"""A time by which every job must have ended."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """Not a ToolkitError: whoever set the deadline catches it, and nothing in between may."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Waiting for a worker past this ends the worker, and raises OutOfTime."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()
