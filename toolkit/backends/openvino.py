"""OpenVINO's CPU plugin, reading ONNX."""

import sys
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors

# Importing openvino sends a usage event, unless this module refuses to import.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino  # noqa: E402


def _request(model: Path, settings: Settings, **more: object) -> Any:
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": settings.threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
        # It would otherwise turn to bf16 or f16 wherever the CPU has them.
        "INFERENCE_PRECISION_HINT": "bf16" if settings.bf16 else "f32",
    }
    return openvino.Core().compile_model(str(model), "CPU", config | more).create_infer_request()


class _Session:
    def __init__(self, model: Path, settings: Settings) -> None:
        self._request = _request(model, settings)
        self._one_at_a_time = threading.Lock()

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        with self._one_at_a_time:
            results = self._request.infer(dict(inputs))
        return {name: value for port, value in results.items() for name in port.get_names()}


def open_session(model: Path, settings: Settings) -> _Session:
    return _Session(model, settings)


def operator_seconds(
    model: Path, settings: Settings, inputs: Tensors, calls: int
) -> dict[str, float]:
    """By kind of operator, for one call. OpenVINO keeps the mean itself."""
    request, seconds = _request(model, settings, PERF_COUNT=True), defaultdict[str, float](float)
    for _ in range(calls + 1):
        request.infer(dict(inputs))
    for node in request.profiling_info:
        seconds[node.node_type] += node.real_time.total_seconds()
    return {name: own for name, own in seconds.items() if own}
