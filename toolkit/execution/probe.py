"""Small models that show that a backend works, and that time a build's settings."""

import tempfile
import timeit
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends import BACKENDS, Activity, Session, Settings
from toolkit.bundle import MODEL_FILES
from toolkit.errors import SystemFault

# The probe model is a matmul and a ReLU, whose answer is checked against NumPy's.
_WEIGHTS = np.linspace(-1, 1, 32 * 16, dtype=np.float32).reshape(32, 16)
_INPUT = np.cos(np.arange(4 * 32, dtype=np.float32) ** 2).reshape(4, 32)


def _expected_output() -> Any:
    return (_INPUT @ _WEIGHTS).clip(0)


def onnx_probe() -> str:
    """Return the probe model as ONNX in hexadecimal, since not every worker can write ONNX."""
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


def _write_tflite(path: Path) -> None:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    shapes = {"X": [4, 32], "w": [16, 32], "y": [4, 16]}
    layer = schema.OperatorT(
        inputs=[0, 1, -1],
        outputs=[2],
        builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
        builtinOptions=schema.FullyConnectedOptionsT(schema.ActivationFunctionType.RELU),
    )
    tensors = [schema.TensorT(shapes[own], buffer=int(own == "w"), name=own) for own in shapes]
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(schema.BuiltinOperator.FULLY_CONNECTED)],
        subgraphs=[schema.SubGraphT(tensors, [0], [2], [layer])],
        buffers=[schema.BufferT(), schema.BufferT(list(_WEIGHTS.T.tobytes()))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())


def _write_sklearn(path: Path) -> None:
    import joblib
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline

    # With more columns than rows, the fit reproduces the expected output exactly.
    regression = LinearRegression().fit(_INPUT.astype(float), _expected_output())
    joblib.dump(make_pipeline(regression), path)


def run_probe(backend_name: str, onnx_model: str) -> Activity | None:
    """Run the probe model on a backend, and return what that showed of its plugin, if any.

    A format that has no probe model is left to the parity check of each Bundle.
    """
    backend = BACKENDS[backend_name]
    writers: dict[str, Callable[[Path], object]] = {
        "onnx": lambda path: path.write_bytes(bytes.fromhex(onnx_model)),
        "torch": _write_torch,
        "tensorflow": _write_tensorflow,
        "tflite": _write_tflite,
        "sklearn": _write_sklearn,
    }
    if backend.format not in writers:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, MODEL_FILES[backend.format])
        writers[backend.format](path)
        session = backend.open(path, Settings(1, fixed_shapes=True))
    (answer,) = session.infer({"X": _INPUT}).values()
    if not np.allclose(answer, _expected_output(), atol=1e-4):
        raise SystemFault("Its answer was wrong.")
    return backend.activity(session, {"X": _INPUT})


_FEATURE_MAP_SHAPE = (1, 28, 28, 256)


def _blocks(tf: Any, x: Any) -> Any:
    """Apply residual blocks as in ResNet, and then a feed-forward layer as in a transformer."""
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


@cache
def _open_blocks(backend_name: str, threads: int) -> Session:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "blocks.pb")
        _write_graph(path, _FEATURE_MAP_SHAPE, _blocks)
        return BACKENDS[backend_name].open(path, Settings(threads))


def time_blocks(backend_name: str, threads: int) -> float:
    """Return the seconds of the quickest of three calls, on a backend for TensorFlow graphs."""
    session = _open_blocks(backend_name, threads)
    inputs = {"X": np.ones(_FEATURE_MAP_SHAPE, np.float32)}
    return min(timeit.repeat(lambda: session.infer(inputs), number=1, repeat=3))
