import os
import signal
import socket
import sys
import warnings
from contextlib import closing
from pathlib import Path

import pytest

import toolkit
from tests import redundant, reference, search, tiny, topics
from tests.fork_server import ForkServer, run_process
from tests.outcomes import Ran
from toolkit.backends import BACKENDS
from toolkit.execution.ready import ready_environment

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests start thousands of processes, each of which would otherwise compile what it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A test gets a marker from the fixtures that it uses, directly or through others.
FIXTURES_BY_MARKER = {
    "real": {
        "in_torch",
        "in_tensorflow",
        "in_transformers",
        "in_transformers_4",
        "in_clients",
        "in_search_clients",
    },
    "services": {"engine", "service", "cluster"},
}
# These run first, so that no core is left idle at the end while another works through one of them.
LONGEST_FIRST = (
    "tests/real/",
    "tests/test_manual.py",
    "tests/deploy/",
    "tests/convert/",
    "tests/tuning/",
    "tests/serving/",
    "tests/commands/",
)
# The package itself is left out, so that each command still has to import what it needs of it.
COMMAND_IMPORTS = (
    "import click, filelock, numpy, onnx, onnx_ir, onnxruntime, PIL.Image, psutil, pydantic.main, "
    "rich.console, rich.table, tokenizers"
)
COMMAND_SCRIPT = "import runpy; runpy.run_module('toolkit', run_name='__main__', alter_sys=True)"


# Before pytest's own hook, which selects by marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, fixtures in FIXTURES_BY_MARKER.items():
            if fixtures.intersection(item.fixturenames):
                item.add_marker(marker)
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in LONGEST_FIRST])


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
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The workers share one home, so that each build is installed once.
        run_folder = run_folder.parent
    folder = Path(os.environ.get("TOOLKIT_TEST_HOME") or run_folder / "toolkit-home")
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLKIT_HOME", str(folder))
        for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
            patch.delenv(name, raising=False)
        yield folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty TOOLKIT_HOME."""
    monkeypatch.setenv("TOOLKIT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def cli():
    """Run the real command in a process of its own, which is forked to save the imports.

    With a `program` to run instead, or any other option of subprocess.run, it is started afresh.
    """

    def run(*arguments, env=None, cwd=None, program=None, **options):
        if program or options:
            command = [*(program or [sys.executable, "-m", "toolkit"]), *arguments]
            done = run_process(command, env, cwd=cwd, **options)
        else:
            done = server.run(COMMAND_SCRIPT, *arguments, env=env, cwd=cwd)
        return Ran(done.returncode, done.stdout, done.stderr)

    with closing(ForkServer([sys.executable, "-P"], COMMAND_IMPORTS)) as server:
        yield run


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A tiny convolutional model that names an image's main colour, with its files and data."""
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
    """A tiny encoder whose heads and neurons come in identical pairs, with texts for it."""
    return redundant.encoder_project(tmp_path_factory.mktemp("twins"))


@pytest.fixture(scope="session")
def topic_project(tmp_path_factory):
    """A tiny text classifier that has easy and hard inputs, with unlabelled texts for it."""
    return topics.project(tmp_path_factory.mktemp("topics"))


@pytest.fixture(scope="session")
def topic_bundle(topic_project):
    return toolkit.get(topic_project.model, variant="float", **topic_project.description).bundle


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return search.embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def embedder_bundle(embedder):
    return toolkit.get(embedder.model, variant="float", **embedder.description).bundle


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return search.reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="session")
def reranker_bundle(reranker):
    return toolkit.get(reranker.model, variant="float", **reranker.description).bundle


@pytest.fixture(scope="session")
def cascade_bundle(topic_bundle):
    """That classifier in int8, with an early exit."""
    return topics.with_exit(toolkit.get(topic_bundle.path, variant="int8").bundle, topic_bundle)


def python_of(backend):
    """The command for Python in a backend's build, which is installed if need be."""
    return [ready_environment(BACKENDS[backend]).python, "-I"]


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def in_torch(session_home):
    """Run a script in the torch build, and return what it prints."""
    python = python_of("torch")
    return lambda script, *arguments: output_of(run_process([*python, "-c", script, *arguments]))


@pytest.fixture(scope="session")
def in_tensorflow(session_home):
    """Run a script in the tensorflow build, and return what it prints."""
    python = python_of("tensorflow")
    return lambda script, *arguments: output_of(run_process([*python, "-c", script, *arguments]))


@pytest.fixture(scope="session")
def in_transformers(session_home):
    """Like `in_torch`, but transformers is imported once for all scripts."""
    with closing(ForkServer(python_of("torch"), "import transformers.pipelines")) as server:
        yield lambda script, *arguments: output_of(server.run(script, *arguments))


@pytest.fixture(scope="session")
def in_transformers_4(session_home):
    """Like `in_transformers`, with transformers 4, sentence-transformers and seqeval."""
    folder = reference.install_beside(session_home / "transformers-4", reference.TRANSFORMERS_4)
    path = f"import sys; sys.path.insert(0, {str(folder)!r})\n"
    with closing(ForkServer(python_of("torch"), path + "import transformers.pipelines")) as server:
        yield lambda script, *arguments: output_of(server.run(path + script, *arguments))


@pytest.fixture(scope="session")
def in_search_clients(session_home):
    """Run a script with the clients of OpenAI, LangChain and Cohere."""
    return reference.runner_with(reference.SEARCH_CLIENTS, session_home / "search-clients")


@pytest.fixture
def closed_port():
    """A loopback port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def as_transformers(in_transformers, tmp_path, request):
    """Make the same calls of toolkit's pipeline and of transformers', and compare the results."""

    def compare(task, model, calls, **options):
        checkpoint = reference.checkpoint_of(model) if isinstance(model, str) else model
        run_script = in_transformers
        if task == "question-answering":
            run_script = request.getfixturevalue("in_transformers_4")
        want = reference.pipeline_results(run_script, tmp_path, task, checkpoint, calls, options)
        with toolkit.pipeline(task, model, **options) as ours, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* were cut to")
            reference.assert_alike([ours(*arguments, **named) for arguments, named in calls], want)
        return want

    return compare
