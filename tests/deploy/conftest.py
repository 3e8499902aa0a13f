import gc
import os
import subprocess
import warnings

import pytest

import toolkit
from toolkit.errors import ToolkitError
from toolkit.execution.engine import connect


@pytest.fixture(scope="session")
def engine(session_home):
    try:
        with connect() as connected:
            yield connected
    except ToolkitError as error:
        # Where the services were started, a skip would hide that they are broken.
        if "TOOLKIT_TEST_REGISTRY" in os.environ:
            raise
        reason = error.message
    else:
        return
    # The docker SDK leaves open the socket that failed to connect, which would fail a later test.
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()
    pytest.skip(f"needs a container engine: {reason}")


@pytest.fixture(scope="session")
def service():
    def lookup(name):
        return os.environ.get(name) or pytest.skip(f"needs {name}, which .ci/services sets")

    return lookup


@pytest.fixture(scope="session")
def image(engine, colour_bundle):
    """An image that holds the colour model."""
    return toolkit.build(colour_bundle.path, tags="localhost/toolkit-test:colours")


@pytest.fixture(scope="session")
def docker_run(engine):
    def run(reference, command, **options):
        container = engine.client.containers.run(
            reference, command, detach=True, network_mode="none", **options
        )
        try:
            code = container.wait(timeout=300)["StatusCode"]
            out, err = container.logs(stderr=False), container.logs(stdout=False)
        finally:
            container.remove(force=True)
        return subprocess.CompletedProcess(command, code, out.decode(), err.decode())

    return run
