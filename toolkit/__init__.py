"""Find the fastest accurate way to run a model on a CPU."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolkit.errors import GateError, InputError, SystemFault, ToolkitError
    from toolkit.hardware import detect
    from toolkit.inference.loader import batches
    from toolkit.inference.model import load
    from toolkit.inference.pipelines import pipeline
    from toolkit.measure.bench import bench
    from toolkit.measure.compare import compare
    from toolkit.measure.deployment import kube
    from toolkit.measure.evaluate import evaluate
    from toolkit.report.writing import write_report
    from toolkit.runners.setup import setup
    from toolkit.serve.server import Server
    from toolkit.tuning.tune import tune
    from toolkit.zoo.get import get
    from toolkit.zoo.images import build, dockerfile

__version__ = "0.1.0"
__all__ = [
    "GateError",
    "InputError",
    "Server",
    "SystemFault",
    "ToolkitError",
    "batches",
    "bench",
    "build",
    "compare",
    "detect",
    "dockerfile",
    "evaluate",
    "get",
    "kube",
    "load",
    "pipeline",
    "setup",
    "tune",
    "write_report",
]

# Both libraries read these as they are imported. Workers inherit them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Imported on first use: `toolkit --help` and a worker must not pay for all of them.
_MODULES = {
    "Server": "serve.server",
    "batches": "inference.loader",
    "bench": "measure.bench",
    "build": "zoo.images",
    "compare": "measure.compare",
    "kube": "measure.deployment",
    "write_report": "report.writing",
    "detect": "hardware",
    "dockerfile": "zoo.images",
    "evaluate": "measure.evaluate",
    "get": "zoo.get",
    "load": "inference.model",
    "pipeline": "inference.pipelines",
    "setup": "runners.setup",
    "tune": "tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(import_module(f"toolkit.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
