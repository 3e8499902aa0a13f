"""What commands print on stdout: one JSON document, or text and tables to read."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from toolkit.results.statistics import Estimate

_PIPE_WIDTH = 100


def list_marker(index: int) -> str:
    """Return the text that stands in a document for one of `print_json`'s long lists."""
    return f"\0list {index}\0"


def print_json(document: Mapping[str, Any], long_lists: Sequence[Iterable[Any]] = ()) -> None:
    """Print a document. The long lists are printed a part at a time, each on one line."""
    if "TOOLKIT_PACKED_RESULT" in os.environ:
        _print_for_a_log(document, long_lists)
        return
    # Jobs that an earlier toolkit starts are asked for their Result on one line.
    indent = None if "TOOLKIT_JSON_LINE" in os.environ else 2
    for piece in _json_pieces(document, long_lists, indent):
        click.echo(piece, nl=False)
    click.echo()


def _json_pieces(
    document: Mapping[str, Any], long_lists: Sequence[Iterable[Any]], indent: int | None
) -> Iterator[str]:
    from toolkit.files import strict_json

    text = strict_json({"schema": 1, **document}, indent)
    parts = re.split(r'"\\u0000list (\d+)\\u0000"', text) if long_lists else [text]
    for before, index in zip(parts[::2], parts[1::2], strict=False):
        yield f"{before}["
        items, comma = iter(long_lists[int(index)]), ""
        while some := list(islice(items, 2048)):
            yield comma + strict_json(some)[1:-1]
            comma = ", "
        yield "]"
    yield parts[-1]


def _print_for_a_log(document: Mapping[str, Any], long_lists: Sequence[Iterable[Any]]) -> None:
    """Print a Job's Result. If it would not fit the pod's log, its long lists are left empty."""
    from toolkit.errors import SystemFault
    from toolkit.execution.job_logs import pack

    lines = pack(_json_pieces(document, long_lists, None))
    if lines is None and long_lists:
        lines = pack(_json_pieces(document, [()] * len(long_lists), None))
    if lines is None:
        raise SystemFault("The Result is too large for a pod's log.", "Measure fewer settings.")
    for line in lines:
        click.echo(line)


def print_result_json(result: Any, long_lists: Sequence[Iterable[Any]] = ()) -> None:
    """Print a Result, and the command that made it without its API key or a URL's password."""
    words = sys.argv[1:]
    pairs = zip(["", *words], words, strict=False)
    safe_words = [
        word for before, word in pairs if before != "--api-key" and not word.startswith("--api-key")
    ]
    command = ["toolkit", *(re.sub(r"(?<=://)[^/@]+@", "", word) for word in safe_words)]
    print_json({**result.to_json(), "command": command}, long_lists)


def printable(text: str) -> str:
    """Escape the control characters in a text, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_text(text: str = "") -> None:
    """Print a paragraph, wrapped between words only, so that paths stay whole."""
    import textwrap

    for line in printable(text).split("\n"):
        click.echo(
            textwrap.fill(line, line_width(), break_long_words=False, break_on_hyphens=False)
        )


def print_fields(fields: Iterable[tuple[str, str]]) -> None:
    """Print names and values in two columns."""
    import textwrap

    pairs = list(fields)
    indent = max(len(name) for name, _ in pairs) + 2
    for name, value in pairs:
        lines = textwrap.wrap(
            printable(value), line_width() - indent, break_long_words=False, break_on_hyphens=False
        )
        click.echo(click.style(name.ljust(indent), bold=True) + f"\n{' ' * indent}".join(lines))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int | None = None
) -> None:
    """Print a table. Columns after the first `text_columns` hold numbers and align right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, header in enumerate(headers):
        number = text_columns is not None and index >= text_columns
        table.add_column(
            Text(header), justify="right" if number else "left", no_wrap=number, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=line_width(), highlight=False)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def table_width(rows: Sequence[Sequence[str]]) -> int:
    """Return how wide `print_table` would make these rows, if nothing had to wrap."""
    return sum(max(map(len, column)) + 2 for column in zip_longest(*rows, fillvalue="")) - 2


def human_size(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.{1 if size < 10 * factor else 0}f} {unit}"
    return f"{size:.0f} B"


def short_number(value: float) -> str:
    """Format a number with about three significant digits, and no exponent."""
    decimals = sum(value < limit for limit in (99.95, 9.995, 0.1, 0.01))
    return f"{value:.{decimals}f}"


def speedup_text(ratio: "Estimate") -> str:
    value, low, high = map(short_number, (ratio.value, ratio.low, ratio.high))
    return f"{value}x" if ratio.low == ratio.high else f"{value}x ({low}-{high})"


def line_width() -> int:
    import shutil

    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else _PIPE_WIDTH
