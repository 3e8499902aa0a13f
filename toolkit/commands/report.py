"""`toolkit report`."""

import csv
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.benchmark.choices import as_list
from toolkit.errors import InputError
from toolkit.files import check_parents, write_atomically
from toolkit.inference.outputs import as_cell
from toolkit.rendering import render
from toolkit.reporting.findings import Findings, findings_of
from toolkit.reporting.tables import records_of, tables_of
from toolkit.results.saved import read_result

SUFFIXES = (".html", ".md", ".csv", ".png")


def write_report(results: Any | Sequence[Any], output: str | os.PathLike[str] | None = None) -> str:
    """From Results or their files. The suffix picks the form. Returns the summary, in Markdown."""
    path = None if output is None else Path(output)
    if path and (path.suffix.lower() not in SUFFIXES or path.is_dir()):
        raise InputError(
            f"A report cannot be written to {path}.",
            f"Give --output a file that ends in {', '.join(SUFFIXES)}.",
        )
    if not (sources := as_list(results)):
        raise InputError("There is no Result to report on.", "Save one with --json.")
    found = findings_of(list(map(read_result, sources)))
    if path:
        check_parents(path)
        if path.exists() and any(
            isinstance(s, str | os.PathLike) and path.samefile(s) for s in sources
        ):
            raise InputError(f"{path} is one of the Results.", "Give --output another name.")
        content = {".html": _page, ".md": _markdown, ".csv": _csv, ".png": _picture}[
            path.suffix.lower()
        ](found)
        write_atomically(
            path, content.encode(errors="replace") if isinstance(content, str) else content
        )
    return _markdown(found)


def _page(found: Findings) -> str | bytes:
    from toolkit.reporting.charts import as_svg, charts_of

    charts = [(chart, as_svg(chart)) for chart in charts_of(found)]
    return render("report.html", found=found, charts=charts, tables=list(tables_of(found)))


def _picture(found: Findings) -> str | bytes:
    from toolkit.reporting.charts import as_png

    return as_png(found)


def _csv(found: Findings) -> str | bytes:
    records, stream = records_of(found), io.StringIO()
    csv.writer(stream).writerows(
        [*map(list, records[:1]), *(map(as_cell, own.values()) for own in records)]
    )
    return stream.getvalue()


def _markdown(found: Findings) -> str:
    lines = [f"## {_plain(found.title)}", "", f"**{_plain(found.recommendation)}**"]
    for table in tables_of(found):
        rule = ["---" + ":" * (at >= table.text_columns) for at in range(len(table.headings))]
        rows = [
            list(map(_plain, table.headings)),
            rule,
            *(list(map(_plain, row)) for row in table.rows),
        ]
        lines += ["", f"### {table.title}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    commands = (f"    {' '.join(command.splitlines())}" for command in found.commands)
    return "\n".join([*lines, "", "### To reproduce", "", *commands, ""])


def _plain(text: str) -> str:
    """On one line, with nothing that would be markup, a link or a mention."""
    text = re.sub(r"[\\`*\[\]|~$!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[&<>@]|:(?=//)", lambda found: f"&#{ord(found[0])};", text)
