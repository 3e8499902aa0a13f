"""Running a float model in bfloat16."""

from dataclasses import dataclass
from pathlib import Path

from toolkit.bundle import Bundle, Target, seal
from toolkit.errors import InputError
from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for
from toolkit.models.steps.step import Step, StepContext

_FEATURES = flags_for(Use.BF16)


def has_bf16(cpu: Machine) -> bool:
    return any(flag in cpu for flag in _FEATURES)


@dataclass(frozen=True)
class Bf16(Step):
    """Mark a model as bf16. Its file does not change, as the runtime rounds the weights on load."""

    name = technique = "bf16"

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError | None:
        for cpu in context.cpus:
            if not has_bf16(cpu):
                return InputError(
                    f"{cpu.name} has no bf16 instructions ({' or '.join(_FEATURES)}).",
                    "Use --variant int8, or name a CPU that has them with --target.",
                )
        return None

    def cache_key(self, bundle: Bundle, context: StepContext) -> object:
        return context.cpus[0].name

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        target = Target(name=context.cpus[0].name, any_features=_FEATURES)
        bundle.copy_files(folder)
        return seal(folder, bundle.changed_to("bf16").model_copy(update={"target": target}))
