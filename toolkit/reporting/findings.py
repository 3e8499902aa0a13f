"""What several Results say together. Every form of report is made from these findings."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.errors import flag_for
from toolkit.hardware import Machine
from toolkit.reporting.advice import advise
from toolkit.reporting.points import Point, points_in
from toolkit.results.records import EvalResult, EvalRow
from toolkit.results.saved import Row, Saved

_MODELS_IN_TITLE = 4
# The options of each command that can be read off its rows.
_ROW_OPTIONS = {
    "bench": ("backend", "variant", "batch", "seq_len", "features"),
    "eval": ("backend", "variant"),
    "tune": (),
}


@dataclass(frozen=True)
class Findings:
    title: str
    advice: str
    # Why some of the figures should not be trusted. It is empty if all can be.
    warning: str
    points: Sequence[Point]
    scores: Sequence[EvalRow]
    failures: Sequence[Row]
    machines: Sequence[Machine]
    commands: Sequence[str]

    @property
    def recommendation(self) -> str:
        """The text that heads every form of report, so that no timing lacks its warning."""
        return f"{self.advice} {self.warning}".strip()


def findings_of(results: Sequence[Saved]) -> Findings:
    rows = [row for saved in results for row in saved.rows]
    scores = [row for row in rows if isinstance(row, EvalRow) and not math.isnan(row.value)]
    points = points_in(results, scores)
    machines = {own.summary(): own for saved in results for own in saved.machines.values()}
    models = list(dict.fromkeys(row.model for row in rows if row.model))
    if len(models) > _MODELS_IN_TITLE:
        models = [*models[:_MODELS_IN_TITLE], "..."]
    warnings = dict.fromkeys(
        text for saved in results for text in (saved.noise.warning(), saved.evidence_warning())
    )
    return Findings(
        title=", ".join(models) or "Results",
        advice=advise(results, points, scores),
        warning=" ".join(f"Warning: {text}" for text in warnings if text),
        points=points,
        scores=scores,
        failures=[row for row in rows if row.error],
        machines=list(machines.values()),
        commands=list(dict.fromkeys(shlex.join(s.command or _infer_command(s)) for s in results)),
    )


def _infer_command(saved: Saved) -> list[str]:
    """Work out from its rows the command for a Result that was made in Python."""
    rows = [row for row in saved.rows if row.model]
    words = ["toolkit", saved.kind, *dict.fromkeys(row.model for row in rows)]
    for name in _ROW_OPTIONS[saved.kind]:
        if values := dict.fromkeys(str(value) for row in rows if (value := getattr(row, name))):
            words += [flag_for(name), ",".join(values)]
    if isinstance(saved.result, EvalResult):
        words += ["--data", saved.result.data]
    return [*words, "--json"]
