"""From a backend's name to a worker that runs it: install its build if need be, and prove it."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import ParamSpec, TypeVar

from toolkit import progress
from toolkit.backends import Backend
from toolkit.backends.loading import cpu_kind
from toolkit.builds import environments
from toolkit.builds.environments import Environment
from toolkit.errors import SystemFault, ToolkitError
from toolkit.files import has_passed, record_pass
from toolkit.hardware import default_threads, detect
from toolkit.runners.probe import onnx_probe, run_probe
from toolkit.runners.process import ProcessWorker

P = ParamSpec("P")
R = TypeVar("R")

_PROBE_SECONDS = 600


def prove(backend: Backend, environment: Environment) -> None:
    """Run a small model in a child process, once for each environment and kind of CPU."""
    where = [str(environment.python), dict(environment.versions), cpu_kind(detect())]
    # Writing the small model takes the onnx package, which only the base install is sure to have.
    if not find_spec("onnx") or has_passed(proof := ["probe", backend.name, *where]):
        return
    with (
        progress.step(f"Proving {backend.name} on a small model"),
        ProcessWorker(environment, 1) as worker,
    ):
        try:
            worker.send(run_probe, backend.name, onnx_probe()).result(_PROBE_SECONDS)
        except ToolkitError as error:
            mend = (
                "Run `toolkit clean --builds`, then `toolkit setup`."
                if environment.folder
                else f"Reinstall {environment.build.name} in this Python environment."
            )
            raise SystemFault(
                f"{backend.name} cannot run a small model. {error.message}", mend
            ) from error
    record_pass(proof)


def ready_environment(backend: Backend) -> Environment:
    environment = environments.find(backend.build)
    if environment is None and (reason := backend.build.unsuited(detect())):
        raise SystemFault(f"{backend.name} cannot run here. {reason}", "Use another --backend.")
    if reason := backend.missing_tool():
        raise SystemFault(reason, "Install g++ or clang++, or name one in CXX.")
    environment = environment or environments.install(backend.build)
    prove(backend, environment)
    return environment


def run_job(
    title: str, backend: Backend, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs
) -> R:
    """Call `function` in a new process that has `backend`'s build and the default threads."""
    environment, threads = ready_environment(backend), default_threads(detect())
    # NumPy and the runtime take turns here, so each gets all the cores and neither may spin.
    numpy = {"OPENBLAS_NUM_THREADS": str(threads), "OPENBLAS_THREAD_TIMEOUT": "12"}
    with progress.step(title), ProcessWorker(environment, threads, env=numpy) as worker:
        return worker.send(function, *args, **kwargs).result()
