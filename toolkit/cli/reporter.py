"""Progress on stderr: bars on a terminal, plain lines in a pipe."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import click

from toolkit.cli.output import printable
from toolkit.progress import reporting_to

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_HEARTBEAT_SECONDS = 10.0


@dataclass
class _Step:
    title: str
    total: float | None
    done: float = 0
    detail: str = ""
    started: float = field(default_factory=time.monotonic)

    def status(self) -> str:
        percent = f"{self.done / self.total:.0%}, " if self.total else ""
        detail = f" ({self.detail})" if self.detail else ""
        return f"  {self.title}: {percent}{time.monotonic() - self.started:.0f} s{detail}"


def _note_line(text: str, warning: bool) -> str:
    return printable(f"Warning: {text}" if warning else text)


class LineReporter:
    """Prints a line for each step, and another every few seconds so that a log is not silent."""

    def __init__(self) -> None:
        self._steps: dict[int, _Step] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._repeat_status, daemon=True).start()

    def _repeat_status(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            for step in list(self._steps.values())[-1:]:
                if time.monotonic() - step.started > _HEARTBEAT_SECONDS / 2:
                    self.note(step.status(), False)

    def note(self, text: str, warning: bool) -> None:
        click.echo(_note_line(text, warning), err=True)

    def begin(self, step: int, title: str, total: float | None) -> None:
        self._steps[step] = _Step(title, total)
        self.note(f"{title} ...", False)

    def update(self, step: int, advance: float, detail: str) -> None:
        self._steps[step].done += advance
        self._steps[step].detail = detail

    def end(self, step: int, ok: bool) -> None:
        del self._steps[step]

    def close(self) -> None:
        self._closed.set()


class BarReporter:
    """Draws live bars. A step that took a second or more leaves one line behind."""

    def __init__(self) -> None:
        self._bars: Progress | None = None
        self._tasks: dict[int, tuple[TaskID, _Step]] = {}

    def note(self, text: str, warning: bool) -> None:
        line = _note_line(text, warning)
        if self._bars:
            self._bars.console.print(line, markup=False, highlight=False, soft_wrap=True)
        else:
            click.echo(line, err=True)

    def begin(self, step: int, title: str, total: float | None) -> None:
        self._bars = self._bars or _start_bars()
        task = self._bars.add_task(printable(title), total=total, detail="")
        self._tasks[step] = task, _Step(title, total)

    def update(self, step: int, advance: float, detail: str) -> None:
        if self._bars:
            task = self._tasks[step][0]
            self._bars.update(task, advance=advance, detail=printable(detail)[:32])

    def end(self, step: int, ok: bool) -> None:
        task, record = self._tasks.pop(step)
        if self._bars:
            self._bars.remove_task(task)
        if not self._tasks:
            self.close()
        seconds = time.monotonic() - record.started
        if ok and seconds >= 1:
            self.note(f"{record.title}: {seconds:.0f} s", False)

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
            self._bars = None


def _start_bars() -> "Progress":
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=16),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[detail]}", style="dim", markup=False),
        console=Console(stderr=True),
        transient=True,
        # Drawing competes for the cores that are being timed.
        refresh_per_second=2,
        redirect_stdout=False,
    )
    bars.start()
    return bars


@contextmanager
def showing_progress() -> Iterator[None]:
    reporter: BarReporter | LineReporter = BarReporter() if sys.stderr.isatty() else LineReporter()
    with closing(reporter), reporting_to(reporter):
        yield
