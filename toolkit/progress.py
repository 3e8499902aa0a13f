"""Progress reports from long work. They go to the `toolkit` logger unless a Reporter is set."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, Protocol

_log = logging.getLogger("toolkit")
_step_ids = count()


class Reporter(Protocol):
    def note(self, text: str, warning: bool) -> None: ...
    def begin(self, step: int, title: str, total: float | None) -> None: ...
    def update(self, step: int, advance: float, detail: str) -> None: ...
    def end(self, step: int, ok: bool) -> None: ...


class Advance(Protocol):
    def __call__(self, amount: float = 1, detail: str = "") -> None: ...


class _LogReporter:
    def note(self, text: str, warning: bool) -> None:
        _log.log(logging.WARNING if warning else logging.INFO, "%s", text)

    def begin(self, step: int, title: str, total: float | None) -> None:
        _log.info("%s", title)

    def update(self, step: int, advance: float, detail: str) -> None:
        pass

    def end(self, step: int, ok: bool) -> None:
        pass


_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def current() -> Reporter:
    return _reporter.get() or _LogReporter()


class WarningKeeper:
    """A Reporter that keeps warnings, and passes everything else on to the current one."""

    def __init__(self) -> None:
        self._outer = current()
        self.begin, self.update, self.end = self._outer.begin, self._outer.update, self._outer.end
        self.kept: list[str] = []

    def note(self, text: str, warning: bool) -> None:
        if warning:
            self.kept.append(text)
        else:
            self._outer.note(text, warning)


@contextmanager
def reporting_to(reporter: Reporter | None) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def note(text: str) -> None:
    current().note(text, False)


def warn(text: str) -> None:
    current().note(text, True)


@contextmanager
def step(title: str, total: float | None = None) -> Iterator[Advance]:
    """Show one piece of work while it lasts. Yields a function that advances it."""
    reporter, step_id, ok = current(), next(_step_ids), False

    def advance(amount: float = 1, detail: str = "") -> None:
        reporter.update(step_id, amount, detail)

    reporter.begin(step_id, title, total)
    try:
        yield advance
        ok = True
    finally:
        reporter.end(step_id, ok)


@contextmanager
def relayed() -> Iterator[Callable[..., None]]:
    """Yield a function that forwards another process's Reporter calls to this one's."""
    reporter = current()
    open_steps: dict[int, int] = {}

    def relay(method: str, first: Any, *rest: Any) -> None:
        if method == "begin":
            open_steps[first] = next(_step_ids)
        if method != "note":
            first = open_steps.pop(first) if method == "end" else open_steps[first]
        getattr(reporter, method)(first, *rest)

    try:
        yield relay
    finally:
        for step_id in open_steps.values():
            reporter.end(step_id, False)
