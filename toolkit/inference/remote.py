"""A session in a lasting worker. Tensors cross through a file in memory that both ends hold."""

import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import BACKENDS, Backend, Session, Settings, Tensors
from toolkit.backends.checks.loading import blaming_the_model, open_checked
from toolkit.bundle import Bundle
from toolkit.execution.process import ProcessWorker
from toolkit.execution.ready import ready_environment


@dataclass(frozen=True)
class Slot:
    """One tensor in the shared file, where they lie end to end."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class RemoteSession:
    def __init__(self, bundle: Bundle, backend: Backend, settings: Settings) -> None:
        environment = ready_environment(backend)
        self._shared = memory_file()
        self._worker = ProcessWorker(
            environment, settings.threads, pass_fds=[self._shared.fileno()]
        )
        self._one_at_a_time = threading.Lock()
        self.close = weakref.finalize(self, _release, self._worker, self._shared, os.getpid())
        try:
            self._worker.send(_open, bundle, backend.name, settings, self._shared.fileno()).result()
        except BaseException:
            self.close()
            raise

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        with self._one_at_a_time:
            slots = self._worker.send(_infer, _write(self._shared, inputs)).result()
            return _read(self._shared, slots)


def _release(worker: ProcessWorker, shared: IO[bytes], owner: int) -> None:
    # A forked child that exits must not take its parent's worker with it.
    if os.getpid() == owner:
        worker.close()
        shared.close()


def memory_file() -> IO[bytes]:
    # Unlike /dev/shm, this is not held to 64 MB in a container, and cannot be left behind.
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("toolkit"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _write(shared: IO[bytes], tensors: Tensors) -> list[Slot]:
    shared.seek(0)
    tensors = {k: v.astype(str) if v.dtype == object else v for k, v in tensors.items()}
    for value in tensors.values():
        unwritten = np.ravel(value).view(np.uint8).data
        while unwritten:
            unwritten = unwritten[shared.write(unwritten) :]
    return [Slot(name, value.dtype.str, value.shape) for name, value in tensors.items()]


def _read(shared: IO[bytes], slots: list[Slot]) -> dict[str, NDArray[Any]]:
    shared.seek(0)
    return {
        slot.name: np.fromfile(shared, slot.dtype, int(np.prod(slot.shape))).reshape(slot.shape)
        for slot in slots
    }


# The rest runs in the worker, which holds one model for as long as it lives.
_held: tuple[Session, IO[bytes]]


def _open(bundle: Bundle, backend_name: str, settings: Settings, descriptor: int) -> None:
    global _held
    session = open_checked(bundle, BACKENDS[backend_name], settings)
    _held = session, os.fdopen(descriptor, "r+b", buffering=0)


def _infer(slots: list[Slot]) -> list[Slot]:
    session, shared = _held
    with blaming_the_model("run the model"):
        return _write(shared, session.infer(_read(shared, slots)))
