"""PyTorch, running an exported program eagerly. The program takes and returns named tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors


class TorchSession:
    def __init__(self, module: Callable[..., Any]) -> None:
        self._module = module

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        tensors = {k: torch.from_numpy(np.require(v, None, ["C", "W"])) for k, v in inputs.items()}
        with torch.no_grad():
            return {name: value.numpy() for name, value in self._module(**tensors).items()}


def load_module(model: Path, settings: Settings) -> Any:
    torch.set_num_threads(settings.threads)
    return torch.export.load(model).module()


def open_session(model: Path, settings: Settings) -> TorchSession:
    return TorchSession(load_module(model, settings))
