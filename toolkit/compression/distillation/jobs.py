"""The jobs of distillation. The training runs in the torch build, and gives a plain ONNX file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toolkit.bundle import Bundle, BundleInfo

# Raise this when the same inputs would give another training set, student or stage.
DISTILLATION_VERSION = 1

# The values of --student: a bidirectional GRU, or pooled static embeddings.
Family = Literal["recurrent", "pooled"]


@dataclass(frozen=True)
class Training:
    """The folder of a training set, the most time to take, and where to save the graph."""

    training_set: Path
    seconds: float
    output: Path


def train_student(source: Bundle, info: BundleInfo, family: Family, training: Training) -> None:
    """Train a student on `source`'s embeddings. `info` describes its inputs and its output."""
    from toolkit.compression.distillation.student_networks import write_student

    write_student(source, info, family == "recurrent", training)


def train_pruned(source: Bundle, training: Training) -> None:
    from toolkit.compression.distillation.recovery import recover

    recover(source, training)


def save_trained(source: Bundle, folder: Path, info: BundleInfo, graph: Path) -> Bundle:
    """Make a Bundle of a trained graph. This runs in the onnxruntime build."""
    from toolkit.compression.saving import save_variant
    from toolkit.graph.storage import load_model

    return save_variant(source, folder, load_model(graph), info)
