"""ONNX Runtime's CPU provider."""

import json
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.builds.catalog import ONNX_TOOLS, Build
from toolkit.hardware import Machine
from toolkit.hardware.features import int8_kernels
from toolkit.techniques import ONNX_VARIANTS


def session_options(settings: Settings) -> Any:
    import onnxruntime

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


def inference_session(model: Path | bytes, options: Any) -> Any:
    """Return ONNX Runtime's own session. Only a model given by path can have external weights."""
    import onnxruntime

    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bare_session(model: Path | bytes, settings: Settings) -> Any:
    return inference_session(model, session_options(settings))


class OnnxRuntimeSession:
    def __init__(self, model: Path | bytes, settings: Settings) -> None:
        self._session = bare_session(model, settings)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))


def open_session(model: Path | bytes, settings: Settings) -> OnnxRuntimeSession:
    return OnnxRuntimeSession(model, settings)


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    options, seconds = session_options(settings), defaultdict[str, float](float)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = inference_session(model, options)
        for _ in range(calls + 1):
            session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    # The first call is a warm-up, and is not counted.
    warm = next(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= warm:
            seconds[event["args"]["op_name"]] += event["dur"] / 1e6 / calls
    return seconds


def _purpose(machine: Machine) -> str:
    kernels = int8_kernels(machine)
    detail = f"its int8 kernels use {kernels}" if kernels else "this CPU has no fast int8"
    return f"The default runtime; {detail}."


BACKEND = Backend(
    name="onnxruntime",
    build=Build(
        name="onnxruntime",
        packages=("onnxruntime==1.32.0",),
        purpose=_purpose,
        tools=ONNX_TOOLS,
        env={"ORT_DISABLE_TELEMETRY": "1"},
        # Before 1.30, the int8 kernels that cannot overflow abort the process on some graphs.
        accepts=(("onnxruntime>=1.30", "onnx>=1.19.1", "onnx-ir>=1.2"),),
    ),
    format="onnx",
    variants=tuple(variant for variant in ONNX_VARIANTS if variant != "bf16"),
    open=open_session,
    import_runtime=lambda: import_module("onnxruntime"),
    operator_seconds=operator_seconds,
    is_usual=True,
    is_usual_for_tables=True,
    is_usual_for_boosters=True,
    is_reentrant=True,
    has_exact_int8=True,
)
