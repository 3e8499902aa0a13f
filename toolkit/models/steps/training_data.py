"""The samples that distillation trains on, and the teacher's outputs for them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.files import home, locked, staged, value_digest
from toolkit.tasks import task_of

MIN_TRAINING_SAMPLES = 500
MAX_TRAINING_SAMPLES = 200_000


@dataclass(frozen=True)
class TrainingData:
    examples: Examples
    # The model that labels them: the float one, or a variant that answers nearly as it does.
    teacher: Bundle
    # The most time that it may take for that.
    seconds: float

    @cached_property
    def digests(self) -> list[str]:
        return task_of(self.teacher).processor.digests(self.examples)

    @cached_property
    def key(self) -> str:
        from toolkit.compression.distillation.jobs import DISTILLATION_VERSION

        content = task_of(self.teacher).processor.exact_content(self.examples) or self.digests
        return value_digest([DISTILLATION_VERSION, self.teacher.checksum, self.seconds, content])

    def refusal(self) -> InputError | None:
        if (count := len(set(self.digests))) >= MIN_TRAINING_SAMPLES:
            return None
        return InputError(
            f"There is too little data to train on: {count:,} different samples, where it takes "
            f"{MIN_TRAINING_SAMPLES}.",
            "Give --calibration some thousands. They need no labels.",
        )

    def labelled(self) -> Path:
        """Return the folder of the training set, which is made once and kept."""
        from toolkit.compression.distillation.training_set import write_training_set

        folder, name = home() / "training" / self.key[:32], self.teacher.info.name
        with locked(f"training-{folder.name}", f"labelling samples for {name}"):
            if not folder.exists():
                with staged(folder) as temporary:
                    temporary.mkdir()
                    job = self.teacher, self.examples, self.seconds, temporary
                    title = f"Labelling {self.examples.source.name} with {name}"
                    run_job(title, BACKENDS["onnxruntime"], write_training_set, *job)
        return folder
