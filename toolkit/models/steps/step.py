"""What a Step of a Recipe declares, and what it is given to work with."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from toolkit.bundle import Bundle
from toolkit.data import DatasetSpec, holds_arrays
from toolkit.errors import InputError, Unsupported
from toolkit.hardware import Machine
from toolkit.models.steps.training_data import MAX_TRAINING_SAMPLES, TrainingData
from toolkit.tasks import task_of, task_type_of

if TYPE_CHECKING:
    from toolkit.compression.calibration.samples import Calibration

_LABELLING_SECONDS = 300.0


@dataclass(frozen=True)
class StepContext:
    """What a Step may use beside the Bundle that it changes."""

    # The Bundle that the Recipe started from.
    original: Bundle
    # The CPUs that the result must suit. The first is the one that it is made for.
    cpus: tuple[Machine, ...]
    calibration: "DatasetSpec | Calibration | None" = None
    # What distillation trains on, if that is not all of the calibration data.
    given_training: TrainingData | None = None

    @cached_property
    def training(self) -> TrainingData | None:
        """The samples to train on. They are read when a Step first asks for them."""
        data = self.calibration
        if self.given_training or not isinstance(data, DatasetSpec) or holds_arrays(data.path):
            return self.given_training
        examples = task_of(self.original).read(data.path, data.columns)
        return TrainingData(
            examples.sample(MAX_TRAINING_SAMPLES), self.original, _LABELLING_SECONDS
        )

    @property
    def training_options(self) -> Mapping[str, Any]:
        """The task's options that a student is made for."""
        return self.given_training.examples.options if self.given_training else {}

    @cached_property
    def samples(self) -> "Calibration | None":
        """The calibration samples. They are read when a Step first asks for them."""
        from toolkit.compression.calibration.samples import read_calibration

        if isinstance(data := self.calibration, DatasetSpec):
            return read_calibration(data.path, self.original, data.columns)
        return data

    @cached_property
    def samples_key(self) -> list[object]:
        """A value that changes whenever the samples do, for a Step's `cache_key`."""
        return [self.samples.digest(self.original), self.samples.effort] if self.samples else []


@dataclass(frozen=True)
class Step(ABC):
    """One technique with its settings. The fields of a subclass are saved in the Bundle."""

    # Its name in a saved Recipe, and the word that stands for it in a variant's name.
    name: ClassVar[str]
    technique: ClassVar[str]
    # The keyword arguments of the public functions that `from_options` reads.
    options: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build the Step from the options that the user gave. Those left out are absent."""
        return cls(**{name: options[name] for name in cls.options if name in options})

    @classmethod
    def steps_from(cls, options: Mapping[str, Any]) -> "tuple[Step, ...]":
        """Return the Steps that the technique's word stands for, which is usually just this one."""
        return (cls.from_options(options),)

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        """Return the reason, if one is known without trying, why `bundle` cannot take this Step."""
        if (model_format := bundle.info.format) != "onnx":
            return Unsupported(
                f"The {model_format} format has no {self.technique} variant.",
                "Use the onnx format.",
            )
        return None

    def applies_to(self, bundle: Bundle, context: StepContext) -> bool:
        return self.refusal(bundle, context) is None

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        """Return all that decides the result, apart from `bundle` and the Step's own fields."""
        return context.samples_key if self.uses_calibration else None

    def sample_digests(self, bundle: Bundle, context: StepContext) -> list[str]:
        """Return the digests of the user's samples that the result depends on."""
        samples = context.samples if self.uses_calibration else None
        return samples.sample_digests(bundle) if samples else []

    @abstractmethod
    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        """Write the changed Bundle into `folder`, which is empty, and return it."""

    def verify(self, result: Bundle) -> None:  # noqa: B027  (most Steps have nothing to verify)
        """Raise a GateError if the result, new or from the store, is too poor to be used."""

    @property
    def uses_calibration(self) -> bool:
        """Whether the result depends on the samples, which `tune` must then not confirm it on."""
        return False

    @property
    def runs_last(self) -> bool:
        """Whether it comes after the other Steps, wherever its word stands in a variant's name."""
        return False

    def joined_with(self, following: "Step") -> "Step | None":
        """Return one Step that does the work of this and the next, if that has a better result."""
        return None

    @property
    def parts(self) -> "tuple[Step, ...]":
        """The Steps that were joined into this one, or else only this one."""
        return (self,)

    def to_json(self) -> dict[str, Any]:
        return {"step": self.name, **asdict(self)}


def needs_calibration(bundle: Bundle, cause: str) -> InputError:
    """Return the error for missing calibration data, with a hint that suits the model's task."""
    wanted = task_type_of(bundle.info).processor_type.calibration_hint
    return InputError(cause, f"Give --calibration {wanted}. Labels are not needed.")
