"""The ONNX operators that estimators convert to, on whole arrays at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

_Array = NDArray[Any]
_Given = dict[str, Any]
_Call = Callable[..., Any]

# So many pairs of a row and a tree walk down together, which keeps them in the cache.
_WALKERS = 1 << 15


def _listed(given: _Given, name: str) -> _Array:
    """An attribute that is a list, or a tensor where it has to be double."""
    tensor = given.get(f"{name}_as_tensor")
    return np.asarray(given.get(name, ())) if tensor is None else numpy_helper.to_array(tensor)


def _trees(given: _Given) -> _Call | None:
    modes = np.array(given["nodes_modes"])
    is_plain = given.get("aggregate_function", b"SUM") == b"SUM"
    is_plain &= given.get("post_transform", b"NONE") == b"NONE"
    trees, nodes = _listed(given, "nodes_treeids"), _listed(given, "nodes_nodeids")
    roots = np.flatnonzero(nodes == 0)
    is_in_order = trees.max() < len(roots) and (roots[trees] + nodes == np.arange(len(nodes))).all()
    if not (is_plain and is_in_order and np.isin(modes, [b"LEAF", b"BRANCH_LEQ"]).all()):
        return None
    is_leaf, features = modes == b"LEAF", _listed(given, "nodes_featureids")
    limits = _listed(given, "nodes_values")
    missing_left = np.resize(_listed(given, "nodes_missing_value_tracks_true"), len(nodes)) > 0
    # A node's right child is at twice its index, and its left one next. A leaf leads to itself.
    sides = [roots[trees] + _listed(given, f"nodes_{side}nodeids") for side in ("false", "true")]
    children = np.where(is_leaf, np.arange(len(nodes)), sides).T.ravel()
    weights = np.zeros((len(nodes), given["n_targets"]))
    leaves = roots[_listed(given, "target_treeids")] + _listed(given, "target_nodeids")
    np.add.at(weights, (leaves, _listed(given, "target_ids")), _listed(given, "target_weights"))
    base = _listed(given, "base_values")

    def walk(rows: _Array) -> _Array:
        flat, has_gaps = rows.ravel(), np.isnan(rows).any()
        starts = np.arange(len(rows))[None] * rows.shape[1]
        at = np.repeat(roots[:, None], len(rows), 1)
        while not is_leaf.take(at).all():
            values = flat.take(starts + features.take(at))
            left = values <= limits.take(at)
            if has_gaps:
                left |= np.isnan(values) & missing_left.take(at)
            at = children.take(2 * at + left)
        total: _Array = weights.take(at, axis=0).sum(axis=0)
        return total + base if base.size else total

    def call(rows: _Array) -> _Array:
        step = max(_WALKERS // len(roots), 1)
        parts = [walk(rows[start : start + step]) for start in range(0, len(rows), step)]
        return np.concatenate(parts).astype(np.float32)

    return call


def _distances(given: _Given) -> _Call:
    def call(rows: _Array, others: _Array) -> _Array:
        squares: _Array = rows @ (-2 * others).T
        squares += np.einsum("ij,ij->i", rows, rows)[:, None]
        squares += np.einsum("ij,ij->i", others, others)
        np.maximum(squares, 0, out=squares)
        return np.sqrt(squares, out=squares) if given["metric"] == b"euclidean" else squares

    return call


def _top_k(given: _Given) -> _Call | None:
    axis, sign = given.get("axis", -1), -1 if given.get("largest", 1) else 1

    def call(values: _Array, k: _Array) -> tuple[_Array, _Array]:
        count, keys = int(k[0]), np.moveaxis(sign * values, axis, -1)
        rows = keys.reshape(-1, keys.shape[-1])
        best = np.sort(np.argpartition(rows, count - 1)[:, :count])
        own = np.take_along_axis(rows, best, 1)
        best = np.take_along_axis(best, np.argsort(own, kind="stable"), 1)
        # Of equal values the first counts, which partitioning does not promise.
        tied = (rows <= own.max(axis=1, keepdims=True)).sum(axis=1) > count
        best[tied] = np.argsort(rows[tied], kind="stable")[:, :count]
        best = np.moveaxis(best.reshape(*keys.shape[:-1], count), -1, axis)
        return np.take_along_axis(values, best, axis), best

    return call


def _picked(values: _Array, places: _Array) -> _Array:
    found = values.take(places.ravel(), axis=-1)
    return found[None] if values.ndim == 1 else found


def _divided(a: _Array, b: _Array) -> Any:
    with np.errstate(all="ignore"):
        return a / b if a.dtype.kind == "f" else np.trunc(a / b).astype(a.dtype)


def _reshaped(values: _Array, shape: _Array) -> _Array:
    return values.reshape([size or values.shape[i] for i, size in enumerate(shape.tolist())])


def _cast(given: _Given) -> _Call | None:
    dtype = helper.tensor_dtype_to_np_dtype(given["to"])
    return (lambda values: values.astype(dtype, copy=False)) if dtype.kind in "biuf" else None


def _arg_max(given: _Given) -> _Call | None:
    axis, keep = given.get("axis", 0), bool(given.get("keepdims", 1))
    return None if given.get("select_last_index") else lambda v: v.argmax(axis, keepdims=keep)


def _softmax(given: _Given) -> _Call:
    def call(values: _Array) -> Any:
        powers = np.exp(values - values.max(given.get("axis", -1), keepdims=True))
        return powers / powers.sum(given.get("axis", -1), keepdims=True)

    return call


def _affine(rows: _Array, weights: _Array, bias: _Array | int = 0) -> _Array:
    found: _Array = rows @ weights
    found += bias
    return found


def _always(call: _Call) -> Callable[[_Given], _Call]:
    return lambda _: call


# From a node's attributes to its function, or to None for a form that is not covered.
QUICK: dict[str, Callable[[_Given], _Call | None]] = {
    "Add": _always(np.add),
    "ArgMax": _arg_max,
    "ArrayFeatureExtractor": _always(_picked),
    "CDist": _distances,
    "Cast": _cast,
    "Concat": lambda given: lambda *parts: np.concatenate(parts, given["axis"]),
    "Div": _always(_divided),
    "Equal": _always(lambda a, b: a == b),
    "Gather": lambda given: lambda values, places: values.take(places, given.get("axis", 0)),
    "Gemm": lambda given: None if given else _affine,
    "Identity": _always(lambda values: values),
    "MatMul": _always(np.matmul),
    "Mul": _always(np.multiply),
    "Reshape": lambda given: None if given.get("allowzero") else _reshaped,
    "Softmax": _softmax,
    "Sub": _always(np.subtract),
    "TopK": _top_k,
    "TreeEnsembleRegressor": _trees,
}
