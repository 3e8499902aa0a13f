"""A session that runs in a worker process, for a backend that this environment cannot run."""

import os
import threading
import weakref
from contextlib import ExitStack, closing
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import BACKENDS, Backend, Session, Settings, Tensors
from toolkit.backends.checks.loading import blaming_the_model, open_checked
from toolkit.bundle import Bundle
from toolkit.execution.process import ProcessWorker
from toolkit.execution.ready import ready_environment
from toolkit.execution.shared_memory import Location, SharedBuffer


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


def _release(resources: ExitStack, owner_pid: int) -> None:
    # A forked child that exits must not end its parent's worker.
    if os.getpid() == owner_pid:
        resources.close()


# The rest runs in the worker, which holds one model for as long as it lives.
_loaded: tuple[Session, SharedBuffer, SharedBuffer]


def _open(
    bundle: Bundle, backend_name: str, settings: Settings, inputs_fd: int, outputs_fd: int
) -> None:
    global _loaded
    session = open_checked(bundle, BACKENDS[backend_name], settings)
    _loaded = session, SharedBuffer.attach(inputs_fd), SharedBuffer.attach(outputs_fd)


def _infer(location: Location) -> Location:
    session, inputs, outputs = _loaded
    with blaming_the_model("run the model"):
        _, (batch,) = inputs.read(location, copy=False)
        return outputs.write(None, [[session.infer(batch)]])
