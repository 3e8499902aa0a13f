"""PyTorch, through `torch.compile`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from toolkit.backends import Settings, Tensors
from toolkit.backends.torch import TorchSession, load_program, profiled
from toolkit.files import home


def open_session(model: Path, settings: Settings, compiler: str = "inductor") -> TorchSession:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home() / "compiled"))
    torch.set_num_threads(settings.threads)
    program = load_program(model)
    if program.exported is None:
        compiled = _retraced(program.module, compiler)
    else:
        # Compiled for fixed shapes, it would fall back to eager in silence after a few new ones.
        dynamic = not settings.fixed_shapes
        compiled = torch.compile(program.module, backend=compiler, dynamic=dynamic)
    return TorchSession(program.by_name(compiled), settings.bf16)


def _retraced(script: Any, compiler: str) -> Callable[..., Any]:
    """torch.compile would pass TorchScript by, so its operators are recorded for each shape."""
    from torch.fx.experimental.proxy_tensor import make_fx

    compiled: dict[tuple[Any, ...], Any] = {}

    def call(*tensors: Any) -> Any:
        key = tuple(tensor.shape for tensor in tensors)
        if key not in compiled:
            with torch.jit.optimized_execution(False):
                graph = make_fx(lambda *given: script(*given))(*tensors)
            compiled[key] = torch.compile(graph, backend=compiler, dynamic=False)
        return compiled[key](*tensors)

    return call


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return profiled(open_session(model, settings), inputs, calls)
