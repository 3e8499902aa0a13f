"""Weights of four bits, which an engine's own converter makes from a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from toolkit.bundle import Bundle
from toolkit.errors import InputError, Unsupported
from toolkit.models.steps.step import Step, StepContext


@dataclass(frozen=True)
class Int4(Step):
    """`EngineOrigin` hands this to the converter. No Bundle can take this Step."""

    name = technique = "int4"

    def refusal(self, bundle: Bundle, context: StepContext) -> InputError:
        return Unsupported(
            f"int4 is for language models, and {bundle.info.name} is none.", "Use --variant int8."
        )

    def apply(self, bundle: Bundle, folder: Path, context: StepContext) -> Bundle:
        raise self.refusal(bundle, context)
