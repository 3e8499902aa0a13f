"""A FunctionTransformer's NumPy arithmetic -> ONNX, by calling it on ndonnx's symbolic arrays."""

import warnings
from collections.abc import Sequence
from typing import Any

import ndonnx
import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin

from toolkit.backends import Tensors

# NumPy's names, where the array API standard has others.
_STANDARD = {
    **{f"arc{own}": f"a{own}" for own in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{
        "absolute": "abs",
        "fabs": "abs",
        "power": "pow",
        "rint": "round",
        "invert": "bitwise_invert",
    },
    **{"concatenate": "concat", "amax": "max", "amin": "min", "around": "round", "dot": "matmul"},
}
_AS_METHODS = ("sum", "mean", "max", "min", "prod", "std", "var", "clip", "round", "dot")


class _Traced(NDArrayOperatorsMixin):
    """Stands in for an array or a DataFrame, and records what is done to it."""

    def __init__(self, array: Any, columns: Sequence[str] = ()) -> None:
        self.array, self.columns = array, list(columns)
        self.shape, self.ndim = array.shape, array.ndim

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **named: Any) -> Any:
        if method != "__call__" or named:
            raise ValueError(f"{function.__name__} in place or as .{method} cannot be traced")
        return _called(function.__name__, *map(_operand, inputs))

    def __array_function__(self, function: Any, _: Any, given: Any, named: Any) -> Any:
        name = function.__name__
        if name in ("column_stack", "hstack"):
            parts = [own if own.ndim > 1 else own[:, None] for own in map(_operand, given[0])]
            return _Traced(ndonnx.concat([own.astype(ndonnx.float64) for own in parts], axis=1))
        if name in ("concatenate", "stack"):
            return _called(
                name, list(map(_operand, given[0])), axis=named.get("axis", (*given, 0)[1])
            )
        if name == "clip":
            low, high = (*given[1:], *named.values(), None)[:2]
            return _called(name, given[0].array, min=low, max=high)
        if name in (*_AS_METHODS[:7], "amax", "amin") and given[1:]:
            given, named = given[:1], {"axis": given[1], **named}
        return _called(name, *map(_operand, given), **named)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise ValueError("it needs the values themselves, which plain arithmetic does not")

    __bool__ = __len__ = __iter__ = __array__

    def __getattr__(self, name: str) -> Any:
        if name in _AS_METHODS:
            return lambda *given, **named: getattr(np, name)(self, *given, **named)
        if name in self.__dict__.get("columns", ()):
            return self[name]
        raise AttributeError(f".{name} is not plain NumPy arithmetic")

    def __getitem__(self, key: Any) -> "_Traced":
        if self.columns and isinstance(key, str | list):
            key = (
                slice(None),
                self.columns.index(key)
                if isinstance(key, str)
                else list(map(self.columns.index, key)),
            )
        key = key if isinstance(key, tuple) else (key,)
        if isinstance(key[-1], list | np.ndarray):
            return _Traced(
                ndonnx.take(self.array, ndonnx.asarray(np.array(key[-1])), axis=self.ndim - 1)
            )
        return _Traced(self.array[key if ... in key else (*key, ...)])

    def reshape(self, *shape: Any) -> "_Traced":
        sizes = shape[0] if isinstance(shape[0], tuple | list) else shape
        return _Traced(
            ndonnx.reshape(self.array, tuple(-1 if own is None else own for own in sizes))
        )

    def astype(self, dtype: Any) -> "_Traced":
        return _Traced(self.array.astype(getattr(ndonnx, np.dtype(dtype).name)))

    def to_numpy(self) -> "_Traced":
        return _Traced(self.array)

    values = iloc = property(to_numpy)


def _operand(value: Any) -> Any:
    if isinstance(value, _Traced):
        return value.array
    return (
        value
        if isinstance(value, int | float) and not isinstance(value, np.generic)
        else ndonnx.asarray(np.asarray(value))
    )


def _called(name: str, *inputs: Any, **named: Any) -> _Traced:
    function = getattr(ndonnx, _STANDARD.get(name, name), None)
    if function is None:
        raise ValueError(f"numpy.{name} has no ONNX form")
    return _Traced(function(*inputs, **named))


def function_graph(step: Any, inputs: Tensors, columns: Sequence[str]) -> onnx.ModelProto:
    sample = inputs["X"]
    rows = ndonnx.argument(
        shape=("batch", sample.shape[1]), dtype=getattr(ndonnx, sample.dtype.name)
    )
    # It warns where ONNX Runtime has a function in float32 only. The result is checked.
    with warnings.catch_warnings(action="ignore"):
        found = step.func(_Traced(rows, columns), **step.kw_args or {})
        if not isinstance(found, _Traced):
            raise ValueError(
                f"it returns a {type(found).__name__} that does not depend on its rows"
            )
        model: onnx.ModelProto = ndonnx.build({"X": rows}, {"values": found.array})
    return model
