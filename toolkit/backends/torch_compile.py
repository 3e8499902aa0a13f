"""PyTorch, through `torch.compile`."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.backends import Settings, Tensors
from toolkit.backends.torch import BACKEND as EAGER
from toolkit.backends.torch import TorchSession, load_program
from toolkit.files import home


def open_compiled(model: Path, settings: Settings, compiler: str = "inductor") -> TorchSession:
    import torch

    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home() / "compiled"))
    torch.set_num_threads(settings.threads)
    program = load_program(model)
    if program.exported is None:
        compiled = _compile_script(program.module, compiler)
    else:
        # Compiled for fixed shapes, it would silently fall back to eager after a few new ones.
        dynamic = not settings.fixed_shapes
        compiled = torch.compile(program.module, backend=compiler, dynamic=dynamic)
    return TorchSession(program.by_name(compiled), settings.bf16)


def _compile_script(script: Any, compiler: str) -> Callable[..., Any]:
    """Trace TorchScript for each set of shapes and compile that, as torch.compile skips it."""
    import torch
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


def _operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return open_compiled(model, settings).operator_seconds(inputs, calls)


BACKEND = replace(
    EAGER,
    name="torch-compile",
    open=open_compiled,
    operator_seconds=_operator_seconds,
    compiles=EAGER.name,
)
