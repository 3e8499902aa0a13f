"""PyTorch, running an exported program eagerly. The program takes and returns named tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors


class TorchSession:
    def __init__(self, module: Callable[..., Any], bf16: bool = False) -> None:
        self._module, self._bf16 = module, bf16

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        tensors = {k: torch.from_numpy(np.require(v, None, ["C", "W"])) for k, v in inputs.items()}
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, self._bf16):
            outputs = self._module(**tensors)
        return {
            name: (value.float() if value.dtype == torch.bfloat16 else value).numpy()
            for name, value in outputs.items()
        }


def load_module(model: Path, settings: Settings) -> Any:
    torch.set_num_threads(settings.threads)
    return torch.export.load(model).module()


def open_session(model: Path, settings: Settings) -> TorchSession:
    return TorchSession(load_module(model, settings), settings.bf16)


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return profiled(open_session(model, settings), inputs, calls)


def profiled(session: TorchSession, inputs: Tensors, calls: int) -> dict[str, float]:
    """The seconds by kind of operator, for one call."""
    session.infer(inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(calls):
            session.infer(inputs)
    return {event.key: event.self_cpu_time_total / 1e6 / calls for event in profile.key_averages()}
