"""An ONNX graph as a list of NumPy calls. For a tiny model, that beats a runtime's overhead."""

from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from toolkit.backends import Settings, Tensors
from toolkit.backends.numpy_operators import QUICK


class _Session:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._constants = {own.name: numpy_helper.to_array(own) for own in graph.initializer}
        self._outputs = [output.name for output in graph.output]
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._kinds = [node.op_type for node in graph.node]
        self._steps = [_step(node, opsets) for node in graph.node]

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        values = {**self._constants, **inputs}
        for step in self._steps:
            step(values)
        return {name: values[name] for name in self._outputs}

    def seconds(self, inputs: Tensors, calls: int) -> dict[str, float]:
        seconds = defaultdict[str, float](float)
        for _ in range(calls):
            values = {**self._constants, **inputs}
            for kind, step in zip(self._kinds, self._steps, strict=True):
                began = perf_counter()
                step(values)
                seconds[kind] += (perf_counter() - began) / calls
        return seconds


def _step(node: onnx.NodeProto, opsets: dict[str, int]) -> Callable[[dict[str, Any]], None]:
    """What adds a node's outputs to the values so far."""
    reads, writes = list(node.input), list(node.output)
    given = {own.name: helper.get_attribute_value(own) for own in node.attribute}
    make = QUICK.get(node.op_type) if opsets.get("", 0) >= 13 and all(reads) else None
    call = make(given) if make else None
    if call is None:
        return _reference_step(node, opsets)

    fetch = itemgetter(*reads)

    def usual(values: dict[str, Any]) -> None:
        values[writes[0]] = call(*fetch(values))

    def general(values: dict[str, Any]) -> None:
        found = call(*[values[name] for name in reads])
        values.update(zip(writes, found if len(writes) > 1 else [found], strict=True))

    return usual if len(reads) > 1 == len(writes) else general


def _reference_step(node: onnx.NodeProto, opsets: dict[str, int]) -> Callable[..., None]:
    """Any other operator runs on ONNX's own implementation, which is right but may be slow."""
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(node, opsets=opsets)
    except (NotImplementedError, RuntimeError):
        raise ValueError(f"the operator {node.op_type} has no NumPy form") from None

    def step(values: dict[str, Any]) -> None:
        with np.errstate(all="ignore"):
            values.update(zip(node.output, evaluator.run(None, values), strict=False))

    return step


def open_session(model: Path, settings: Settings) -> _Session:
    return _Session(onnx.load(model, format="protobuf", load_external_data=False))


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return open_session(model, settings).seconds(inputs, calls)
