"""scikit-learn itself, taking and giving the same tensors as the converted estimator."""

from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.backends.formats.estimators import as_table, load_estimator, outputs_of, recipe_of
from toolkit.builds.catalog import Build


class EstimatorSession:
    def __init__(self, estimator: Any) -> None:
        self.estimator, self.recipe = estimator, recipe_of(estimator)
        self._outputs = outputs_of(estimator)

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return self._outputs(as_table(self.recipe, inputs, self.estimator))


def _open_session(model: Path, settings: Settings) -> EstimatorSession:
    estimator = load_estimator(model)
    # n_jobs=-1 would follow the host's cores, whatever this process is allowed.
    jobs = {
        name: settings.threads
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "n_jobs" and value and not 0 < value <= settings.threads
    }
    return EstimatorSession(estimator.set_params(**jobs))


def _operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    """Time each step of a Pipeline."""
    session = _open_session(model, settings)
    steps = getattr(session.estimator, "steps", [("estimator", session.estimator)])
    data, seconds = as_table(session.recipe, inputs, session.estimator), {}
    for name, step in steps:
        if step is None or isinstance(step, str):
            continue
        call, times = outputs_of(step) if step is steps[-1][1] else step.transform, []
        for _ in range(calls):
            began = perf_counter()
            result = call(data)
            times.append(perf_counter() - began)
        data, seconds[f"{name} ({type(step).__name__})"] = result, float(np.mean(times))
    return seconds


BACKEND = Backend(
    name="sklearn",
    build=Build(
        name="sklearn",
        packages=("scikit-learn==1.9.1", "skops==0.16.0", "pandas==3.1.2"),
        purpose=lambda _: "Reads, runs and converts scikit-learn estimators.",
        tools=("skl2onnx==1.20.0", "ndonnx==0.23.1", "onnx==1.24.0", "onnxruntime==1.32.0"),
        pythons=">=3.11,<3.15",
        accepts=(("scikit-learn>=1.6", "skops>=0.11", "pandas>=2", "skl2onnx>=1.20", "ndonnx"),),
        computes_in_numpy=True,
    ),
    format="sklearn",
    variants=("float",),
    open=_open_session,
    operator_seconds=_operator_seconds,
    is_usual_for_tables=True,
)
