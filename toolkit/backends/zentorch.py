"""PyTorch, compiled with AMD's ZenDNN plugin."""

from pathlib import Path

import torch
import zentorch  # noqa: F401  (importing it registers the compiler)

from toolkit.backends import Activity, Settings, Tensors, torch_compile
from toolkit.backends.torch import TorchSession, profiled


def open_session(model: Path, settings: Settings) -> TorchSession:
    return torch_compile.open_session(model, settings, "zentorch")


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return profiled(open_session(model, settings), inputs, calls)


def activity(session: TorchSession, inputs: Tensors) -> Activity:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        session.infer(inputs)

    def is_own(event: object) -> bool:
        return str(getattr(event, "name", "")).startswith("zentorch::")

    outermost = [e for e in profile.events() if is_own(e) and not is_own(e.cpu_parent)]
    return Activity.of("ZenDNN", len(outermost))
