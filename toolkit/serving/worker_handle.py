"""The server's handle on one worker process, which holds one instance of a model."""

import asyncio
import json
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from toolkit.backends import Backend, Tensors
from toolkit.builds.environments import Environment
from toolkit.bundle import Bundle
from toolkit.execution.process import ProcessWorker
from toolkit.execution.shared_memory import SharedBuffer
from toolkit.serving import model_worker
from toolkit.serving.model_worker import (
    AUDITED,
    CANCEL,
    LOCATION,
    TEXT_PIECE,
    Batch,
    BatchResult,
    Capabilities,
)

_LOAD_SECONDS = 1800


class WorkerHandle:
    """Batches and results go through shared memory, and a socket says where each one lies."""

    def __init__(self, environment: Environment, threads: int, cpus: Sequence[int] | None) -> None:
        self._threads = threads
        with ExitStack() as stack:
            self._socket, worker_socket = socket.socketpair()
            stack.enter_context(self._socket)
            with worker_socket:
                self._inputs = stack.enter_context(closing(SharedBuffer.create()))
                self._outputs = stack.enter_context(closing(SharedBuffer.create()))
                self._fds = worker_socket.fileno(), self._inputs.fileno(), self._outputs.fileno()
                worker = ProcessWorker(environment, threads, cpus, self._fds)
            self._worker = stack.enter_context(worker)
            self._resources = stack.pop_all()

    def load(self, bundle: Bundle, backend: Backend, audit: float) -> Capabilities:
        """Load the model in the worker. This blocks, so call it outside the event loop."""
        reply = self._worker.send(model_worker.load_model, bundle, backend.name, self._threads)
        capabilities = reply.result(_LOAD_SECONDS)
        self._worker.send(model_worker.serve_batches, *self._fds, audit)
        return capabilities

    def watch(
        self,
        on_result: Callable[[BatchResult, Sequence[Tensors]], None],
        on_audit: Callable[[bool], None],
        on_text: Callable[[int, str], None],
        on_death: Callable[[], None],
    ) -> None:
        """Have the event loop call back when the worker has a result, an audit or text, or dies."""

        def on_readable() -> None:
            try:
                packed = self._socket.recv(LOCATION.size, socket.MSG_WAITALL)
            except OSError:
                packed = b""
            if len(packed) < LOCATION.size:
                on_death()
            elif (location := LOCATION.unpack(packed))[0] == AUDITED:
                on_audit(bool(location[1]))
            elif location[0] == TEXT_PIECE:
                # If the worker dies on the way, the next call reports that.
                with suppress(OSError, ValueError):
                    on_text(*json.loads(self._socket.recv(location[1], socket.MSG_WAITALL)))
            else:
                result, outputs = self._outputs.read(location, copy=True)
                on_result(BatchResult(*result), outputs)

        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket, on_readable)
        self._resources.callback(loop.remove_reader, self._socket)

    def send(self, batch: Batch, inputs: Sequence[Tensors]) -> None:
        """Start a batch. `inputs` has each request's tensors, unless the batch has instances."""
        location = self._inputs.write(tuple(batch), [inputs] if inputs else [])
        # If the worker has died, `watch` reports that.
        with suppress(OSError):
            self._socket.sendall(LOCATION.pack(*location))

    def cancel(self, row: int) -> None:
        """Stop generating the answer to this row of the running batch."""
        with suppress(OSError):
            self._socket.sendall(LOCATION.pack(CANCEL, row))

    def kill(self) -> None:
        self._worker.kill()

    def close(self) -> None:
        self._resources.close()
