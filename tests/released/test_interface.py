"""Every option, parameter, attribute, JSON key and route of each release is still there."""

from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from tests.released.interface import interface

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return interface(tmp_path_factory.mktemp("interface"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_nothing_that_was_released_is_missing(release, current):
    released = set(release.read_text().splitlines())
    assert len(released) > 1000
    assert sorted(released - current) == []


def test_the_entry_points_module_has_the_command_group():
    (script,) = entry_points(group="console_scripts", name="toolkit")
    assert "bench" in import_module(script.module).cli.list_commands(None)
