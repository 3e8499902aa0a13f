import pytest

import toolkit
from tests.reference import runner_with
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
    return runner_with(CLIENTS, session_home / "clients")
