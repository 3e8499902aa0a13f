"""ONNX Runtime's CPU provider."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as _native

from toolkit.backends import Settings, Tensors

# What ONNX Runtime raises about a model or its inputs. These have no common base but Exception.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    _native.Fail,
    _native.InvalidArgument,
    _native.InvalidGraph,
    _native.NotImplemented,
    _native.RuntimeException,
)


def session_options(settings: Settings) -> Any:
    options = onnxruntime.SessionOptions()
    # Left at 0, the pool follows the host's cores, whatever the quota, and pins itself to them.
    options.intra_op_num_threads = settings.threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    if settings.exact_int8:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if settings.is_served:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if settings.briefly:
        # The caller computes between calls, and needs the cores that idle threads would spin on.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def bare_session(model: Path | bytes, settings: Settings) -> Any:
    return onnxruntime.InferenceSession(
        model, session_options(settings), providers=["CPUExecutionProvider"]
    )


class _Session:
    def __init__(self, model: Path | bytes, settings: Settings) -> None:
        self._session = bare_session(model, settings)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))


def open_session(model: Path | bytes, settings: Settings) -> _Session:
    return _Session(model, settings)


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    """By kind of operator, for one call."""
    options, seconds = session_options(settings), defaultdict[str, float](float)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        for _ in range(calls + 1):
            session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    warm = next(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= warm:
            seconds[event["args"]["op_name"]] += event["dur"] / 1e6 / calls
    return seconds
