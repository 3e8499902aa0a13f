"""The errors that ONNX Runtime raises about a model or its inputs."""

from onnxruntime.capi import onnxruntime_pybind11_state as _native

# They have no common base class other than Exception.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    _native.Fail,
    _native.InvalidArgument,
    _native.InvalidGraph,
    _native.NotImplemented,
    _native.RuntimeException,
)
