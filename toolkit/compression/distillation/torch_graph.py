"""Running an ONNX graph in torch, so that its weights can be trained and written back.

Only the operators that gradients pass through are written here. The others, which make masks and
shapes or read the frozen embeddings, run on ONNX's own reference implementation.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

from toolkit.backends import Tensors
from toolkit.errors import Unsupported
from toolkit.graph.layers import find_layers
from toolkit.graph.nodes import attribute, constant, name_of, operands, set_constant


class TorchGraph:
    """A model whose convolutions and matmuls have trainable weights."""

    def __init__(self, model: ir.Model) -> None:
        self._graph, self._opsets = model.graph, dict(model.opset_imports)
        layers = find_layers(model, depthwise=True)
        trained = (value for layer in layers for value in (layer.weights, layer.bias) if value)
        self.weights = {v: torch.tensor(constant(v), requires_grad=True) for v in trained}
        self._constants = {value: constant(value) for value in model.graph.initializers.values()}
        self._references: dict[ir.Node, ReferenceEvaluator] = {}

    def __call__(self, inputs: Tensors) -> dict[str, Any]:
        """Return the outputs. Those that depend on a trainable weight are torch tensors."""
        values: dict[ir.Value | None, Any] = {None: None, **self._constants, **self.weights}  # type: ignore[dict-item]
        values |= {value: inputs[name_of(value)] for value in self._graph.inputs}
        for node in self._graph:
            given = [values[value] for value in node.inputs]
            if node.op_type == "Shape":
                axes = slice(attribute(node, "start", 0), attribute(node, "end", None))
                results: Any = np.array(given[0].shape[axes], np.int64)
            elif any(isinstance(own, torch.Tensor) for own in given):
                results = _differentiable(node)(node, *map(_as_tensor, given))
            else:
                results = self._by_reference(node, values)
            several = results if isinstance(results, list | tuple) else [results]
            values.update(zip(node.outputs, several, strict=False))
        return {name_of(value): values[value] for value in self._graph.outputs}

    def _by_reference(self, node: ir.Node, values: dict[ir.Value | None, Any]) -> Any:
        if node not in self._references:
            self._references[node] = ReferenceEvaluator(ir.to_proto(node), opsets=self._opsets)
        return self._references[node].run(None, {name_of(v): values[v] for v in operands(node)})

    def write_back(self) -> None:
        for value, weights in self.weights.items():
            set_constant(value, weights.detach().numpy())


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray | np.generic) else value


def _differentiable(node: ir.Node) -> Callable[..., Any]:
    if node.domain or node.op_type not in _OPERATORS:
        raise Unsupported(f"A model with {node.op_type} in it cannot be trained.", "Only prune it.")
    return _OPERATORS[node.op_type]


def _attention(node: ir.Node, query: Any, key: Any, value: Any, mask: Any = None) -> Any:
    heads = attribute(node, "q_num_heads", 1)
    split = (own.unflatten(2, (heads, -1)).transpose(1, 2) for own in (query, key, value))
    settings = {"scale": attribute(node, "scale", None)}
    settings["is_causal"] = bool(attribute(node, "is_causal", 0))
    context = functional.scaled_dot_product_attention(*split, attn_mask=mask, **settings)
    return context.transpose(1, 2).flatten(2)


def _gemm(node: ir.Node, left: Any, right: Any, bias: Any = 0) -> Any:
    left, right = (x.T if attribute(node, n, 0) else x for x, n in zip((left, right), _TRANS))  # noqa: B905
    return attribute(node, "alpha", 1) * (left @ right) + attribute(node, "beta", 1) * bias


def _padded(node: ir.Node, x: Any, fill: float = 0) -> Any:
    pads = list(attribute(node, "pads", ()))
    pairs = zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    sides = [side for pair in reversed(list(pairs)) for side in pair]
    return functional.pad(x, sides, value=fill) if any(sides) else x


def _conv(node: ir.Node, x: Any, weights: Any, bias: Any = None) -> Any:
    strides, gaps = (attribute(node, name, 1) for name in ("strides", "dilations"))
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    return convolve(_padded(node, x), weights, bias, strides, 0, gaps, attribute(node, "group", 1))


def _pool(node: ir.Node, x: Any) -> Any:
    kind, fill = ("max", -torch.inf) if node.op_type == "MaxPool" else ("avg", 0)
    pool = getattr(functional, f"{kind}_pool{x.ndim - 2}d")
    window, strides = attribute(node, "kernel_shape", 1), attribute(node, "strides", 1)
    is_ceiling = bool(attribute(node, "ceil_mode", 0))
    return pool(_padded(node, x, fill), window, strides, ceil_mode=is_ceiling)


def _layer_norm(node: ir.Node, x: Any, scale: Any, bias: Any = None) -> Any:
    shape = x.shape[attribute(node, "axis", -1) :]
    return functional.layer_norm(x, shape, scale, bias, attribute(node, "epsilon", 1e-5))


def _slice(_: ir.Node, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    cuts = [slice(None)] * x.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        cuts[axis] = slice(int(starts[at]), int(ends[at]), 1 if steps is None else int(steps[at]))
    return x[tuple(cuts)]


def _axes(node: ir.Node, given: Any) -> list[int]:
    return list(attribute(node, "axes", ()) if given is None else given.reshape(-1).tolist())


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(node: ir.Node, x: Any, axes: Any = None) -> Any:
        every = _axes(node, axes) or list(range(x.ndim))
        return function(x, every, keepdim=bool(attribute(node, "keepdims", 1)))

    return reduced


def _unsqueeze(node: ir.Node, x: Any, axes: Any = None) -> Any:
    new = _axes(node, axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(new)) for axis in new), x)


def _split(node: ir.Node, x: Any, sizes: Any = None) -> Any:
    axis = attribute(node, "axis", 0)
    return x.chunk(len(node.outputs), axis) if sizes is None else x.split(sizes.tolist(), axis)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *given: function(*given)


_TRANS = ("transA", "transB")
_PLAIN = {
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt")},
    **{name: getattr(torch, name.lower()) for name in ("Erf", "Relu", "Sigmoid", "Tanh", "Where")},
    "MatMul": torch.matmul,
    "Clip": torch.clamp,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "Dropout": lambda x, *_: x,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Reshape": lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape.tolist())]),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(function) for name, function in _PLAIN.items()},
    "Attention": _attention,
    "AveragePool": _pool,
    "Concat": lambda node, *parts: torch.cat(parts, attribute(node, "axis", 0)),
    "Conv": _conv,
    "Flatten": lambda node, x: x.reshape(x.shape[: attribute(node, "axis", 1)].numel(), -1),
    "Gather": lambda node, x, at: x[(*[slice(None)] * (attribute(node, "axis", 0) % x.ndim), at)],
    "Gelu": lambda node, x: functional.gelu(x, approximate=attribute(node, "approximate", "none")),
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "MaxPool": _pool,
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Slice": _slice,
    "Softmax": lambda node, x: x.softmax(attribute(node, "axis", -1)),
    "Split": _split,
    "Squeeze": lambda node, x, axes=None: x.squeeze(_axes(node, axes) or list(range(x.ndim))),
    "Transpose": lambda node, x: x.permute(list(attribute(node, "perm", range(x.ndim)[::-1]))),
    "Unsqueeze": _unsqueeze,
}
