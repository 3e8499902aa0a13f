import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import tiny
from toolkit.backends import BACKENDS, Settings, default_backend, table_backends
from toolkit.execution.ready import ready_environment
from toolkit.files import PACKAGE


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_reading_the_registry_imports_no_framework():
    loaded = modules_after("from toolkit.backends import BACKENDS; list(BACKENDS.values())")
    assert "toolkit.backends.zentorch" in loaded
    assert not loaded & {"onnx", "onnxruntime", "sklearn", "torch", "openvino_telemetry"}


def test_listing_the_built_in_names_imports_nothing_heavy():
    loaded = modules_after("from toolkit.backends import BACKENDS; list(BACKENDS.built_in)")
    assert not loaded & {"numpy", "pydantic", "importlib.metadata"}


def test_each_backend_is_registered_under_its_own_name():
    assert [BACKENDS[name].name for name in BACKENDS.built_in] == list(BACKENDS.built_in)


@pytest.mark.parametrize(
    ("model_format", "variants", "tuned", "named", "expected"),
    [
        ("onnx", ["int8"], None, "", "onnxruntime"),
        ("onnx", ["bf16"], None, "", "openvino"),
        ("onnx", ["float"], "numpy", "", "numpy"),
        ("onnx", ["int8"], "numpy", "", "onnxruntime"),
        ("onnx", ["int8"], "openvino", "numpy", "numpy"),
        ("torch", ["int8"], None, "openvino", "torch"),
    ],
)
def test_the_default_backend(monkeypatch, model_format, variants, tuned, named, expected):
    monkeypatch.setenv("TOOLKIT_BACKEND", named)
    assert default_backend(model_format, variants, tuned).name == expected


def test_a_tuned_backend_that_is_not_installed_is_replaced_with_a_warning(caplog):
    assert default_backend("onnx", tuned="elsewhere").name == "onnxruntime"
    assert "elsewhere, which is not installed" in caplog.text


def test_an_estimator_is_compared_with_its_own_framework_first():
    names = [backend.name for backend in table_backends()]
    assert names == ["sklearn", "onnxruntime", "onnxruntime-bind", "numpy"]


def test_boosted_trees_are_compared_on_their_library_and_the_compilers():
    names = [backend.name for backend in table_backends("lightgbm", has_boosters=True)]
    assert names == ["lightgbm", "llvm-trees", "onnxruntime", "onnxruntime-bind", "tl2cgen"]


@pytest.fixture
def external(tmp_path):
    """A model whose initializer and constant are both in model.onnx.data, and its weights."""
    weights = np.arange(32, dtype=np.float32).reshape(8, 4)
    bias = onnx.numpy_helper.from_array(np.ones(4, np.float32), "bias")
    nodes = [
        tiny.node("Constant", [], ["b"], value=bias),
        tiny.node("Gemm", ["x", "w", "b"], ["y"]),
    ]
    model = tiny.build(nodes, {"x": ["batch", 8]}, {"y": ["batch", 4]}, {"w": weights})
    options = {"location": "model.onnx.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **options)
    return tmp_path / "model.onnx", weights


@pytest.mark.parametrize("name", ["onnxruntime", "onnxruntime-bind", "numpy"])
def test_external_weights_are_read_from_beside_the_graph(external, name):
    (path, weights), inputs = external, {"x": np.eye(8, dtype=np.float32)}
    session = BACKENDS[name].open(path, Settings(1))
    for _ in range(2):
        np.testing.assert_array_equal(session.infer(inputs)["y"], weights + 1)
    assert "Gemm" in BACKENDS[name].operator_seconds(path, Settings(1), inputs, 2)


@pytest.mark.real
def test_openvino_reads_external_weights(external):
    path, weights = external
    script = (
        "import sys, numpy; from pathlib import Path; from toolkit.backends import *\n"
        "session = BACKENDS['openvino'].open(Path(sys.argv[1]), Settings(1))\n"
        "print(session.infer({'x': numpy.eye(8, dtype='f')})['y'].sum())"
    )
    command = [ready_environment(BACKENDS["openvino"]).python, "-c", script, path]
    assert float(subprocess.check_output(command, cwd=PACKAGE.parent)) == (weights + 1).sum()
