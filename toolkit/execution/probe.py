"""Small models that prove a backend works, and that time a build's settings against each other."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends import BACKENDS, Activity, Session, Settings
from toolkit.bundle import MODEL_FILES
from toolkit.errors import SystemFault

# The proof is a matrix product and a ReLU, checked by NumPy.
_WEIGHTS = np.linspace(-1, 1, 32 * 16, dtype=np.float32).reshape(32, 16)
_INPUT = np.cos(np.arange(4 * 32, dtype=np.float32)).reshape(4, 32)


def onnx_probe() -> str:
    """The model as hexadecimal ONNX, since not every build's environment can write that."""
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMul", ["X", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, [4, 32])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [4, 16])],
        [numpy_helper.from_array(_WEIGHTS, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return str(model.SerializeToString().hex())


def _write_torch(path: Path) -> None:
    import torch

    class Probe(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(32, 16, bias=False)
            self.layer.weight.data = torch.tensor(_WEIGHTS.T.copy())

        def forward(self, X: Any) -> Any:
            return torch.relu(self.layer(X))

    torch.export.save(torch.export.export(Probe(), (torch.tensor(_INPUT),)), path)


def _write_graph(path: Path, shape: tuple[int, ...], layers: Callable[[Any, Any], Any]) -> None:
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        layers(tf, tf.compat.v1.placeholder(tf.float32, shape, "X"))
    path.write_bytes(graph.as_graph_def().SerializeToString())


def _write_tensorflow(path: Path) -> None:
    _write_graph(path, _INPUT.shape, lambda tf, x: tf.nn.relu(tf.matmul(x, _WEIGHTS)))


def _write_sklearn(path: Path) -> None:
    import joblib
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline

    rows = np.vstack([np.eye(32), np.zeros(32)])
    joblib.dump(make_pipeline(LinearRegression()).fit(rows, rows @ _WEIGHTS), path)


_WRITERS = {"torch": _write_torch, "tensorflow": _write_tensorflow, "sklearn": _write_sklearn}


def run_probe(backend_name: str, onnx_model: str) -> Activity | None:
    backend = BACKENDS[backend_name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, MODEL_FILES[backend.format])
        if backend.format == "onnx":
            path.write_bytes(bytes.fromhex(onnx_model))
        else:
            _WRITERS[backend.format](path)
        session = backend.open(path, Settings(1, fixed_shapes=True))
    (answer,) = session.infer({"X": _INPUT}).values()
    wanted = _INPUT @ _WEIGHTS
    if not np.allclose(
        answer, wanted if backend.format == "sklearn" else wanted.clip(0), atol=1e-4
    ):
        raise SystemFault("Its answer was wrong.")
    return backend.activity(session, {"X": _INPUT})


_PHOTO = np.ones((1, 28, 28, 256), np.float32)
_timed: Session | None = None


def _blocks(tf: Any, x: Any) -> Any:
    """Residual blocks as in ResNet, and then a feed-forward layer as in a transformer."""
    random = np.random.default_rng(0)

    def weights(*shape: int) -> Any:
        return random.normal(0, 0.02, shape).astype(np.float32)

    for _ in range(4):
        inner = x
        for side, before, after in ((1, 256, 128), (3, 128, 128), (1, 128, 256)):
            inner = tf.nn.conv2d(inner, weights(side, side, before, after), 1, "SAME")
            inner = tf.nn.relu(tf.nn.bias_add(inner, weights(after)))
        x = x + inner
    wide = tf.nn.relu(tf.matmul(tf.reshape(x, (-1, 1024)), weights(1024, 2048)))
    return tf.matmul(wide, weights(2048, 1024))


def time_blocks(backend_name: str, threads: int) -> float:
    """The seconds of the quickest of a few calls, on a TensorFlow backend."""
    global _timed
    if _timed is None:
        with tempfile.TemporaryDirectory() as folder:
            _write_graph(path := Path(folder, "blocks.pb"), _PHOTO.shape, _blocks)
            _timed = BACKENDS[backend_name].open(path, Settings(threads))
    times = []
    for _ in range(3):
        began = time.perf_counter()
        _timed.infer({"X": _PHOTO})
        times.append(time.perf_counter() - began)
    return min(times)
