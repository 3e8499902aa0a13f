"""Several sessions of one model, for a backend whose session takes one call at a time."""

import threading
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Session, Tensors
from toolkit.inference.remote import RemoteSession


class SessionPool:
    """Runs up to `size` calls at once. It opens another session only when all others are busy."""

    def __init__(self, open_session: Callable[[], Session], size: int) -> None:
        self._open, self._turns = open_session, threading.Semaphore(size)
        self.sessions = [open_session()]
        self._idle = self.sessions.copy()

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        with self._turns:
            try:
                session = self._idle.pop()
            except IndexError:
                self.sessions.append(session := self._open())
            try:
                return session.infer(inputs)
            finally:
                self._idle.append(session)

    def close(self) -> None:
        for session in self.sessions:
            if isinstance(session, RemoteSession):
                session.close()
