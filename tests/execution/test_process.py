import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.waiting import is_alive, wait_until
from toolkit import progress
from toolkit.backends import BACKENDS
from toolkit.builds.environments import running
from toolkit.errors import InputError, SystemFault
from toolkit.execution.process import ProcessWorker

ROOT = Path(__file__).parents[2]


def noisy(path: Path, value: float) -> tuple[Path, float]:
    os.write(1, b"a library's chatter\n")
    with progress.step("Far away", 2) as advance:
        advance(2, "all")
    return path, value


def failing(kind: str) -> None:
    with progress.step("Doomed"):
        if kind == "exit":
            os.write(2, b"last words\n")
            os._exit(7)
        errors = {"input": InputError("Cause.", "Step."), "disk": OSError(28, "No space", "there")}
        raise errors.get(kind, KeyError("bug"))


def sleeping() -> None:
    progress.note("asleep")
    subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"])


class Recorder:
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append((name, *arguments[1:]))


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with ProcessWorker(running(BACKENDS["onnxruntime"].build), 1) as started:
        yield started


def test_values_and_progress_cross_whatever_a_library_prints(worker):
    given = Path(os.fsdecode(b"odd \xff\n.jpg")), float("inf")
    with progress.reporting_to(recorder := Recorder()):
        assert worker.send(noisy, *given).result(60) == given
    assert recorder.calls == [("begin", "Far away", 2), ("update", 2, "all"), ("end", True)]


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("input", InputError, "Cause. Step."),
        ("disk", SystemFault, "disk is full"),
        ("bug", SystemFault, "Unexpected KeyError"),
        ("exit", SystemFault, "exit code 7: last words"),
    ],
)
def test_errors_keep_their_kind_and_close_their_steps(worker, kind, error, message):
    with progress.reporting_to(recorder := Recorder()), pytest.raises(error, match=message):
        worker.send(failing, kind).result(60)
    assert recorder.calls[-1] == ("end", False)


def test_a_busy_worker_and_its_children_end_with_a_killed_parent():
    script = (
        "import logging; logging.basicConfig(level='INFO')\n"
        "from tests.execution.test_process import *\n"
        "ProcessWorker(running(BACKENDS['onnxruntime'].build), 1).send(sleeping).result()"
    )
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=env, stderr=subprocess.PIPE
    ) as parent:
        assert b"asleep" in parent.stderr.readline()
        wait_until(lambda: len(psutil.Process(parent.pid).children(recursive=True)) == 2)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    wait_until(lambda: not any(map(is_alive, family)))
