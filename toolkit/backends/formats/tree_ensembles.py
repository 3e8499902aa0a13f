"""Reading ONNX's TreeEnsembleRegressor, for the backends that run its trees themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

_Array = NDArray[Any]


class Visit(NamedTuple):
    """A leaf, or a split that is made of one or more nodes."""

    nodes: list[int]
    depth: int
    # The position of the parent among the tree's visits, and whether its test led here.
    parent: int
    is_yes: bool


@dataclass(frozen=True)
class Ensemble:
    """The nodes of all the trees in one list. Each tests `x <= threshold` or `x == threshold`."""

    roots: _Array
    is_leaf: _Array
    is_equal: _Array
    features: _Array
    thresholds: _Array
    # Whether a missing value passes the test.
    missing_yes: _Array
    yes: _Array
    no: _Array
    # What the leaves add to the sums: the leaf's node, the target and the amount of each addition.
    leaves: _Array
    targets: _Array
    weights: _Array
    # What each target's sum starts from.
    base: _Array

    def visits(self) -> Iterator[list[Visit]]:
        """Yield each tree in preorder, with "no" before "yes".

        ONNX spells a split on a set as a chain of equality tests that share their "yes" child.
        Such a chain is one visit.
        """
        yes, no, features = self.yes.tolist(), self.no.tolist(), self.features.tolist()
        is_leaf, is_equal = self.is_leaf.tolist(), self.is_equal.tolist()
        seen = 0
        for root in self.roots.tolist():
            found: list[Visit] = []
            waiting = [Visit([root], 0, -1, False)]
            while waiting:
                found.append(visit := waiting.pop())
                last = visit.nodes[0]
                while is_equal[last] and is_equal[no[last]] and len(visit.nodes) <= len(no):
                    if (yes[last], features[last]) != (yes[no[last]], features[no[last]]):
                        break
                    visit.nodes.append(last := no[last])
                if (seen := seen + len(visit.nodes)) > len(no):
                    raise ValueError("the nodes of its tree ensemble do not form trees")
                if not is_leaf[last]:
                    depth, parent = visit.depth + 1, len(found) - 1
                    waiting.append(Visit([yes[last]], depth, parent, True))
                    waiting.append(Visit([no[last]], depth, parent, False))
            yield found

    def leaf_values(self) -> Iterator[tuple[int, _Array, _Array]]:
        """Yield each tree's first node, its targets, and its nodes' values for those targets."""
        order = np.argsort(self.leaves, kind="stable")
        bounds = np.append(self.roots, len(self.no))
        ends = np.searchsorted(self.leaves[order], bounds)
        for tree, root in enumerate(self.roots.tolist()):
            own = order[ends[tree] : ends[tree + 1]]
            targets, columns = np.unique(self.targets[own], return_inverse=True)
            values = np.zeros((bounds[tree + 1] - root, len(targets)), self.weights.dtype)
            np.add.at(values, (self.leaves[own] - root, columns), self.weights[own])
            yield root, targets, values


def read_ensemble(attributes: Mapping[str, Any]) -> Ensemble | None:
    """Return None if the operator does more than add up trees with those two kinds of tests."""

    def array(name: str, dtype: Any = np.int64) -> _Array:
        """Read an attribute that is stored as a list, or as a tensor if it holds doubles."""
        if tensor := attributes.get(f"{name}_as_tensor"):
            return numpy_helper.to_array(tensor)
        return np.asarray(attributes.get(name, ()), dtype)

    modes = np.array(attributes["nodes_modes"])
    is_plain = attributes.get("aggregate_function", b"SUM") == b"SUM"
    is_plain &= attributes.get("post_transform", b"NONE") == b"NONE"
    is_plain &= np.isin(modes, [b"LEAF", b"BRANCH_LEQ", b"BRANCH_EQ"]).all()
    trees, nodes = array("nodes_treeids"), array("nodes_nodeids")
    roots = np.flatnonzero(nodes == 0)
    is_in_order = trees.max() < len(roots) and (roots[trees] + nodes == np.arange(len(nodes))).all()
    if not (is_plain and is_in_order):
        return None
    ensemble = Ensemble(
        roots=roots,
        is_leaf=modes == b"LEAF",
        is_equal=modes == b"BRANCH_EQ",
        features=np.where(modes == b"LEAF", 0, array("nodes_featureids")),
        thresholds=array("nodes_values", np.float32),
        missing_yes=np.resize(array("nodes_missing_value_tracks_true"), len(nodes)) > 0,
        yes=roots[trees] + array("nodes_truenodeids"),
        no=roots[trees] + array("nodes_falsenodeids"),
        leaves=roots[array("target_treeids")] + array("target_nodeids"),
        targets=array("target_ids"),
        weights=array("target_weights", np.float32),
        base=np.resize(array("base_values", np.float32), attributes["n_targets"]),
    )
    # Compiled code does not check its indices.
    if (
        ensemble.features.min() < 0
        or not np.isin(ensemble.targets, range(len(ensemble.base))).all()
    ):
        raise ValueError("its tree ensemble names a feature or a target that does not exist")
    return ensemble


def rounded_down(thresholds: _Array, dtype: Any) -> _Array:
    """Round thresholds so that `x <= threshold` has the same result for every x of this type."""
    with np.errstate(over="ignore", under="ignore"):
        rounded = thresholds.astype(dtype)
        return np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)
