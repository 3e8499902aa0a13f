"""ONNX Runtime with IO binding: calls of one shape reuse the same bound buffers."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors, onnxruntime

# Up to this size, copying an input into its bound buffer is quicker than binding it anew.
_COPIED_BYTES = 1 << 14
_KEPT_SHAPES = 16


class _Buffers:
    """The bound buffers for one set of input shapes."""

    def __init__(self, session: Any, inputs: Tensors, outputs: Tensors) -> None:
        self._session, self._binding = session, session.io_binding()
        self._small = {
            k: np.array(v, order="C") for k, v in inputs.items() if v.nbytes <= _COPIED_BYTES
        }
        self._outputs = {name: np.empty_like(value) for name, value in outputs.items()}
        for name, buffer in self._small.items():
            self._binding.bind_input(name, *_binding_arguments(buffer))
        for name, buffer in self._outputs.items():
            self._binding.bind_output(name, *_binding_arguments(buffer))

    def run(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        # The runtime has only their addresses, so they must stay alive until it has run.
        held = []
        for name, value in inputs.items():
            if name in self._small:
                self._small[name][...] = value
            else:
                held.append(np.ascontiguousarray(value))
                self._binding.bind_input(name, *_binding_arguments(held[-1]))
        self._session.run_with_iobinding(self._binding)
        return {name: buffer.copy() for name, buffer in self._outputs.items()}


def _binding_arguments(array: NDArray[Any]) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


class _Session(onnxruntime.OnnxRuntimeSession):
    def __init__(self, model: Path, settings: Settings) -> None:
        super().__init__(model, settings)
        self._bound: dict[tuple[Any, ...], _Buffers] = {}
        self._lock = threading.Lock()

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        key = tuple([(name, value.shape) for name, value in inputs.items()])
        with self._lock:
            if bound := self._bound.get(key):
                try:
                    return bound.run(inputs)
                except RuntimeError:
                    # An output's shape depends on the values. A real error is raised again below.
                    pass
            outputs = super().infer(inputs)
            if len(self._bound) >= _KEPT_SHAPES:
                self._bound.clear()
            self._bound[key] = _Buffers(self._session, inputs, outputs)
            return outputs


BACKEND = replace(
    onnxruntime.BACKEND,
    name="onnxruntime-bind",
    open=_Session,
    is_usual=False,
    is_reentrant=False,
    carries_texts=False,
)
