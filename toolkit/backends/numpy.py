"""An ONNX graph as a list of NumPy calls. For a tiny model, that beats a runtime's overhead."""

from collections import defaultdict
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.builds.catalog import Build


class _Session:
    def __init__(self, path: Path, settings: Settings) -> None:
        import onnx

        from toolkit.backends.numpy_operators import step_for

        model = onnx.load(path, format="protobuf", load_external_data=False)
        graph, folder = model.graph, str(path.parent)
        # External weights go straight into arrays, because a protobuf message holds only 2 GB.
        self._constants = {
            tensor.name: onnx.numpy_helper.to_array(tensor, folder) for tensor in graph.initializer
        }
        del graph.initializer[:]
        # What is left are the tensors in attributes and subgraphs.
        onnx.load_external_data_for_model(model, folder)
        self._outputs = [output.name for output in graph.output]
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._kinds = [node.op_type for node in graph.node]
        self._steps = [step_for(node, opsets) for node in graph.node]

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        values = {**self._constants, **inputs}
        for step in self._steps:
            step(values)
        return {name: values[name] for name in self._outputs}

    def operator_seconds(self, inputs: Tensors, calls: int) -> dict[str, float]:
        seconds = defaultdict[str, float](float)
        for _ in range(calls):
            values = {**self._constants, **inputs}
            for kind, step in zip(self._kinds, self._steps, strict=True):
                began = perf_counter()
                step(values)
                seconds[kind] += (perf_counter() - began) / calls
        return seconds


def _operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    return _Session(model, settings).operator_seconds(inputs, calls)


BACKEND = Backend(
    name="numpy",
    build=Build(
        name="numpy",
        packages=("onnx==1.24.0",),
        purpose=lambda _: "Runs an ONNX graph on NumPy, which can win on very small models.",
        accepts=(("onnx>=1.18",),),
        computes_in_numpy=True,
    ),
    format="onnx",
    variants=("float", "pruned"),
    open=_Session,
    import_runtime=lambda: import_module("toolkit.backends.numpy_operators"),
    operator_seconds=_operator_seconds,
    is_usual_for_tables=True,
    is_reentrant=True,
    tokenizes_texts=False,
)
