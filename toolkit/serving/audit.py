"""A worker's count of a cascade's stages, and its audit of early answers against the last one."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import BoundedSemaphore
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Session, Tensors
from toolkit.backends.cascade import STAGE_OUTPUT
from toolkit.backends.early_answers import gives_probabilities, to_logits
from toolkit.data import Examples
from toolkit.inference.model import Model
from toolkit.processors.runner import BatchRunner
from toolkit.tasks import Prediction, task_of

# If so many audits are waiting, further ones are left out, so that their memory is bounded.
_MAX_WAITING = 256


class Auditor:
    """Audits run in a thread of their own, so no request waits for one."""

    def __init__(self, model: Model, share: float, report: Callable[[bool], None]) -> None:
        """`report` is told, from that thread, whether the last stage disagreed with an answer."""
        self._info, self._share, self._report = model.bundle.info, share, report
        assert self._info.cascade
        self._names, self._counts = self._info.cascade.stage_names, list[int]()
        self._task = task_of(model.bundle.last_stage())
        self._last: Session = model.task_session
        if not self._info.cascade.options:
            self._last = SimpleNamespace(infer=model.task_session.infer_by_last_stage)
        self._thread, self._room = ThreadPoolExecutor(1), BoundedSemaphore(_MAX_WAITING)
        self.take_counts()

    def take_counts(self) -> list[int]:
        """Return how many rows each stage has answered since the last call."""
        counts, self._counts = self._counts, [0] * len(self._names)
        return counts

    def note_tensors(self, inputs: Tensors, outputs: Tensors) -> None:
        for row, stage in enumerate(outputs.get(STAGE_OUTPUT, ())):
            if self._is_audited(stage):
                # The inputs are in shared memory, which the next batch overwrites.
                copy = {name: value[row : row + 1].copy() for name, value in inputs.items()}
                answer = self._best_class(outputs[self._info.main_output.name][row : row + 1])
                self._audit(partial(self._class_of_tensors, copy), answer)

    def note_predictions(self, examples: Examples, predictions: Sequence[Prediction]) -> None:
        for row, prediction in enumerate(predictions):
            if self._is_audited(self._names.index(prediction["stage"])):
                one = examples.take([row])
                self._audit(partial(self._class_of_example, one), prediction["index"])

    def _is_audited(self, stage: int) -> bool:
        self._counts[stage] += 1
        is_drawn = stage < len(self._names) - 1 and random.random() < self._share
        return is_drawn and self._room.acquire(blocking=False)

    def _audit(self, last_answer: Callable[[], int], answer: int) -> None:
        done = self._thread.submit(lambda: self._report(last_answer() != answer))
        done.add_done_callback(lambda _: self._room.release())

    def _class_of_tensors(self, inputs: Tensors) -> int:
        return self._best_class(self._last.infer(inputs)[self._info.main_output.name])

    def _class_of_example(self, example: Examples) -> int:
        runner = BatchRunner(self._task.info, self._last)
        return int(self._task.predict(runner, example)[0]["index"])

    def _best_class(self, output: NDArray[Any]) -> int:
        return int(to_logits(output, gives_probabilities(self._info)).argmax())
