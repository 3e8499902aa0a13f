"""Converting a FunctionTransformer by calling its function on ndonnx's symbolic arrays."""

from collections.abc import Sequence
from typing import Any

import ndonnx
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import Step

# NumPy's names, where the array API standard has others.
_ARRAY_API_NAMES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"absolute": "abs", "fabs": "abs", "power": "pow", "invert": "bitwise_invert"},
    **{"concatenate": "concat", "amax": "max", "amin": "min", "dot": "matmul"},
    **{"rint": "round", "around": "round"},
}
_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "std", "var")
_AS_METHODS = (*_REDUCTIONS, "clip", "round", "dot")


class _Traced(NDArrayOperatorsMixin):
    """Stands in for an array or a DataFrame, and records what is done to it."""

    def __init__(self, array: Any, columns: Sequence[str] = ()) -> None:
        self.array, self.columns = array, list(columns)
        self.shape, self.ndim = array.shape, array.ndim

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            raise ValueError(f"{function.__name__} in place or as .{method} cannot be traced")
        return _call(function.__name__, *map(_operand, inputs))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in ("column_stack", "hstack"):
            parts = [part if part.ndim > 1 else part[:, None] for part in map(_operand, args[0])]
            return _Traced(ndonnx.concat([part.astype(ndonnx.float64) for part in parts], axis=1))
        if name in ("concatenate", "stack"):
            return _call(name, list(map(_operand, args[0])), axis=kwargs.get("axis", (*args, 0)[1]))
        if name == "clip":
            low, high = (*args[1:], *kwargs.values(), None)[:2]
            return _call(name, args[0].array, min=low, max=high)
        if name in (*_REDUCTIONS, "amax", "amin") and args[1:]:
            args, kwargs = args[:1], {"axis": args[1], **kwargs}
        return _call(name, *map(_operand, args), **kwargs)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise ValueError("it needs the values themselves, which plain arithmetic does not")

    __bool__ = __len__ = __iter__ = __array__

    def __getattr__(self, name: str) -> Any:
        if name in _AS_METHODS:
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        if name in self.__dict__.get("columns", ()):
            return self[name]
        raise AttributeError(f".{name} is not plain NumPy arithmetic")

    def __getitem__(self, key: Any) -> "_Traced":
        if self.columns and isinstance(key, str):
            key = slice(None), self.columns.index(key)
        elif self.columns and isinstance(key, list):
            key = slice(None), list(map(self.columns.index, key))
        key = key if isinstance(key, tuple) else (key,)
        if isinstance(key[-1], list | np.ndarray):
            indices = ndonnx.asarray(np.array(key[-1]))
            return _Traced(ndonnx.take(self.array, indices, axis=self.ndim - 1))
        return _Traced(self.array[key if ... in key else (*key, ...)])

    def reshape(self, *shape: Any) -> "_Traced":
        sizes = shape[0] if isinstance(shape[0], tuple | list) else shape
        sizes = tuple(-1 if size is None else size for size in sizes)
        return _Traced(ndonnx.reshape(self.array, sizes))

    def astype(self, dtype: Any) -> "_Traced":
        return _Traced(self.array.astype(getattr(ndonnx, np.dtype(dtype).name)))

    def to_numpy(self) -> "_Traced":
        return _Traced(self.array)

    values = iloc = property(to_numpy)


def _operand(value: Any) -> Any:
    if isinstance(value, _Traced):
        return value.array
    is_python_number = isinstance(value, int | float) and not isinstance(value, np.generic)
    return value if is_python_number else ndonnx.asarray(np.asarray(value))


def _call(name: str, *inputs: Any, **kwargs: Any) -> _Traced:
    function = getattr(ndonnx, _ARRAY_API_NAMES.get(name, name), None)
    if function is None:
        raise ValueError(f"numpy.{name} has no ONNX form")
    return _Traced(function(*inputs, **kwargs))


def convert_function(graph: GraphBuilder, step: Step) -> Outputs:
    sample, columns = step.inputs["X"], list(map(str, getattr(step.data, "columns", ())))
    dtype = getattr(ndonnx, sample.dtype.name)
    rows = ndonnx.argument(shape=("batch", sample.shape[1]), dtype=dtype)
    result = step.estimator.func(_Traced(rows, columns), **step.estimator.kw_args or {})
    if not isinstance(result, _Traced):
        raise ValueError(f"it returns a {type(result).__name__} that does not depend on its rows")
    return graph.include(ndonnx.build({"X": rows}, {"values": result.array}), {"X": "X"})
