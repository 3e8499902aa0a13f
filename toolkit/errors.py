"""Every error that a user is meant to read, and the exit code that goes with it."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from toolkit.home_folder import home

DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_SOURCE_LINE = r"(?<!\S)\S*/\S+\.(?:cc|cpp|h|hpp):\d+"
_ARGUMENTS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
# What runtimes say about their own source code, around the cause of an error.
_INTERNALS = "|".join(
    (
        # ONNX Runtime: a status code, then a place with a C++ signature or a function's name.
        r"\[ONNXRuntimeError\] : \d+ : \w+ :",
        r"Non-zero status code returned(?= while)|Name:'' |Status Message:",
        rf"{_SOURCE_LINE} (?:[\w:<>,*&]+ ){{0,8}}?\w+::[^\s(]*(?:(?:::<lambda)?{_ARGUMENTS}>?)+"
        r"(?: const)?(?: \[with [^\]]*\])?",
        rf"{_SOURCE_LINE}(?::| \w+ )",
        # OpenVINO.
        rf"(?:Exception from|Check '[^\n]*' failed at) {_SOURCE_LINE}:",
        # PyTorch.
        r"\[enforce fail at \S+\]|Exception raised from .*",
        r"Traceback of TorchScript.*\n(?=[\w.]+: )",
        # TensorFlow, and any other Python traceback.
        r"defined at \(most recent call last\):|<stack traces unavailable>",
        r'^ *File "[^\n]*", line \d+[^\n]*(?:\n {4}(?! *File ")[^\n]*)*',
        r"\{\{function_node [^}]*\}\}|\[\[\{\{node [^}]*\}\}\]\]|\[Op:__inference\w*\]",
    )
)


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
    """Return the error for a full disk, with a hint that suits the disk that `place` is on."""
    if not place:
        return SystemFault(
            "The disk is full.", "Free some space. `df -h` shows which disk needs it."
        )
    from tempfile import gettempdir

    path = Path(str(place)).resolve()
    if path.is_relative_to(home().resolve()):
        hint = (
            "Free some space (`toolkit clean` empties the cache), or set TOOLKIT_HOME to a folder "
            "on a larger disk."
        )
    elif path == Path(gettempdir()).resolve():
        hint = "Free some space there, or set TMPDIR to a folder on a larger disk."
    else:
        hint = f"Free some space on the disk that holds {path.parent}, or write to another disk."
    return SystemFault(f"The disk is full (writing {place}).", hint)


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
    if error.errno in DISK_FULL_CODES:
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
    """Return the cause in a library's error message, on one line. `--debug` shows all of it."""
    text = re.sub(_INTERNALS, " ", _both_ends(str(error), 10_000), flags=re.DOTALL | re.MULTILINE)
    return _both_ends(" ".join(text.split()), 250) or type(error).__name__


def _both_ends(text: str, length: int) -> str:
    """Leave out the middle of a long text. Some libraries put the cause first, and some last."""
    return text if len(text) <= 2 * length else f"{text[:length]} ... {text[-length:]}"


def chain_of(error: BaseException) -> list[BaseException]:
    """Return an error and those that led to it, including any that `from None` hides."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain


def full_traceback(error: BaseException) -> str:
    """Return what `--debug` shows, which includes the whole message of a library's error."""
    import traceback

    for link in chain_of(error):
        link.__suppress_context__ = False
    return "".join(traceback.format_exception(error))


def flag_for(option: str) -> str:
    """Return the command-line flag of a keyword argument."""
    return "--" + option.replace("_", "-")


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
