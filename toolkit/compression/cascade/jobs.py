"""The job that makes an early stage, in the onnxruntime build, and its settings."""

from dataclasses import dataclass
from pathlib import Path

from toolkit.bundle import Bundle, BundleInfo
from toolkit.compression.calibration.samples import Calibration


@dataclass(frozen=True)
class StageSettings:
    # The description of the stage's inputs and of its main output.
    info: BundleInfo
    # Only a vision model at fewer positions needs none.
    training_set: Path | None
    # The share of the model's operations that get a new head. With 0, the whole model is used.
    depth: float = 0.0
    # Whether the other layers are kept too, to go on from the stage's hidden states.
    shares_work: bool = False
    # The most time to spend on running the training set through the first layers.
    seconds: float = 0.0


def make_stage(
    source: Bundle, folder: Path, settings: StageSettings, calibration: Calibration
) -> Bundle:
    from toolkit.compression.cascade.stages import write_stage

    return write_stage(source, folder, settings, calibration)
