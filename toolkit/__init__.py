"""Find the fastest accurate way to run a model on a CPU."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolkit.commands.apply import apply
    from toolkit.commands.bench import bench
    from toolkit.commands.build import build, dockerfile
    from toolkit.commands.compare import compare
    from toolkit.commands.evaluate import evaluate
    from toolkit.commands.get import get
    from toolkit.commands.init import init
    from toolkit.commands.kube import kube
    from toolkit.commands.report import write_report
    from toolkit.commands.setup import setup
    from toolkit.commands.tune import tune
    from toolkit.errors import GateError, InputError, SystemFault, ToolkitError
    from toolkit.hardware import detect
    from toolkit.inference.loader import batches
    from toolkit.inference.model import load
    from toolkit.inference.pipelines import pipeline
    from toolkit.serving.server import Server

__version__ = "0.1.0"
__all__ = [
    "GateError",
    "InputError",
    "Server",
    "SystemFault",
    "ToolkitError",
    "apply",
    "batches",
    "bench",
    "build",
    "compare",
    "detect",
    "dockerfile",
    "evaluate",
    "get",
    "init",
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
    "Server": "serving.server",
    "apply": "commands.apply",
    "init": "commands.init",
    "batches": "inference.loader",
    "bench": "commands.bench",
    "build": "commands.build",
    "compare": "commands.compare",
    "kube": "commands.kube",
    "write_report": "commands.report",
    "detect": "hardware",
    "dockerfile": "commands.build",
    "evaluate": "commands.evaluate",
    "get": "commands.get",
    "load": "inference.model",
    "pipeline": "inference.pipelines",
    "setup": "commands.setup",
    "tune": "commands.tune",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(import_module(f"toolkit.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
