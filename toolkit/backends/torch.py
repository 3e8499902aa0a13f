"""PyTorch, running an exported program or TorchScript eagerly."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree

from toolkit.backends import Settings, Tensors
from toolkit.bundle import TORCHSCRIPT_FILE


@dataclass(frozen=True)
class Program:
    module: Any
    # Its tensor inputs, in the order in which `arguments` takes them.
    names: tuple[str, ...]
    arguments: Callable[[list[Any]], tuple[Any, Any]]
    # None for TorchScript.
    exported: Any = None

    def by_name(self, module: Any) -> Callable[..., Any]:
        """A call with named tensors of `module`, which is this one's, or compiled from that."""

        def call(**tensors: Any) -> Any:
            args, kwargs = self.arguments([tensors[name] for name in self.names])
            return module(*args, **kwargs)

        return call


def load_program(model: Path) -> Program:
    # Both loaders warn of their own future.
    with warnings.catch_warnings(action="ignore"):
        if model.name == TORCHSCRIPT_FILE:
            module = torch.jit.load(model, map_location="cpu").eval()
            needed = [a for a in module.forward.schema.arguments[1:] if not a.has_default_value()]
            if other := next((a for a in needed if "Tensor" not in str(a.type)[:16]), None):
                raise ValueError(f"its argument {other.name} is {other.type}, not a tensor")
            return Program(module, tuple(a.name for a in needed), lambda given: (given, {}))
        exported = torch.export.load(model)
    inputs, spec = exported.graph_signature.user_inputs, exported.call_spec.in_spec
    # An argument that was no tensor is fixed in the program, and listed by its value.
    # The graph's own names are in lower case, but only they tell a nested argument's parts apart.
    spelt = {
        own.lower(): own for own in exported.module_call_graph[0].signature.forward_arg_names or ()
    }
    names = tuple(spelt.get(own, own) for own in inputs if isinstance(own, str))

    def arguments(given: list[Any]) -> Any:
        rest = iter(given)
        return spec.unflatten([next(rest) if isinstance(own, str) else own for own in inputs])

    return Program(exported.module(), names, arguments, exported)


def named_outputs(found: Any) -> dict[str, Any]:
    """A dict of tensors keeps its keys. Anything else is `output`, or `output_0` and so on."""
    if isinstance(found, Mapping) and all(map(torch.is_tensor, found.values())):
        return {str(name): value for name, value in found.items()}
    leaves = list(filter(torch.is_tensor, pytree.tree_leaves(found)))
    return {"output" + f"_{i}" * (len(leaves) > 1): value for i, value in enumerate(leaves)}


class TorchSession:
    def __init__(self, call: Callable[..., Any], bf16: bool = False) -> None:
        self._call, self._bf16 = call, bf16

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        tensors = {k: torch.from_numpy(np.require(v, None, ["C", "W"])) for k, v in inputs.items()}
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, self._bf16):
            outputs = named_outputs(self._call(**tensors))
        return {name: _array(value) for name, value in outputs.items()}


def _array(value: Any) -> NDArray[Any]:
    value = value.dequantize() if value.is_quantized else value.detach()
    array: NDArray[Any] = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return array


def open_session(model: Path, settings: Settings) -> TorchSession:
    torch.set_num_threads(settings.threads)
    program = load_program(model)
    return TorchSession(program.by_name(program.module), settings.bf16)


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
