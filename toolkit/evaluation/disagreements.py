"""The rows of a table on which a converted estimator differs from its baseline, and why."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from toolkit.evaluation.dataset import Dataset
from toolkit.models.origin import Origin
from toolkit.results.records import Disagreement, EvalRow
from toolkit.tasks import Answer, Task

_TRACED_ROWS = 200


def with_disagreements(
    row: EvalRow,
    answers: Sequence[Answer],
    baseline: Sequence[Answer],
    task: Task,
    examples: Dataset,
    source: Origin | None,
) -> EvalRow:
    """List in `row` where an exact model differs. `source` is the model that both came from."""
    if task.has_variants:
        return row
    differs = ~task.agreement(answers, baseline).rows
    if not differs.any():
        return row

    shown, cases = task.display_answer, zip(examples.lines(), baseline, answers, strict=True)
    found = tuple(
        Disagreement(line, shown(theirs), shown(ours))
        for line, theirs, ours in compress(cases, differs)
    )
    traced = next(examples.take(np.flatnonzero(differs)[:_TRACED_ROWS]))
    step = source.step_at_fault(traced) if source else None
    return replace(row, disagreements=found, step_at_fault=step)
