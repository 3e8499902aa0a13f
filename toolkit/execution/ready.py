"""Getting a backend ready: installing its build if necessary, and testing it on a small model."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from statistics import median
from typing import ParamSpec, TypeVar

from toolkit import progress
from toolkit.backends import Activity, Backend
from toolkit.builds import environments
from toolkit.builds.environments import Environment
from toolkit.builds.settings import cpu_kind, record_switch, switch_value, variables
from toolkit.bundle import MODEL_FILES
from toolkit.errors import SystemFault, ToolkitError
from toolkit.execution.channel import Worker
from toolkit.execution.probe import onnx_probe, run_probe, time_blocks
from toolkit.execution.process import ProcessWorker
from toolkit.files import finding, has_passed, record_pass
from toolkit.hardware import default_threads, detect

P = ParamSpec("P")
R = TypeVar("R")

_PROBE_SECONDS = 600
_SWITCH_ROUNDS = 7


def can_prove(backend: Backend) -> bool:
    """Say whether a small test model can be written in the backend's format."""
    # That takes the onnx package, which only the base install is sure to have.
    return backend.format in MODEL_FILES and find_spec("onnx") is not None


def prove(backend: Backend, environment: Environment) -> Activity | None:
    """Run a small model in a child process, once for each environment and kind of CPU.

    Returns whether the backend's optional kernel library was used, if it has one.
    """
    if not can_prove(backend):
        return None
    machine, threads = detect(), default_threads(detect())
    try:
        settle_switch(backend, threads, lambda env: ProcessWorker(environment, threads, env=env))
        where = [str(environment.python), dict(environment.versions), cpu_kind(machine)]
        test_key = ["probe", backend.name, *where, variables(backend.build, machine)]
        if not has_passed(test_key):
            with (
                progress.step(f"Testing {backend.name} on a small model"),
                ProcessWorker(environment, 1) as worker,
            ):
                found = worker.send(run_probe, backend.name, onnx_probe()).result(_PROBE_SECONDS)
            record_pass(test_key, found and asdict(found))
            return found
    except ToolkitError as error:
        remedy = (
            "Run `toolkit clean --builds`, then `toolkit setup`."
            if environment.folder
            else f"Reinstall {environment.build.name} in this Python environment."
        )
        raise SystemFault(
            f"{backend.name} cannot run a small model. {error.message}", remedy
        ) from error
    return Activity(**known) if (known := finding(test_key)) else None


def settle_switch(
    backend: Backend, threads: int, start: Callable[[dict[str, str]], Worker]
) -> None:
    """Find the fastest value of the build's switch, once for each kind of CPU."""
    switch, machine = backend.build.switch, detect()
    if switch is None or switch_value(backend.build, machine):
        return
    with progress.step(f"Timing {backend.name} with each {switch.variable}"), ExitStack() as stack:
        workers = {own: stack.enter_context(start({switch.variable: own})) for own in switch.values}
        times: dict[str, list[float]] = {value: [] for value in workers}
        for _ in range(_SWITCH_ROUNDS):
            for value, worker in workers.items():
                reply = worker.send(time_blocks, backend.name, threads)
                times[value].append(reply.result(_PROBE_SECONDS))
    record_switch(backend.build, machine, min(times, key=lambda value: median(times[value])))


def ready_environment(backend: Backend) -> Environment:
    """Return a tested environment for the backend, installing its build if there is none."""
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
