"""A small model that proves a backend works: a matrix product and a ReLU, checked by NumPy."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends import BACKENDS, Settings
from toolkit.errors import SystemFault

_WEIGHTS = np.linspace(-1, 1, 32 * 16, dtype=np.float32).reshape(32, 16)
_INPUT = np.cos(np.arange(4 * 32, dtype=np.float32)).reshape(4, 32)


def onnx_probe() -> str:
    """The model as hexadecimal ONNX, since not every build's environment can write that."""
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [4, 32])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [4, 16])],
        [numpy_helper.from_array(_WEIGHTS, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return str(model.SerializeToString().hex())


def _write_torch_probe(path: Path) -> None:
    import torch

    class Probe(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("weights", torch.tensor(_WEIGHTS))

        def forward(self, x: Any) -> dict[str, Any]:
            return {"y": torch.relu(x @ self.weights)}

    torch.export.save(torch.export.export(Probe(), (), {"x": torch.tensor(_INPUT)}), path)


def run_probe(backend_name: str, onnx_model: str) -> None:
    backend = BACKENDS[backend_name]
    with tempfile.TemporaryDirectory() as folder:
        if backend.format == "torch":
            _write_torch_probe(path := Path(folder, "probe.pt2"))
        else:
            (path := Path(folder, "probe.onnx")).write_bytes(bytes.fromhex(onnx_model))
        answer = backend.open(path, Settings(1, fixed_shapes=True)).infer({"x": _INPUT})["y"]
    if not np.allclose(answer, np.maximum(_INPUT @ _WEIGHTS, 0), atol=1e-4):
        raise SystemFault("Its answer was wrong.")
