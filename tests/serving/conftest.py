import subprocess
import sys
import venv

import pytest
from filelock import FileLock

import toolkit
from tests.serving.servers import ANY_PORTS

CLIENTS = ("tritonclient[http,grpc]==2.75.0", "kserve==0.21.0")


@pytest.fixture(scope="module")
def server(colour_bundle, text_bundle):
    with toolkit.Server(
        [colour_bundle.path, text_bundle.path], max_body=1 << 20, **ANY_PORTS
    ) as own:
        yield own


@pytest.fixture(scope="session")
def in_clients(session_home):
    """Run a script with the real clients, whose pins do not fit beside toolkit's."""
    python = session_home / "clients/bin/python"
    with FileLock(session_home / "clients.lock"):
        if not (done := session_home / "clients/done").exists():
            venv.create(session_home / "clients", symlinks=True)
            pip = sys.executable, "-m", "pip", "--python", python
            subprocess.run([*pip, "install", "-q", "--no-compile", *CLIENTS], check=True)
            done.touch()

    def run(script, *arguments):
        command = [python, "-I", "-c", script, *map(str, arguments)]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    return run
