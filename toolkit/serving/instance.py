"""The front's end of one worker."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from toolkit.backends import Backend, Tensors
from toolkit.builds.environments import Environment
from toolkit.bundle import Bundle
from toolkit.execution.process import ProcessWorker
from toolkit.execution.shared_memory import PLACE, Shelf
from toolkit.inference.remote import memory_file
from toolkit.serving import model_worker

_LOAD_SECONDS = 1800


class Instance:
    def __init__(self, environment: Environment, threads: int, cpus: Sequence[int] | None) -> None:
        self._threads = threads
        self._loop: asyncio.AbstractEventLoop | None = None
        with ExitStack() as stack:
            self._link, theirs = socket.socketpair()
            stack.enter_context(self._link)
            files = [stack.enter_context(memory_file()) for _ in range(2)]
            self._descriptors = [theirs.fileno(), *(own.fileno() for own in files)]
            self._requests, self._replies = map(Shelf, self._descriptors[1:])
            with theirs:
                worker = ProcessWorker(environment, threads, cpus, self._descriptors)
            self._worker = stack.enter_context(worker)
            self._resources = stack.pop_all()

    def load(self, bundle: Bundle, backend: Backend) -> model_worker.Readiness:
        """This blocks, so it is for another thread than the loop's."""
        reply = self._worker.send(model_worker.open_model, bundle, backend.name, self._threads)
        readiness = reply.result(_LOAD_SECONDS)
        self._worker.send(model_worker.answer_forever, *self._descriptors)
        return readiness

    def watch(
        self, on_reply: Callable[[Any, list[Any]], None], on_death: Callable[[], None]
    ) -> None:
        def readable() -> None:
            place = b""
            with suppress(OSError):
                place = self._link.recv(PLACE.size, socket.MSG_WAITALL)
            if len(place) < PLACE.size:
                on_death()
                return
            message, groups = self._replies.get(place)
            on_reply(
                message, [{name: value.copy() for name, value in own.items()} for own in groups]
            )

        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._link, readable)

    def send(self, message: object, group: Sequence[Tensors]) -> None:
        place = self._requests.put(message, [group] if group else [])
        # If it has died, the watcher says so.
        with suppress(OSError):
            self._link.sendall(place)

    def kill(self) -> None:
        self._worker.kill()

    def close(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._link)
            self._loop = None
        self._resources.close()
