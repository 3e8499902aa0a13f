"""The forms of a report. Matplotlib is imported only for those that have charts."""

import csv
import io
import re
from collections.abc import Callable

from toolkit.inference.outputs import as_cell
from toolkit.rendering import render
from toolkit.reporting.findings import Findings
from toolkit.reporting.tables import CSV_COLUMNS, records_of, tables_of


def as_markdown(found: Findings) -> str:
    lines = [f"## {_escape(found.title)}", "", f"**{_escape(found.recommendation)}**"]
    for table in tables_of(found):
        headings, *rows = (list(map(_escape, row)) for row in (table.headings, *table.rows))
        rule = ["---" if at < table.text_columns else "---:" for at in range(len(headings))]
        lines += ["", f"### {table.title}", ""]
        lines += [f"| {' | '.join(row)} |" for row in (headings, rule, *rows)]
    commands = (f"    {' '.join(command.splitlines())}" for command in found.commands)
    return "\n".join([*lines, "", "### To reproduce", "", *commands, ""])


def _escape(text: str) -> str:
    """Put text on one line, with nothing that would become markup, a link or a mention."""
    text = re.sub(r"[\\`*\[\]|~$!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[&<>@]|:(?=//)", lambda found: f"&#{ord(found[0])};", text)


def _as_html(found: Findings) -> str:
    from toolkit.reporting.charts import as_svg, charts_of

    charts = [(chart, as_svg(chart)) for chart in charts_of(found)]
    return render("report.html", found=found, charts=charts, tables=tables_of(found))


def _as_png(found: Findings) -> bytes:
    from toolkit.reporting.charts import as_png

    return as_png(found)


def _as_csv(found: Findings) -> str:
    rows = ([as_cell(record.get(name)) for name in CSV_COLUMNS] for record in records_of(found))
    csv.writer(stream := io.StringIO()).writerows([CSV_COLUMNS, *rows])
    return stream.getvalue()


FORMS_BY_SUFFIX: dict[str, Callable[[Findings], str | bytes]] = {
    ".html": _as_html,
    ".md": as_markdown,
    ".csv": _as_csv,
    ".png": _as_png,
}
