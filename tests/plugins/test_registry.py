import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

from tests.plugins.installing import installed, isolate
from toolkit import plugins
from toolkit.backends import BACKENDS
from toolkit.errors import InputError, SystemFault, Unsupported
from toolkit.execution.process import ProcessWorker

CIRCLE = SimpleNamespace(name="circle")
SQUARE = "from types import SimpleNamespace\nSHAPE = SimpleNamespace(name='square')\n"


def package(name="more-shapes", entry="square", code=SQUARE):
    module = name.replace("-", "_")
    project = (
        f'[project]\nname = "{name}"\nversion = "1.0"\n'
        f'[project.entry-points."toolkit.shapes"]\n{entry} = "{module}.shapes:SHAPE"\n'
    )
    return {"pyproject.toml": project, f"{module}/__init__.py": "", f"{module}/shapes.py": code}


@pytest.fixture
def shapes(monkeypatch):
    monkeypatch.setitem(sys.modules, "built_in_shapes", SimpleNamespace(CIRCLE=CIRCLE))
    built_in = {"circle": "built_in_shapes:CIRCLE"}
    return plugins.Registry("shape", "toolkit.shapes", built_in, lambda own: hasattr(own, "name"))


def test_a_built_in_name_needs_no_scan(shapes, monkeypatch):
    monkeypatch.setattr(plugins, "_scanned", {})
    monkeypatch.delattr(importlib.metadata, "entry_points")
    assert "circle" in shapes
    assert shapes["circle"] is shapes.get("circle") is CIRCLE


def test_a_plugin_is_imported_only_when_it_is_used(shapes, tmp_path):
    with installed(package(), tmp_path):
        assert shapes.names() == ["circle", "square"]
        assert shapes.get("oval") is None
        with pytest.raises(InputError, match=r"no shape named 'sqare'.*Did you mean 'square'"):
            shapes["sqare"]
        assert "more_shapes" not in sys.modules
        assert [shape.name for shape in shapes.values()] == ["circle", "square"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def", "SyntaxError"),
        ("", "no attribute 'SHAPE'"),
        ("SHAPE = 4", "more_shapes.shapes:SHAPE is not a shape"),
        (SQUARE.replace("square", "cube"), "gives its name as 'cube'"),
    ],
)
def test_a_broken_plugin_fails_only_where_it_is_used(shapes, tmp_path, caplog, code, cause):
    with installed(package(code=code), tmp_path):
        with pytest.raises(SystemFault, match=f"from the package more-shapes.*{cause}"):
            shapes["square"]
        assert list(shapes) == list(shapes) == ["circle"]
    assert caplog.text.count(cause) == 1


def test_a_plugin_cannot_take_a_built_in_name(shapes, tmp_path, caplog):
    with installed(package(entry="circle"), tmp_path):
        assert list(shapes.values()) == [CIRCLE]
    assert "package more-shapes cannot be used: a built-in shape has that name" in caplog.text


def test_two_plugins_cannot_share_a_name(shapes, tmp_path):
    with (
        installed(package(), tmp_path / "first"),
        installed(package("other-shapes"), tmp_path / "second"),
        pytest.raises(SystemFault, match=r"more-shapes.*other-shapes uses the same name"),
    ):
        shapes["square"]


def test_errors_say_that_an_image_has_no_plugins(shapes, tmp_path, monkeypatch):
    with installed(package(), tmp_path):
        shapes.check_works_in_image("circle")
        with pytest.raises(Unsupported, match=r"more-shapes.*do not work in a container"):
            shapes.check_works_in_image("square")
        monkeypatch.setenv("TOOLKIT_IN_IMAGE", "1")
        with pytest.raises(InputError, match="do not work in a container"):
            shapes["oval"]


JOB = """
def look_up(name: str) -> str:
    from toolkit.plugins import Registry

    return Registry("shape", "toolkit.shapes", {}, bool)[name].name

def can_import(module: str) -> bool:
    from importlib.util import find_spec

    return find_spec(module) is not None
"""


def test_an_isolated_worker_imports_a_plugin_but_not_its_neighbours(shapes, tmp_path, home):
    environment = isolate(BACKENDS["onnxruntime"].build)
    assert environment.folder
    with installed(package(code=SQUARE + JOB) | {"neighbour.py": ""}, tmp_path / "site"):
        assert shapes["square"]
        jobs = sys.modules["more_shapes.shapes"]
        with ProcessWorker(environment, 1) as worker:
            assert worker.send(jobs.look_up, "square").result() == "square"
            assert not worker.send(jobs.can_import, "neighbour").result()
