import json
import os
import signal
import socket
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest

import toolkit
from tests import redundant, reference, tiny
from toolkit.backends import BACKENDS
from toolkit.execution.ready import ready_environment

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and CPU captures, which are not part of the project."""
    folder = os.environ.get("TOOLKIT_TEST_DATA")
    if not folder:
        pytest.skip("set TOOLKIT_TEST_DATA to a folder that holds data/ and cpus/")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Tests never touch the user's cache. TOOLKIT_TEST_HOME keeps builds from run to run."""
    folder = Path(os.environ.get("TOOLKIT_TEST_HOME") or tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLKIT_HOME", str(folder))
        yield folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty TOOLKIT_HOME."""
    monkeypatch.setenv("TOOLKIT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        document = json.loads(self.out)
        assert document["schema"] == 1
        return document

    def refused(self, code, *phrases):
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err
        assert "Unexpected" not in self.err
        for phrase in phrases:
            assert phrase in self.err


@pytest.fixture(scope="session")
def cli():
    """Run the real command, in a process of its own."""

    def run(*arguments, env=None, program=(sys.executable, "-m", "toolkit"), **options):
        done = subprocess.run(
            [*program, *map(str, arguments)],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=1500,
            **options,
        )
        return Ran(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A tiny convolutional model that names a photo's main colour, with its files and data."""
    return tiny.colour_project(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="session")
def colour_bundle(colours):
    return toolkit.get(colours.model, variant="float", **colours.description).bundle


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """A tiny transformer with its tokenizer."""
    return tiny.text_project(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def text_bundle(words):
    return toolkit.get(words.model, variant="float", **words.description).bundle


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """A tiny encoder that can spare half of itself, with labelled and unlabelled texts."""
    return redundant.encoder_project(tmp_path_factory.mktemp("twins"))


@pytest.fixture(scope="session")
def in_torch(session_home):
    """Run a script with the real torch and transformers, and return what it prints."""
    return _script_runner("torch")


@pytest.fixture(scope="session")
def in_tensorflow(session_home):
    return _script_runner("tensorflow")


def _script_runner(backend):
    python = ready_environment(BACKENDS[backend]).python

    def run(script, *arguments):
        command = [python, "-I", "-c", script, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def closed_port():
    """A loopback port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="session")
def older(session_home):
    """A folder with transformers 4, sentence-transformers and seqeval, for the torch build."""
    return reference.install_beside(session_home / "older", reference.OLDER)


@pytest.fixture
def as_transformers(in_torch, tmp_path, request):
    """Make the same calls of toolkit's pipeline and of transformers', and compare the results."""

    def compare(task, model, calls, **options):
        checkpoint = reference.checkpoint_of(model) if isinstance(model, str) else model
        older = request.getfixturevalue("older") if task == "question-answering" else None
        want = reference.their_results(
            in_torch, tmp_path, task, checkpoint, calls, older, **options
        )
        with toolkit.pipeline(task, model, **options) as ours, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* were cut to")
            reference.assert_alike([ours(*arguments, **named) for arguments, named in calls], want)
        return want

    return compare
