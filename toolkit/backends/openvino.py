"""OpenVINO's CPU plugin, reading ONNX."""

import sys
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.builds.catalog import Build
from toolkit.hardware import Machine
from toolkit.hardware.features import int8_kernels
from toolkit.techniques import ONNX_VARIANTS


def import_openvino() -> Any:
    # Importing openvino sends a usage event, unless its telemetry module cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _infer_request(model: Path, settings: Settings, *, profiled: bool = False) -> Any:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": settings.threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
        # It would otherwise turn to bf16 or f16 wherever the CPU has them.
        "INFERENCE_PRECISION_HINT": "bf16" if settings.bf16 else "f32",
        "PERF_COUNT": profiled,
    }
    return import_openvino().Core().compile_model(str(model), "CPU", config).create_infer_request()


class _Session:
    def __init__(self, model: Path, settings: Settings) -> None:
        self._request = _infer_request(model, settings)
        self._lock = threading.Lock()

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        with self._lock:
            results = self._request.infer(dict(inputs))
        return {name: value for port, value in results.items() for name in port.get_names()}


def _operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    request = _infer_request(model, settings, profiled=True)
    seconds = defaultdict[str, float](float)
    for _ in range(calls + 1):
        request.infer(dict(inputs))
    # OpenVINO reports each node's mean over the calls.
    for node in request.profiling_info:
        seconds[node.node_type] += node.real_time.total_seconds()
    return {kind: total for kind, total in seconds.items() if total}


def _purpose(machine: Machine) -> str:
    if machine.vendor == "Intel":
        return f"Intel's own runtime, with {int8_kernels(machine) or 'SSE'} kernels for this CPU."
    return "Made for Intel, but it runs on this CPU and wins on some models; bench decides."


BACKEND = Backend(
    name="openvino",
    build=Build("openvino", ("openvino==2026.5.1",), _purpose, pythons=">=3.11,<3.15"),
    format="onnx",
    variants=ONNX_VARIANTS,
    open=_Session,
    import_runtime=import_openvino,
    operator_seconds=_operator_seconds,
    is_usual=True,
)
