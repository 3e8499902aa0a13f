"""ONNX nodes as NumPy calls. The operators that estimators convert to have fast forms here."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from toolkit.backends.formats.tree_ensembles import read_ensemble

_Array = NDArray[Any]
_Attributes = dict[str, Any]
_Call = Callable[..., Any]
Step = Callable[[dict[str, Any]], None]

# How many pairs of a row and a tree are traversed together. This many fit in the CPU's cache.
_PAIRS_AT_ONCE = 1 << 15


def _tree_ensemble(attributes: _Attributes) -> _Call | None:
    if (ensemble := read_ensemble(attributes)) is None:
        return None
    roots, is_leaf, features = ensemble.roots, ensemble.is_leaf, ensemble.features
    thresholds, missing_left, base = ensemble.thresholds, ensemble.missing_yes, ensemble.base
    has_sets, has_base = ensemble.is_equal.any(), base.any()
    # A node's right child is at twice its index, and its left one next. A leaf leads to itself.
    children = np.where(is_leaf, np.arange(len(is_leaf)), [ensemble.no, ensemble.yes]).T.ravel()
    weights = np.zeros((len(is_leaf), len(base)))
    np.add.at(weights, (ensemble.leaves, ensemble.targets), ensemble.weights)

    def walk(rows: _Array) -> _Array:
        flat, has_missing = rows.ravel(), np.isnan(rows).any()
        starts = np.arange(len(rows))[None] * rows.shape[1]
        at = np.repeat(roots[:, None], len(rows), 1)
        while not is_leaf.take(at).all():
            values = flat.take(starts + features.take(at))
            left = values <= thresholds.take(at)
            if has_sets:
                left &= ~ensemble.is_equal.take(at) | (values == thresholds.take(at))
            if has_missing:
                left |= np.isnan(values) & missing_left.take(at)
            at = children.take(2 * at + left)
        total: _Array = weights.take(at, axis=0).sum(axis=0)
        return total + base if has_base else total

    def call(rows: _Array) -> _Array:
        step = max(_PAIRS_AT_ONCE // len(roots), 1)
        parts = [walk(rows[start : start + step]) for start in range(0, len(rows), step)]
        return np.concatenate(parts).astype(np.float32)

    return call


def _distances(attributes: _Attributes) -> _Call:
    def call(rows: _Array, others: _Array) -> _Array:
        squares: _Array = rows @ (-2 * others).T
        squares += np.einsum("ij,ij->i", rows, rows)[:, None]
        squares += np.einsum("ij,ij->i", others, others)
        np.maximum(squares, 0, out=squares)
        return np.sqrt(squares, out=squares) if attributes["metric"] == b"euclidean" else squares

    return call


def _top_k(attributes: _Attributes) -> _Call | None:
    axis, sign = attributes.get("axis", -1), -1 if attributes.get("largest", 1) else 1

    def call(values: _Array, k: _Array) -> tuple[_Array, _Array]:
        count, keys = int(k[0]), np.moveaxis(sign * values, axis, -1)
        rows = keys.reshape(-1, keys.shape[-1])
        best = np.sort(np.argpartition(rows, count - 1)[:, :count])
        own = np.take_along_axis(rows, best, 1)
        best = np.take_along_axis(best, np.argsort(own, kind="stable"), 1)
        # ONNX wants the first of equal values, which partitioning does not guarantee.
        tied = (rows <= own.max(axis=1, keepdims=True)).sum(axis=1) > count
        best[tied] = np.argsort(rows[tied], kind="stable")[:, :count]
        best = np.moveaxis(best.reshape(*keys.shape[:-1], count), -1, axis)
        return np.take_along_axis(values, best, axis), best

    return call


def _extract_features(values: _Array, indices: _Array) -> _Array:
    found = values.take(indices.ravel(), axis=-1)
    return found[None] if values.ndim == 1 else found


def _divide(a: _Array, b: _Array) -> Any:
    with np.errstate(all="ignore"):
        return a / b if a.dtype.kind == "f" else np.trunc(a / b).astype(a.dtype)


def _reshape(values: _Array, shape: _Array) -> _Array:
    return values.reshape([size or values.shape[i] for i, size in enumerate(shape.tolist())])


def _cast(attributes: _Attributes) -> _Call | None:
    dtype = helper.tensor_dtype_to_np_dtype(attributes["to"])
    return (lambda values: values.astype(dtype, copy=False)) if dtype.kind in "biuf" else None


def _arg_max(attributes: _Attributes) -> _Call | None:
    axis, keep = attributes.get("axis", 0), bool(attributes.get("keepdims", 1))
    return None if attributes.get("select_last_index") else lambda v: v.argmax(axis, keepdims=keep)


def _softmax(attributes: _Attributes) -> _Call:
    def call(values: _Array) -> Any:
        powers = np.exp(values - values.max(attributes.get("axis", -1), keepdims=True))
        return powers / powers.sum(attributes.get("axis", -1), keepdims=True)

    return call


def _text_lookup(attributes: _Attributes) -> _Call | None:
    if not {"keys_strings", "values_int64s"} <= attributes.keys():
        return None
    keys, default = attributes["keys_strings"], attributes.get("default_int64", -1)
    table = dict(zip(map(bytes.decode, keys), attributes["values_int64s"], strict=True))

    def call(texts: _Array) -> _Array:
        found = [table.get(text, default) for text in texts.ravel().tolist()]
        return np.array(found, np.int64).reshape(texts.shape)

    return call


def _affine(rows: _Array, weights: _Array, bias: _Array | int = 0) -> _Array:
    found: _Array = rows @ weights
    found += bias
    return found


def _without_attributes(call: _Call) -> Callable[[_Attributes], _Call]:
    return lambda _: call


# Each takes a node's attributes, and returns its function, or None if they are not supported.
_FAST_OPERATORS: dict[str, Callable[[_Attributes], _Call | None]] = {
    "Add": _without_attributes(np.add),
    "ArgMax": _arg_max,
    "ArrayFeatureExtractor": _without_attributes(_extract_features),
    "CDist": _distances,
    "Cast": _cast,
    "Concat": lambda attributes: lambda *parts: np.concatenate(parts, attributes["axis"]),
    "Div": _without_attributes(_divide),
    "Equal": _without_attributes(lambda a, b: a == b),
    "Floor": _without_attributes(np.floor),
    "Gather": lambda attributes: lambda values, at: values.take(at, attributes.get("axis", 0)),
    "Gemm": lambda attributes: None if attributes else _affine,
    "Identity": _without_attributes(lambda values: values),
    "LabelEncoder": _text_lookup,
    "MatMul": _without_attributes(np.matmul),
    "Mul": _without_attributes(np.multiply),
    "Reshape": lambda attributes: None if attributes.get("allowzero") else _reshape,
    "Softmax": _softmax,
    "Sub": _without_attributes(np.subtract),
    "TopK": _top_k,
    "TreeEnsembleRegressor": _tree_ensemble,
    "Where": _without_attributes(np.where),
}


def attributes_of(node: NodeProto) -> _Attributes:
    return {own.name: helper.get_attribute_value(own) for own in node.attribute}


def step_for(node: NodeProto, opsets: dict[str, int]) -> Step:
    """Return a function that adds a node's outputs to the values computed so far."""
    reads, writes = list(node.input), list(node.output)
    make = _FAST_OPERATORS.get(node.op_type)
    call = make(attributes_of(node)) if make and opsets.get("", 0) >= 13 and all(reads) else None
    if call is None:
        return _reference_step(node, opsets)

    fetch = itemgetter(*reads)

    def with_one_output(values: dict[str, Any]) -> None:
        values[writes[0]] = call(*fetch(values))

    def general(values: dict[str, Any]) -> None:
        found = call(*[values[name] for name in reads])
        values.update(zip(writes, found, strict=True))

    def with_one_input(values: dict[str, Any]) -> None:
        values[writes[0]] = call(fetch(values))

    if len(writes) > 1:
        return general
    return with_one_output if len(reads) > 1 else with_one_input


def _reference_step(node: NodeProto, opsets: dict[str, int]) -> Step:
    """Run a node on ONNX's reference implementation, which is correct but may be slow."""
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(node, opsets=opsets)
    except (NotImplementedError, RuntimeError):
        raise ValueError(f"the operator {node.op_type} has no NumPy form") from None

    def step(values: dict[str, Any]) -> None:
        with np.errstate(all="ignore"):
            values.update(zip(node.output, evaluator.run(None, values), strict=False))

    return step
