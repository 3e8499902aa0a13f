"""Every error that a user is meant to read, and the exit code that goes with it."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class ToolkitError(Exception):
    """A failure with a cause (`message`) and a next step (`hint`)."""

    exit_code = 3

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()


class GateError(ToolkitError):
    """A measurement missed a limit that the user set."""

    exit_code = 1


class InputError(ToolkitError):
    """An argument, a model or a data file is at fault."""

    exit_code = 2


class Unsupported(InputError):
    """A backend cannot run a variant or a format, though nothing is wrong with either."""


class SystemFault(ToolkitError):
    """The environment is at fault: network, disk, packages or a crashed runtime."""

    exit_code = 3


def rebuilt(kind: str, message: str, hint: str) -> ToolkitError:
    """Recreate an error that crossed a process boundary, from the name of its class."""
    kinds = {own.__name__: own for own in (GateError, InputError, Unsupported)}
    return kinds.get(kind, SystemFault)(message, hint)


def disk_full(place: object = None) -> SystemFault:
    return SystemFault(
        f"The disk is full (writing {place})." if place else "The disk is full.",
        "Free some space (`toolkit clean` empties the cache), or set TOOLKIT_HOME to a folder "
        "on a larger disk.",
    )


def out_of_memory() -> SystemFault:
    return SystemFault("Out of memory.", "Use a smaller batch, or allow more memory.")


def explain(error: BaseException) -> ToolkitError | None:
    """Return the readable form of an error, or None if it looks like a bug in toolkit."""
    if isinstance(error, ToolkitError):
        return error
    if isinstance(error, MemoryError):
        return out_of_memory()
    if not isinstance(error, OSError) or error.errno is None:
        return None
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return disk_full(error.filename)
    place = f": {error.filename}" if error.filename else ""
    return SystemFault(
        f"{error.strerror}{place}.",
        "Check the path and its permissions. TOOLKIT_HOME sets where toolkit keeps its state.",
    )


def unexpected(error: BaseException) -> ToolkitError:
    """Return the readable form of any error, including a bug."""
    return explain(error) or SystemFault(
        f"Unexpected {type(error).__name__}: {first_words(error)}",
        "Run the command again with --debug to see where.",
    )


def first_words(error: BaseException) -> str:
    """Return the start of a library's error message, on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:400]} ..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the nearest of `choices`, or else lists them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.55)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    names = list(by_folded.values())
    return f"Choose from: {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
