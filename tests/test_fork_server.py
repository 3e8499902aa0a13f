"""Most tests of the command rely on a forked script behaving as one in a new process does."""

import sys
from contextlib import closing

import pytest

from tests.fork_server import ForkServer


@pytest.fixture(scope="module")
def server():
    with closing(ForkServer([sys.executable, "-P"], "import decimal")) as started:
        yield started


def test_a_script_has_its_own_arguments_variables_folder_and_output(server, tmp_path):
    script = "import os, sys; print(sys.argv[1:], os.environ['WORD'], os.getcwd()); sys.exit('no')"
    done = server.run(script, 1, "é", env={"WORD": "yes"}, cwd=tmp_path)
    assert done.stdout == f"['1', 'é'] yes {tmp_path.resolve()}\n"
    assert (done.returncode, done.stderr) == (1, "no\n")


def test_a_script_leaves_nothing_to_the_next(server):
    script = "import decimal; print(hasattr(decimal, 'seen')); decimal.seen = True"
    assert [server.run(script).stdout for _ in range(2)] == ["False\n"] * 2


def test_exceptions_signals_and_exit_handlers_show(server):
    done = server.run("import atexit; atexit.register(print, 'last'); 1 / 0")
    assert (done.returncode, done.stdout) == (1, "last\n")
    assert "Traceback" in done.stderr
    assert server.run("import signal; signal.raise_signal(9)").returncode == -9


def test_a_variable_that_python_reads_at_start_up_takes_effect(server):
    done = server.run("import sys; print(sys.flags.optimize)", env={"PYTHONOPTIMIZE": "2"})
    assert done.stdout == "2\n"
