"""The part of the search that trains: students, and recovery after heavier pruning."""

from dataclasses import dataclass, field

from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.builds import environments
from toolkit.bundle import Bundle
from toolkit.compression.distillation.jobs import Family
from toolkit.errors import ToolkitError
from toolkit.execution.deadline import seconds_left
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.distill import Distill, Recover
from toolkit.models.steps.prune import Prune, sensitivity_analysis
from toolkit.models.steps.quantize import Quantize
from toolkit.models.steps.step import StepContext
from toolkit.tasks import task_of
from toolkit.tuning.backends import BUDGET_TO_INSTALL
from toolkit.tuning.search import Search
from toolkit.tuning.trials import RECOVERED_RATIO

# The most that each kind of training takes of the budget.
_STUDENT_SHARES: dict[Family, float] = {"recurrent": 0.1, "pooled": 0.02}
RECOVERY_SHARE = 0.18
# Pruning and quantizing around it take this much more.
_RECOVERY_OVERHEAD = 1.5
# Recovery is tried once, and aims at this share of the accuracy limit. It is lower if there are
# too few samples to predict well from, and lower again to leave room for a cascade's early stages.
_AIM, _CAREFUL_AIM, _FEW_SAMPLES, _CASCADE_FACTOR = 0.9, 0.5, 1000, 0.7
# Training on fewer rows than this mends too little. A row costs about three inferences,
# or one for texts, which run much faster in batches.
_MIN_RECOVERY_ROWS, _TRAINING_COST = 5000, 3


@dataclass
class Distiller:
    search: Search
    context: StepContext
    budget: float
    # The time that float takes for one sample.
    sample_seconds: float
    students: dict[Family, Bundle] = field(default_factory=dict)
    # What the user should know of why something was not tried.
    notes: list[str] = field(default_factory=list)

    def train_students(self, *, is_for_cascade: bool) -> None:
        """Train each family, and try it as the whole model if it can stand for that."""
        base, context = self.context.original, self.context
        task = task_of(base)
        is_whole_model = not task.cascade_options(context.training_options)
        can_have_one = base.info.text and not task.why_no_stages(context.training_options)
        if not can_have_one or not (is_whole_model or is_for_cascade):
            return
        if reason := self._why_no_training():
            self.notes.append(f"No student was tried. {reason}")
            return
        for family, share in _STUDENT_SHARES.items():
            steps = [Distill(family, share * self.budget)]
            try:
                self.students[family] = apply_steps(base, steps, context)
            except ToolkitError as error:
                self.notes.append(f"No student was tried. {error}")
                progress.warn(self.notes[-1])
                return
            if is_whole_model:
                self.search.try_steps(steps, context)

    @property
    def recovery_seconds(self) -> float:
        """The time to set aside for recovery, which is none where it will not be tried."""
        seconds = RECOVERY_SHARE * self.budget
        cost = 1 if self.context.original.info.text else _TRAINING_COST
        is_affordable = seconds > _MIN_RECOVERY_ROWS * cost * self.sample_seconds
        applies = is_affordable and Recover().applies_to(self.context.original, self.context)
        return _RECOVERY_OVERHEAD * seconds if applies and not self._why_no_training() else 0

    def recover(self, samples: int, *, is_for_cascade: bool) -> None:
        """Prune further than would pass on so many samples, and train to make up for it."""
        aim = _CAREFUL_AIM if samples < _FEW_SAMPLES else _AIM
        likely, method = self.search.ratio_within(aim * (_CASCADE_FACTOR if is_for_cascade else 1))
        if (
            not self.recovery_seconds
            or likely is None
            or seconds_left() < 0.9 * self.recovery_seconds
        ):
            return
        ratio = round(likely + RECOVERED_RATIO, 2)
        if ratio < sensitivity_analysis(self.context.original, self.context).max_ratio:
            int8 = [Quantize(method)] if method else []
            steps = [Prune(ratio), Recover(RECOVERY_SHARE * self.budget), *int8]
            self.search.try_steps(steps, self.context)

    def _why_no_training(self) -> str | None:
        if self.context.training is None:
            return "Ready-made arrays are not trained on."
        if refusal := self.context.training.refusal():
            return str(refusal)
        if self.budget < BUDGET_TO_INSTALL and not environments.find(BACKENDS["torch"].build):
            return "Training needs the torch build, which takes a --budget of 5m to install."
        return None
