"""Reporting as Python callers expect it: by tqdm, the `warnings` module and ValueError."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from toolkit import progress
from toolkit.errors import InputError
from toolkit.files import PACKAGE


class CallError(InputError, ValueError):
    """An InputError that code written for transformers can catch as a ValueError."""


@contextmanager
def as_value_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise CallError(error.message, error.hint) from error.__cause__


@contextmanager
def warning_the_caller() -> Iterator[None]:
    with progress.reporting_to(warner := progress.WarningKeeper()), as_value_errors():
        yield
    for text in warner.kept:
        warnings.warn(text, stacklevel=_callers_depth())


def _callers_depth() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith((str(PACKAGE), contextlib.__file__)):
        frame, depth = frame.f_back, depth + 1
    return depth


@contextmanager
def bar(is_shown: bool) -> Iterator[Any]:
    """Yield a progress bar that counts rows on stderr, or None if it is not to be shown."""
    if not is_shown:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(unit=" rows") as shown:
        yield shown


def advancing(shown: Any) -> progress.Advance | None:
    """Return a function that advances a bar. It takes fractions, as an input may span batches."""
    if shown is None:
        return None
    done = 0.0

    def advance(amount: float = 1, detail: str = "") -> None:
        nonlocal done
        done += amount
        shown.update(round(done) - shown.n)

    return advance
