"""The rows of a table on which a converted estimator differs from its baseline, and why."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from toolkit.data import Examples
from toolkit.models.origin import Origin
from toolkit.results.records import Disagreement, EvalRow
from toolkit.tasks import Answer, Task

_TRACED_ROWS = 200


def with_disagreements(
    row: EvalRow,
    answers: Sequence[Answer],
    baseline: Sequence[Answer],
    task: Task,
    examples: Examples,
    source: Origin | None,
) -> EvalRow:
    """List in `row` where an exact model differs. `source` is the model that both came from."""
    if task.has_variants:
        return row
    indices = np.flatnonzero(~task.agreement(answers, baseline).rows).tolist()
    if not indices:
        return row

    shown = task.display_answer
    lines = examples.lines or range(len(examples))
    found = tuple(
        Disagreement(lines[at], shown(baseline[at]), shown(answers[at])) for at in indices
    )
    step = source.step_at_fault(examples.take(indices[:_TRACED_ROWS])) if source else None
    return replace(row, disagreements=found, step_at_fault=step)
