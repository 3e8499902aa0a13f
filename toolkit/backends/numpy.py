"""An ONNX graph as a list of NumPy calls. For a tiny model, that beats a runtime's overhead."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.builds.catalog import Build

# Takes a graph, its opsets and its constants, and returns the kind and the function of each step.
_Planner = Callable[[Any, dict[str, int], Tensors], Iterable[tuple[str, Any]]]


def _plain_steps(graph: Any, opsets: dict[str, int], _: Tensors) -> list[tuple[str, Any]]:
    from toolkit.backends.numpy_operators import step_for

    return [(node.op_type, step_for(node, opsets)) for node in graph.node]


class NumpySession:
    def __init__(self, path: Path, plan: _Planner = _plain_steps) -> None:
        import onnx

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
        steps = list(plan(graph, opsets, self._constants))
        self._kinds, self._steps = [kind for kind, _ in steps], [step for _, step in steps]

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        values = {**self._constants, **inputs}
        for step in self._steps:
            step(values)
        return {name: values[name] for name in self._outputs}

    def profile(self, inputs: Tensors, calls: int) -> dict[str, float]:
        """Return the seconds that a call spends in each kind of operator, after a warm-up."""
        self.infer(inputs)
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
    return NumpySession(model).profile(inputs, calls)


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
    open=lambda model, _: NumpySession(model),
    import_runtime=lambda: import_module("toolkit.backends.numpy_operators"),
    operator_seconds=_operator_seconds,
    is_usual_for_tables=True,
    is_reentrant=True,
    tokenizes_texts=False,
)
