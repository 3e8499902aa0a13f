"""A fixture that runs jobs in the test's process, for tests in which the worker is not the point.

A new worker takes longer to import its libraries than most jobs take on a tiny model.
"""

from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from toolkit.execution import ready


def _call_here(function, *args, **kwargs):
    future = Future()
    future.set_result(function(*args, **kwargs))
    return future


@pytest.fixture(autouse=True)
def inline_jobs(monkeypatch):
    """A build that has an environment of its own still gets a real worker."""
    start_worker = ready.ProcessWorker

    def start(environment, *args, **kwargs):
        if environment.folder:
            return start_worker(environment, *args, **kwargs)
        return nullcontext(SimpleNamespace(send=_call_here))

    monkeypatch.setattr(ready, "ProcessWorker", start)
