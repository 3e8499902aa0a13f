"""The classes that the user's data has. An early stage may answer only with those."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from toolkit import progress
from toolkit.backends.checks.parity import read_cases
from toolkit.compression.distillation.training_set import unseen_classes
from toolkit.errors import InputError
from toolkit.models.steps.distill import stage_description
from toolkit.models.steps.step import StepContext
from toolkit.tasks import Answer, task_of
from toolkit.tasks.common.classifier import Classifier
from toolkit.tuning.trials import Scorer


@dataclass
class KnownClasses:
    """Each set of classes is None if the data has them all."""

    scorer: Scorer
    context: StepContext
    # The time that float takes for one sample.
    sample_seconds: float
    notes: list[str]

    @cached_property
    def count(self) -> int:
        """The number of classes that a stage has. For zero-shot, those are the labels."""
        task = task_of(self.context.original)
        assert isinstance(task, Classifier)
        labels = task.cascade_options(self.context.training_options).get("candidate_labels")
        return len(labels) if labels else task.class_count

    @cached_property
    def in_training(self) -> tuple[int, ...] | None:
        """The classes of which a trained stage has seen enough samples."""
        assert self.context.training
        info = stage_description(self.context.original, self.context)
        return self._all_but(unseen_classes(info, read_cases(self.context.training.labelled())))

    @cached_property
    def in_any_data(self) -> tuple[int, ...] | None:
        """The classes of the calibration samples, and the source's answers in the search."""
        searched = (answer[0] for answer in self.scorer.searched(self.context.original).answers)
        return self._all_but(set(range(self.count)) - {*searched, *self._of_calibration()})

    def _of_calibration(self) -> list[Answer]:
        if not (training := self.context.training):
            return []
        if training.examples.labels:
            with suppress(InputError), progress.reporting_to(progress.WarningKeeper()):
                return task_of(training.teacher).expected(training.examples, None)
        return [answer[0] for answer in self.scorer.answers_within(training, self.sample_seconds)]

    def _all_but(self, unseen: Collection[int]) -> tuple[int, ...] | None:
        if not unseen:
            return None
        self.notes.append(
            f"The data has too few samples of {len(unseen):,} of the classes, so no early stage "
            "answers with those."
        )
        return tuple(sorted(set(range(self.count)) - set(unseen)))
