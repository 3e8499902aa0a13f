from pathlib import Path

import pytest

from tests.fork_server import run_process
from toolkit.backends import BACKENDS
from toolkit.execution.ready import ready_environment
from toolkit.files import PACKAGE, locked


@pytest.fixture(scope="session")
def boosters_python(session_home):
    """The Python of the build that has XGBoost, LightGBM and CatBoost."""
    return ready_environment(BACKENDS["boosters"]).python


@pytest.fixture(scope="session")
def fitted(boosters_python, tmp_path_factory, worker_id):
    """The folder that fit_models.py fills. Workers share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "boosted-models"
    with locked("test-boosted-models", "fitting the boosted models"):
        if not folder.exists():
            script, staging = Path(__file__).with_name("fit_models.py"), base / "fitting"
            env = {"PYTHONPATH": str(PACKAGE.parent), "OMP_NUM_THREADS": "1"}
            done = run_process([boosters_python, script, staging], env)
            assert done.returncode == 0, done.stderr
            staging.rename(folder)
    return folder
