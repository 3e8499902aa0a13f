"""PyTorch, through `torch.compile`."""

import os
from pathlib import Path

import torch

from toolkit.backends import Settings, Tensors
from toolkit.backends.torch import TorchSession, load_module, profiled
from toolkit.files import home


def open_session(model: Path, settings: Settings) -> TorchSession:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home() / "compiled"))
    module = load_module(model, settings)
    # Compiled for fixed shapes, it would fall back to eager in silence after a few new ones.
    return TorchSession(torch.compile(module, dynamic=not settings.fixed_shapes), settings.bf16)


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return profiled(open_session(model, settings), inputs, calls)
