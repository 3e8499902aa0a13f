"""A tree ensemble as the tables that the kernels in `kernels.py` read.

Each value of a row is replaced by its bin: the number of its feature's thresholds that lie below
it. A bin is one byte, so a feature with many thresholds fills several columns. Every test then asks
whether a column's bin is in a range, which may wrap around to include the bin of missing values.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.formats.tree_ensembles import Ensemble, Visit, rounded_down

_Array = NDArray[Any]
# A column, a shift and a limit, as in _TEST.
_Test = tuple[int, ...]

MISSING_BIN, BINS = 255, 256
# A column has one more threshold than this, which the next column repeats. The two thresholds on
# either side of a category are then always in one column.
_STRIDE = 253
_MAX_COLUMNS = 1 << 16
# The leaf values of this many trees stay in the first-level cache while a block's rows are added.
_TILE = 16

# The kernels test `int8(bin - shift) < limit`, because AVX2 compares only signed bytes.
_TEST = [("column", "u2"), ("shift", "u1"), ("limit", "i1")]
# A child below zero is a leaf, and its complement is the leaf's number within its tree.
_NODE = np.dtype([("no", "i4"), ("yes", "i4"), ("tree", "i4"), *_TEST])
# A row that passes the test, and is at the leaf `first`, moves on by `skip` leaves. In a symmetric
# tree `skip` is zero, and each test gives the next bit of the leaf's number.
_STEP = np.dtype([*_TEST, ("first", "u1"), ("skip", "u1")])


@dataclass(frozen=True)
class Tables:
    # For each column: its feature, how many thresholds it has, and those, padded with infinity.
    features: _Array
    counts: _Array
    thresholds: _Array
    # The trees for walking, and the first node of each.
    nodes: _Array
    roots: _Array
    # The trees for blocks, and where each one's steps start. Empty if a tree has too many leaves.
    steps: _Array
    starts: _Array
    # A term is a tree, and where in `values` its leaves for one target start.
    terms: _Array
    values: _Array
    # A tile is a target, and the start and the end of some of its terms.
    tiles: _Array


def tables_of(ensemble: Ensemble, dtype: Any) -> Tables:
    """Lay out an ensemble for rows of this type."""
    features, thresholds, tests = _columns_and_tests(ensemble, dtype)
    is_leaf, missing_yes = ensemble.is_leaf.tolist(), ensemble.missing_yes.tolist()
    is_equal = ensemble.is_equal.tolist()
    nodes: list[list[int]] = []
    steps: list[tuple[int, ...]] = []
    roots, starts, values, size, most_leaves = [], [0], [], 0, 0
    terms: list[list[tuple[int, int]]] = [[] for _ in ensemble.base]
    trees = zip(ensemble.visits(), ensemble.leaf_values(), strict=True)
    for tree, (visits, (root, targets, amounts)) in enumerate(trees):
        splits: list[list[_Test]] = []
        for visit in visits:
            own = [] if is_leaf[visit.nodes[0]] else [tests[node] for node in visit.nodes]
            if is_equal[visit.nodes[0]] and any(missing_yes[node] for node in visit.nodes):
                own.append((own[0][0], *_signed(MISSING_BIN, 1)))
            splits.append(own)
        leaves = [v.nodes[0] - root for v, own in zip(visits, splits, strict=True) if not own]
        roots.append(len(nodes))
        _add_nodes(nodes, tree, visits, splits)
        if (most_leaves := max(most_leaves, len(leaves))) <= BINS:
            steps += _steps(visits, splits)
            starts.append(len(steps))
        for target, column in zip(targets.tolist(), amounts[leaves].T, strict=True):
            terms[target].append((tree, size))
            values.append(column)
            size += len(column)
    tiles, end = [], 0
    for target, own_terms in enumerate(terms):
        start, end = end, end + len(own_terms)
        tiles += [(target, at, min(at + _TILE, end)) for at in range(start, end, _TILE)]
    padded = np.full((len(features), BINS), np.inf, dtype)
    for row, own_thresholds in zip(padded, thresholds, strict=True):
        row[: len(own_thresholds)] = own_thresholds
    return Tables(
        features=np.array(features, np.int32),
        counts=np.array(list(map(len, thresholds)), np.int32),
        thresholds=padded,
        nodes=np.array(list(map(tuple, nodes)), _NODE),
        roots=np.array(roots, np.int32),
        # A tree of one leaf has no step, and the kernel reads the one after it.
        steps=np.array([*steps, (0,) * 5] if most_leaves <= BINS else [], _STEP),
        starts=np.array(starts, np.int32),
        terms=np.array([term for own_terms in terms for term in own_terms], np.int32),
        values=np.concatenate([*values, np.zeros(0, ensemble.weights.dtype)]),
        tiles=np.array(tiles, np.int32),
    )


def _signed(low: Any, size: Any) -> tuple[Any, Any]:
    """Return the shift and the limit for a range of `size` bins that starts at `low`."""
    return (low + 128) % BINS, size - 128


def _columns_and_tests(
    ensemble: Ensemble, dtype: Any
) -> tuple[list[int], list[_Array], list[_Test]]:
    """Return each column's feature and thresholds, and each node's test."""
    limits = rounded_down(ensemble.thresholds, dtype)
    tests = np.zeros((len(limits), 3), np.int64)
    features: list[int] = []
    thresholds: list[_Array] = []
    branches = np.flatnonzero(~ensemble.is_leaf)
    branches = branches[np.argsort(ensemble.features[branches], kind="stable")]
    used, firsts = np.unique(ensemble.features[branches], return_index=True)
    for feature, own in zip(used.tolist(), np.split(branches, firsts[1:]), strict=False):
        is_equal = ensemble.is_equal[own]
        with np.errstate(under="ignore"):
            below = np.nextafter(limits[own[is_equal]], -np.inf)
        known = np.unique(np.concatenate([limits[own], below]))
        places = np.searchsorted(known, limits[own])
        parts = (places - is_equal) // _STRIDE
        bins, wraps = places - parts * _STRIDE, ensemble.missing_yes[own]
        tests[own, 0] = len(features) + parts
        lows = np.where(is_equal, bins, wraps * MISSING_BIN)
        tests[own, 1], tests[own, 2] = _signed(lows, np.where(is_equal, 1, bins + 1 + wraps))
        for start in range(0, len(known), _STRIDE):
            features.append(feature)
            thresholds.append(known[start : start + _STRIDE + 1])
    if len(features) > _MAX_COLUMNS:
        raise ValueError(f"its trees' thresholds fill over {_MAX_COLUMNS:,} columns of bins")
    return features or [0], thresholds or [limits[:0]], list(map(tuple, tests.tolist()))


def _add_nodes(
    nodes: list[list[int]], tree: int, visits: list[Visit], splits: list[list[_Test]]
) -> None:
    if not splits[0]:
        nodes.append([~0, ~0, tree, 0, 0, 0])
        return
    places, leaf = [], 0
    for visit, tests in zip(visits, splits, strict=True):
        places.append(place := len(nodes) if tests else ~leaf)
        leaf += not tests
        for test in tests:
            nodes.append([len(nodes) + 1, 0, tree, *test])
        if visit.parent >= 0:
            start = places[visit.parent]
            chain = nodes[start : start + len(splits[visit.parent])]
            for node in chain if visit.is_yes else chain[-1:]:
                node[visit.is_yes] = place


def _steps(visits: list[Visit], splits: list[list[_Test]]) -> list[tuple[int, ...]]:
    """List the steps that take every row from a tree's first leaf to its own.

    A row's state is the first leaf of the subtree that it has reached. In preorder, the rows whose
    state is a split's first leaf are those that have reached that split.
    """
    firsts, skips, leaves = [], {}, 0
    for visit, tests in zip(visits, splits, strict=True):
        firsts.append(leaves)
        if visit.is_yes:
            skips[visit.parent] = leaves - firsts[visit.parent]
        leaves += not tests
    depth = max(visit.depth for visit in visits)
    levels = sorted({(visits[at].depth, tuple(splits[at])) for at in skips})
    if leaves == 2**depth and len(levels) == depth and all(len(own) == 1 for _, own in levels):
        # The tree is symmetric, as CatBoost's are, so one step does a whole level.
        return [(*test, 0, 0) for _, (test,) in levels]
    return [(*test, firsts[at], skips[at]) for at, own in enumerate(splits) for test in own]
