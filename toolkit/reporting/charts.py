"""The report's charts, on Matplotlib. Each is drawn only if the Results have what it shows."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from toolkit.reporting.findings import Findings
from toolkit.reporting.points import Point, by_workload
from toolkit.results.statistics import Estimate

# A report has the first few of each kind; its tables have all the rows.
MAX_CHARTS_A_KIND, MAX_SERIES = 3, 12

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
# There is one more marker than colours, so that the same pair recurs only after 56 series.
_MARKERS = "osD^vPX<"
_WIDTH = 8.0
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "font.size": 9.5,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "toolkit",
    "text.parse_math": False,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.6g}")

# The colour and marker of each label, so that a row styles the same in every chart.
Styles = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    height_inches: float
    draw: Callable[[Any], None]
    # Whether it adds anything to the other charts.
    is_needed: bool = True


def charts_of(found: Findings) -> Iterator[Chart]:
    """Yield the charts for each model and size. Two of the kinds show only its first batch size."""
    styles = _styles(found.points)
    by_size: dict[tuple[str, str], list[Point]] = {}
    for workload, points in by_workload(found.points).items():
        by_size.setdefault((workload.model, workload.size), points)
    groups = by_size.values()

    for points in [own for own in groups if any(p.drop for p in own)][:MAX_CHARTS_A_KIND]:
        title = f"Speed against accuracy: {points[0].workload}"
        caption = (
            "Up and to the left is better. The line joins the frontier. Bars are 95% intervals."
        )
        if not all(point.drop for point in points):
            caption += " Rows with no measured accuracy are left out."
        yield Chart(title, caption, 3.6, partial(_draw_frontier, points, styles))

    for first in [own[0] for own in groups if not own[0].candidate][:MAX_CHARTS_A_KIND]:
        points = [p for p in found.points if p.workload[:2] == first.workload[:2] and p.row.speedup]
        if points:
            title = f"Speed-up by batch size: {first.workload._replace(batch='')}"
            caption = "Against the first row at each batch size. Bars are 95% intervals."
            is_needed = len(by_workload(points)) > 1 or not any(point.drop for point in points)
            yield Chart(title, caption, 3.2, partial(_draw_speedups, points, styles), is_needed)

    sampled = ([point for point in own if point.row.samples_ms][:MAX_SERIES] for own in groups)
    for points in list(filter(None, sampled))[:MAX_CHARTS_A_KIND]:
        title = f"Latency: {points[0].workload}"
        caption = "A box holds the middle half of the calls, and its whiskers reach from p1 to p99."
        height = 1 + 0.34 * len(points)
        yield Chart(title, caption, height, partial(_draw_latencies, points, styles))


def as_svg(chart: Chart) -> str:
    with _styled():
        figure = Figure((_WIDTH, chart.height_inches), layout="constrained")
        chart.draw(figure.subplots())
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(stream := io.StringIO(), format="svg", metadata=no_metadata)
    return "<svg" + stream.getvalue().partition("<svg")[2]


def as_png(found: Findings) -> bytes:
    """Draw the advice above the charts, two to a row, to fit a screen or a slide."""
    charts = [chart for chart in charts_of(found) if chart.is_needed]
    rows = [charts[at : at + 2] for at in range(0, len(charts), 2)]
    heading = textwrap.fill(f"{_shorten(found.advice, 700)} {_shorten(found.warning, 300)}", 130)
    heights = [max(chart.height_inches for chart in row) for row in rows]
    with _styled():
        size = 1.5 * _WIDTH, sum(heights) + 0.7 + 0.2 * heading.count("\n")
        figure = Figure(size, layout="constrained")
        figure.suptitle(heading, x=0.01, ha="left", fontsize=11)
        machines = "; ".join(machine.summary() for machine in found.machines)
        figure.supxlabel(_shorten(machines, 130), x=0.01, ha="left", fontsize=8, color="#555555")
        grid = figure.add_gridspec(len(rows) or 1, 2, height_ratios=heights or None)
        for at, row in enumerate(rows):
            for side, chart in enumerate(row):
                part = figure.add_subfigure(grid[at, side] if len(row) > 1 else grid[at, :])
                chart.draw(axes := part.subplots())
                axes.set_title(_shorten(chart.title, 55))
        figure.savefig(stream := io.BytesIO(), format="png", dpi=120, metadata={"Software": None})
    return stream.getvalue()


@contextmanager
def _styled() -> Iterator[None]:
    # Matplotlib warns of each letter that its font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def _shorten(text: str, most: int = 44) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _styles(points: Sequence[Point]) -> Styles:
    return {
        label: {
            "color": _COLOURS[at % len(_COLOURS)],
            "marker": _MARKERS[at % len(_MARKERS)],
            "capsize": 3,
        }
        for at, label in enumerate(dict.fromkeys(p.label for p in points))
    }


def _error_bars(own: Sequence[Estimate]) -> list[list[float]]:
    return [[max(i.value - i.low, 0) for i in own], [max(i.high - i.value, 0) for i in own]]


def _legend(axes: Any) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=8.5)


def _draw_frontier(points: Sequence[Point], styles: Styles, axes: Any) -> None:
    scored = (point for point in points if point.drop)
    ranked = sorted(scored, key=lambda point: (not point.on_frontier, -point.speed))[:MAX_SERIES]
    for point in ranked:
        assert point.drop
        face = {} if point.on_frontier else {"markerfacecolor": "white"}
        label = _shorten(point.label) + (" (frontier)" if point.on_frontier else "")
        axes.errorbar(
            point.drop.value,
            point.speed,
            xerr=_error_bars([point.drop]),
            label=f" {label}",
            linestyle="",
            markersize=8,
            **styles[point.label],
            **face,
        )
    edge = sorted((p.drop.value, p.speed) for p in ranked if p.on_frontier and p.drop)
    axes.plot(*zip(*edge, strict=True), color="#999999", linestyle="--", zorder=1)
    axes.set(xlabel="points of accuracy lost against float", ylabel="items a second")
    axes.set_ylim(0, 1.12 * max(p.speed for p in ranked))
    axes.set_xlim(min(axes.get_xlim()[0], -0.2), max(axes.get_xlim()[1], 1))
    axes.yaxis.set_major_formatter(_PLAIN)
    _legend(axes)


def _draw_speedups(points: Sequence[Point], styles: Styles, axes: Any) -> None:
    batches = sorted({p.row.batch for p in points})
    labels = list(dict.fromkeys(p.label for p in points))[:MAX_SERIES]
    for at, label in enumerate(labels):
        own = {
            batches.index(p.row.batch): p.row.speedup
            for p in points
            if p.label == label and p.row.speedup
        }
        places, ratios = sorted(own), [own[place] for place in sorted(own)]
        # The series are set side by side, so that no error bar hides another.
        shift = (at - (len(labels) - 1) / 2) * (0.5 if len(batches) == 1 else 0.15) / len(labels)
        axes.errorbar(
            [p + shift for p in places],
            [r.value for r in ratios],
            _error_bars(ratios),
            label=f" {_shorten(label)}",
            **styles[label],
        )
    values = [p.row.speedup.value for p in points if p.row.speedup]
    if min(values) > 0 and max(values) > 12 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0)
    axes.set_xticks(range(len(batches)), [f"{own:,}" for own in batches])
    axes.set(xlabel="batch size", ylabel="speed-up", xlim=(-0.5, len(batches) - 0.5))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    _legend(axes)


def _draw_latencies(points: Sequence[Point], styles: Styles, axes: Any) -> None:
    samples = [p.row.samples_ms for p in points]
    shape = {
        "whis": (1, 99),
        "showfliers": False,
        "widths": 0.55,
        "medianprops": {"color": "black"},
    }
    drawn = axes.boxplot(samples, orientation="horizontal", patch_artist=True, **shape)
    for box, point in zip(drawn["boxes"], points, strict=True):
        colour = styles[point.label]["color"]
        box.set(facecolor=(colour, 0.45), edgecolor=colour)
    axes.set_yticks(range(1, len(points) + 1), [_shorten(p.label) for p in points])
    axes.invert_yaxis()
    least = list(map(min, samples))
    if min(least) > 0 and max(least) > 12 * min(least):
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0)
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.set_xlabel("milliseconds a call")
