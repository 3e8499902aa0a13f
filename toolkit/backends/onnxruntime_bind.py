"""ONNX Runtime with IO binding: calls of one shape reuse the same bound buffers."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.onnxruntime import bare_session, operator_seconds

__all__ = ["open_session", "operator_seconds"]

# Up to here, copying an input into its bound buffer is quicker than binding it anew.
_COPIED_BYTES = 1 << 14
_KEPT_SHAPES = 16


class _Bound:
    """The buffers for one set of input shapes."""

    def __init__(self, session: Any, inputs: Tensors, outputs: Tensors) -> None:
        self._session, self._binding = session, session.io_binding()
        self._small = {
            k: np.array(v, order="C") for k, v in inputs.items() if v.nbytes <= _COPIED_BYTES
        }
        self._outputs = {name: np.empty_like(value) for name, value in outputs.items()}
        for name, buffer in self._small.items():
            self._binding.bind_input(name, *_place(buffer))
        for name, buffer in self._outputs.items():
            self._binding.bind_output(name, *_place(buffer))

    def run(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        held = []
        for name, value in inputs.items():
            if name in self._small:
                self._small[name][...] = value
            else:
                held.append(np.ascontiguousarray(value))
                self._binding.bind_input(name, *_place(held[-1]))
        self._session.run_with_iobinding(self._binding)
        return {name: buffer.copy() for name, buffer in self._outputs.items()}


def _place(array: NDArray[Any]) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


class _Session:
    def __init__(self, model: Path, settings: Settings) -> None:
        self._session = bare_session(model, settings)
        self._names = [output.name for output in self._session.get_outputs()]
        self._bound: dict[tuple[Any, ...], _Bound] = {}
        self._one_at_a_time = threading.Lock()

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        key = tuple([(name, value.shape) for name, value in inputs.items()])
        with self._one_at_a_time:
            if bound := self._bound.get(key):
                try:
                    return bound.run(inputs)
                except RuntimeError:
                    # An output's shape depends on the values. A true fault comes again below.
                    pass
            outputs = self._unbound(inputs)
            if len(self._bound) >= _KEPT_SHAPES:
                self._bound.clear()
            self._bound[key] = _Bound(self._session, inputs, outputs)
            return outputs

    def _unbound(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return dict(zip(self._names, self._session.run(self._names, inputs), strict=True))


def open_session(model: Path, settings: Settings) -> _Session:
    return _Session(model, settings)
