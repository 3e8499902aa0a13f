"""A session that runs in a worker process, for a backend that this environment cannot run."""

import json
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any

from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import BACKENDS, Backend, Session, Settings, Tensors
from toolkit.backends.checks.loading import blaming_the_model, open_checked
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.execution.process import ProcessWorker
from toolkit.execution.ready import ready_environment
from toolkit.execution.shared_memory import Location, SharedBuffer
from toolkit.processors.runner import BatchRunner
from toolkit.tasks import Prediction, Task, task_of


class RemoteSession:
    """A model in a worker. Threads may share it, and their calls run one at a time."""

    def __init__(self, bundle: Bundle, backend: Backend, settings: Settings) -> None:
        environment = ready_environment(backend)
        self._lock = threading.Lock()
        with ExitStack() as stack:
            self._inputs = stack.enter_context(closing(SharedBuffer.create()))
            self._outputs = stack.enter_context(closing(SharedBuffer.create()))
            descriptors = self._inputs.fileno(), self._outputs.fileno()
            self._worker = stack.enter_context(
                ProcessWorker(environment, settings.threads, pass_fds=descriptors)
            )
            self._worker.send(_open, bundle, backend.name, settings, *descriptors).result()
            self.close = weakref.finalize(self, _release, stack.pop_all(), os.getpid())

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        with self._lock:
            location = self._worker.send(_infer, self._inputs.write(None, [[inputs]])).result()
            _, (outputs,) = self._outputs.read(location, copy=True)
            return outputs

    def predict(self, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        """Run the whole task in the worker, as an engine needs, and report to `runner`."""
        with self._lock, progress.reporting_to(_ToRunner(runner)):
            location = self._inputs.write(examples, [])
            reply = self._worker.send(_predict, location, runner.max_rows, bool(runner.on_text))
            predictions: list[Prediction] = self._outputs.read(reply.result(), copy=True)[0]
            return predictions


class _ToRunner:
    """A Reporter for `_predict`, whose one step has each new piece of text as its detail."""

    def __init__(self, runner: BatchRunner) -> None:
        self._runner, self.note = runner, progress.current().note

    def begin(self, step: int, title: str, total: float | None) -> None:
        pass

    def update(self, step: int, advance: float, detail: str) -> None:
        if detail and self._runner.on_text:
            self._runner.on_text(*json.loads(detail))
        else:
            self._runner.advance(advance)

    def end(self, step: int, ok: bool) -> None:
        pass


def _release(resources: ExitStack, owner_pid: int) -> None:
    # A forked child that exits must not end its parent's worker.
    if os.getpid() == owner_pid:
        resources.close()


# The rest runs in the worker, which holds one model for as long as it lives.
_loaded: tuple[Session, SharedBuffer, SharedBuffer]
_task: Callable[[], Task]


def _open(
    bundle: Bundle, backend_name: str, settings: Settings, inputs_fd: int, outputs_fd: int
) -> None:
    global _loaded, _task
    _task = cache(partial(task_of, bundle))
    session = open_checked(bundle, BACKENDS[backend_name], settings)
    _loaded = session, SharedBuffer.attach(inputs_fd), SharedBuffer.attach(outputs_fd)


def _infer(location: Location) -> Location:
    session, inputs, outputs = _loaded
    with blaming_the_model("run the model"):
        _, (batch,) = inputs.read(location, copy=False)
        return outputs.write(None, [[session.infer(batch)]])


def _predict(location: Location, max_rows: int | None, is_streamed: bool) -> Location:
    (session, inputs, outputs), task = _loaded, _task()
    with blaming_the_model(f"run {task.info.name}"), progress.step("Predicting") as advance:

        def send(index: int, text: str) -> bool:
            advance(0, json.dumps([index, text]))
            return False

        on_text = send if is_streamed else None
        with BatchRunner(task.info, session, advance, max_rows=max_rows, on_text=on_text) as runner:
            return outputs.write(task.predict(runner, inputs.read(location, copy=False)[0]), [])
