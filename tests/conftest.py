import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and CPU captures, which are not part of the project."""
    folder = os.environ.get("TOOLKIT_TEST_DATA")
    if not folder:
        pytest.skip("set TOOLKIT_TEST_DATA to a folder that holds data/ and cpus/")
    return Path(folder).resolve()
