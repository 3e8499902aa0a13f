"""Scoring an engine's candidates against float, through the engine that will run each."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from toolkit.agreement.recording import Recorded
from toolkit.backends import default_backend
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.deploy.executors import Executor
from toolkit.evaluation.dataset import Dataset
from toolkit.evaluation.runs import Run, record_run
from toolkit.evaluation.scoring import labels_in
from toolkit.results.records import Score
from toolkit.tasks import Answer, task_of
from toolkit.tuning.gate import MARGIN, Gate, score
from toolkit.tuning.trials import Trial


@dataclass
class EngineScorer:
    """Only `confirm` runs a candidate on the rows to confirm on."""

    base: Bundle
    executor: Executor
    examples: Examples
    search_rows: Sequence[int]
    confirm_rows: Sequence[int]
    gate: Gate
    _floats: dict[tuple[int, ...], Recorded] = field(default_factory=dict)

    def seconds_for_each(self) -> float:
        """Estimate what float takes for a sample, from a run on one and a run on several."""
        seconds, count = [], min(self.base_batch + 1, len(self.search_rows))
        for rows in (self.search_rows[:1], self.search_rows[:count]):
            began = time.monotonic()
            self._record(self.base, rows, None)
            seconds.append(time.monotonic() - began)
        return max((seconds[1] - seconds[0]) / max(count - 1, 1), 0.005)

    @property
    def base_batch(self) -> int:
        """Windows of text are scored one at a time, and other inputs in batches side by side."""
        task = task_of(self.base)
        return 3 if task.metrics[0] == "perplexity" else 2 * task.batch_size

    def float_answers(self) -> Sequence[Answer]:
        return self._float(self.search_rows).answers

    def search(self, trial: Trial) -> bool:
        """Score a candidate on the rows to search on, and return whether it may be chosen."""
        trial.search = found = self._score(trial, self.search_rows)
        lost, limit = found.drop.value, self.gate.max_drop
        if not lost <= limit:
            trial.refusal = f"It lost {lost:.2f} in the search, and the limit is {limit:g}."
        elif not self.gate.has_margin(found):
            trial.refusal = (
                f"It lost {lost:.2f} in the search, which is over {MARGIN:.0%} of the limit, and "
                "the samples are too few to show that it stays within that."
            )
        return trial.refusal is None

    def confirm(self, trial: Trial) -> bool:
        """Score a candidate on the unseen rows, and return whether it passes the gate."""
        trial.confirmed = trial.confirmed or self._score(trial, self.confirm_rows)
        if not (lost := self.gate.gated_drop(trial.confirmed)) <= self.gate.max_drop:
            verb = "may lose" if self.gate.strict else "lost"
            trial.refusal = (
                f"It {verb} {lost:.2f} on the unseen samples, and the limit is "
                f"{self.gate.max_drop:g}."
            )
        return trial.refusal is None

    def _float(self, rows: Sequence[int]) -> Recorded:
        if (key := tuple(rows)) not in self._floats:
            self._floats[key] = self._record(self.base, rows, None)
        return self._floats[key]

    def _score(self, trial: Trial, rows: Sequence[int]) -> Score:
        assert trial.bundle
        floats = self._float(rows)
        ours = floats if trial.bundle is self.base else self._record(trial.bundle, rows, floats)
        task, examples = task_of(self.base), self.examples.take(rows)
        labels = labels_in(task, examples, None) if examples.labels else None
        found = score(task, ours, floats, labels)
        # How many words change says little of the drop here, so that is taken as it was measured.
        return replace(found, predicted_drop=found.drop.value)

    def _record(self, bundle: Bundle, rows: Sequence[int], floats: Recorded | None) -> Recorded:
        run = Run(bundle, default_backend(bundle.info.format))
        data = Dataset([self.examples.take(rows)])
        return record_run(run, self.executor, data, None, floats.answers if floats else ())
