import subprocess
import sys
import venv

import pytest
from filelock import FileLock

import toolkit
from tests.serving.servers import ANY_PORTS

CLIENTS = ("tritonclient[http,grpc]==2.75.0", "kserve==0.21.0")
SEARCH_CLIENTS = ("openai==3.76.1", "langchain-openai==1.8.11", "cohere==7.4.0")


@pytest.fixture(scope="module")
def server(colour_bundle, text_bundle):
    with toolkit.Server(
        [colour_bundle.path, text_bundle.path], max_body=1 << 20, **ANY_PORTS
    ) as own:
        yield own


@pytest.fixture(scope="session")
def in_clients(session_home):
    """Run a script with the real clients, whose pins do not fit beside toolkit's."""
    return runner_with(CLIENTS, session_home / "clients")


@pytest.fixture(scope="session")
def in_search_clients(session_home):
    return runner_with(SEARCH_CLIENTS, session_home / "search-clients")


def runner_with(packages, folder):
    python = folder / "bin/python"
    with FileLock(f"{folder}.lock"):
        if not (done := folder / "done").exists():
            venv.create(folder, symlinks=True)
            pip = sys.executable, "-m", "pip", "--python", python
            subprocess.run([*pip, "install", "-q", "--no-compile", *packages], check=True)
            done.touch()

    def run(script, *arguments):
        command = [python, "-I", "-c", script, *map(str, arguments)]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    return run
