"""PyTorch, running an exported program or TorchScript eagerly."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.builds.catalog import Build, CpuWheel
from toolkit.bundle import TORCHSCRIPT_FILE


@dataclass(frozen=True)
class Program:
    """A loaded PyTorch model, and how to call it with a flat list of tensors."""

    module: Any
    # Its tensor inputs, in the order in which `arguments` takes them.
    names: tuple[str, ...]
    arguments: Callable[[list[Any]], tuple[Any, Any]]
    # None for TorchScript.
    exported: Any = None

    def by_name(self, module: Any) -> Callable[..., Any]:
        """Wrap this program's module, or a compiled form of it, to take tensors by name."""

        def call(**tensors: Any) -> Any:
            args, kwargs = self.arguments([tensors[name] for name in self.names])
            return module(*args, **kwargs)

        return call


def load_program(model: Path) -> Program:
    import torch

    # Both loaders warn about planned changes to PyTorch.
    with warnings.catch_warnings(action="ignore"):
        if model.name == TORCHSCRIPT_FILE:
            module = torch.jit.load(model, map_location="cpu").eval()
            needed = [a for a in module.forward.schema.arguments[1:] if not a.has_default_value()]
            if other := next((a for a in needed if "Tensor" not in str(a.type)[:16]), None):
                raise ValueError(f"its argument {other.name} is {other.type}, not a tensor")
            return Program(module, tuple(a.name for a in needed), lambda given: (given, {}))
        exported = torch.export.load(model)
    inputs, spec = exported.graph_signature.user_inputs, exported.call_spec.in_spec
    # An argument that was not a tensor is fixed in the program, and listed by its value.
    # The graph's own names are in lower case, but only they tell a nested argument's parts apart.
    spelt = {
        own.lower(): own for own in exported.module_call_graph[0].signature.forward_arg_names or ()
    }
    names = tuple(spelt.get(own, own) for own in inputs if isinstance(own, str))

    def arguments(given: list[Any]) -> Any:
        rest = iter(given)
        return spec.unflatten([next(rest) if isinstance(own, str) else own for own in inputs])

    return Program(exported.module(), names, arguments, exported)


class TorchSession:
    def __init__(self, call: Callable[..., Any], bf16: bool = False) -> None:
        self._call, self._bf16 = call, bf16

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        import torch

        tensors = {k: torch.from_numpy(np.require(v, None, ["C", "W"])) for k, v in inputs.items()}
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, self._bf16):
            outputs = named_outputs(self._call(**tensors))
        return {name: _array(value) for name, value in outputs.items()}

    def profile(self, inputs: Tensors, calls: int) -> Any:
        """Return PyTorch's profile of so many calls."""
        from torch import profiler

        with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(calls):
                self.infer(inputs)
        return profile

    def operator_seconds(self, inputs: Tensors, calls: int) -> dict[str, float]:
        self.infer(inputs)
        events = self.profile(inputs, calls).key_averages()
        return {event.key: event.self_cpu_time_total / 1e6 / calls for event in events}


def named_outputs(found: Any) -> dict[str, Any]:
    """Name a model's outputs: by their keys in a dict, or else `output`, or `output_0` and on."""
    import torch.utils._pytree

    if isinstance(found, Mapping) and all(map(torch.is_tensor, found.values())):
        return {str(name): value for name, value in found.items()}
    leaves = list(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(found)))
    if len(leaves) == 1:
        return {"output": leaves[0]}
    return {f"output_{index}": value for index, value in enumerate(leaves)}


def _array(value: Any) -> NDArray[Any]:
    import torch

    value = value.dequantize() if value.is_quantized else value.detach()
    array: NDArray[Any] = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return array


def open_session(model: Path, settings: Settings) -> TorchSession:
    import torch

    torch.set_num_threads(settings.threads)
    program = load_program(model)
    return TorchSession(program.by_name(program.module), settings.bf16)


def _operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return open_session(model, settings).operator_seconds(inputs, calls)


_TORCH = "torch==2.13.0"
# These are added to the build when a model needs them. Each torch has its own torchvision.
TIMM_PACKAGES = ("timm==1.0.32", "torchvision==0.28.0")

BACKEND = Backend(
    name="torch",
    build=Build(
        name="torch",
        packages=(_TORCH,),
        purpose=lambda _: (
            "The CPU wheel, without CUDA: it exports models, and runs them eager and compiled."
        ),
        tools=("transformers==5.27.1", "onnx==1.24.0", "onnxscript==0.7.2", "onnx-ir==1.2.0"),
        env={"TORCHINDUCTOR_FREEZING": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
        pythons=">=3.11,<3.15",
        cpu_wheel=CpuWheel(_TORCH, "https://download.pytorch.org/whl/cpu"),
    ),
    format="torch",
    variants=("float", "bf16"),
    open=open_session,
    import_runtime=lambda: import_module("torch"),
    operator_seconds=_operator_seconds,
)
