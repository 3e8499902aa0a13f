"""Trees, forests and boosting as one ONNX ensemble that takes the same branches as scikit-learn.

scikit-learn rounds a row to float32 and compares that with a threshold in double precision. A
threshold that is rounded to the nearest float32 may land on the other side of a value; one that is
rounded down never does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import as_labels, classes_of, members_of, unwrapped
from toolkit.convert.sklearn.drafts import Draft

_Array = NDArray[Any]

# ONNX Runtime takes a few rows through all of an operator's trees before the next few. So many
# nodes stay in a core's cache meanwhile, and a whole forest's would not.
_GROUP_NODES = 12_000


@dataclass(frozen=True)
class _Tree:
    feature: _Array
    threshold: _Array
    # Both are 0 or less at a leaf.
    left: _Array
    right: _Array
    missing_left: _Array
    # One row for each node, and one column for each class or target.
    values: _Array


@dataclass(frozen=True)
class _Ensemble:
    trees: Sequence[_Tree]
    base: _Array | None = None
    # What the sums are divided by; for a softmax, its temperature.
    divisor: float = 1.0
    has_softmax: bool = False
    rounds_rows: bool = True
    # Whether the sum is the logarithm of the prediction.
    has_log_link: bool = False


def _plain(estimator: Any) -> _Tree:
    own = estimator.tree_
    values = own.value[:, 0] if hasattr(estimator, "classes_") else own.value[:, :, 0]
    parts = own.feature, own.threshold, own.children_left, own.children_right
    return _Tree(*parts, own.missing_go_to_left, values)


def _binned(nodes: _Array) -> _Tree:
    parts = nodes["feature_idx"], nodes["num_threshold"], nodes["left"], nodes["right"]
    return _Tree(*parts, nodes["missing_go_to_left"], nodes["value"][:, None])


def _in_column(tree: _Tree, column: int, width: int, factor: float = 1.0) -> _Tree:
    return replace(tree, values=factor * tree.values * np.eye(width)[column])


def _bagged(step: Any) -> list[_Tree]:
    """Each tree was fitted on its own columns, and may not have met every class."""
    trees = []
    for member, columns in zip(step.estimators_, step.estimators_features_, strict=True):
        tree = _plain(member)
        if hasattr(step, "classes_"):
            places = np.eye(step.n_classes_)[member.classes_.astype(int)]
            tree = replace(tree, values=tree.values @ places)
        trees.append(replace(tree, feature=columns[tree.feature.clip(0)]))
    return trees


def _isolating(step: Any) -> _Ensemble:
    """A row is an inlier if its depths add up to the sum at which its score is `offset_`."""
    from sklearn.ensemble._iforest import _average_path_length

    trees, has_subsets = [], step._max_features != step.n_features_in_
    for at, tree in enumerate(map(_plain, step.estimators_)):
        depths = step._decision_path_lengths[at] + step._average_path_length_per_tree[at] - 1
        used = step.estimators_features_[at][tree.feature.clip(0)] if has_subsets else tree.feature
        trees.append(replace(tree, feature=used, values=depths[:, None]))
    limit = -np.log2(-step.offset_) * len(trees) * _average_path_length([step._max_samples])
    # `offset_` may be a training row's own score. That row is an inlier, however its sum rounds.
    return _Ensemble(trees, -limit * (1 - np.finfo(np.float32).eps))


def _ensemble_of(step: Any) -> _Ensemble | None:
    kind, is_classifier = type(step).__name__, hasattr(step, "classes_")
    if not type(step).__module__.startswith("sklearn.") or (
        getattr(step, "n_outputs_", 1) > 1 and is_classifier
    ):
        return None
    if kind.startswith(("DecisionTree", "ExtraTree", "RandomForest")):
        members = getattr(step, "estimators_", [step])
        return _Ensemble(list(map(_plain, members)), divisor=len(members))
    if kind == "IsolationForest":
        return _isolating(step)
    if kind.startswith("Bagging") and hasattr(step.estimators_[0], "tree_"):
        return _Ensemble(_bagged(step), divisor=len(step.estimators_))
    if kind == "AdaBoostClassifier" and hasattr(step.estimators_[0], "tree_"):
        count, trees = step.n_classes_, list(map(_plain, step.estimators_))
        votes = np.where(np.eye(count), 1, -1 / (count - 1)) / step.estimator_weights_.sum()
        pairs = zip(trees, step.estimator_weights_, strict=False)
        trees = [replace(tree, values=own * votes[tree.values.argmax(1)]) for tree, own in pairs]
        return _Ensemble(trees, divisor=count - 1, has_softmax=True)
    if kind.startswith("GradientBoosting") and step.init in (None, "zero"):
        width, rate = step.estimators_.shape[1], step.learning_rate
        trees = [
            _in_column(_plain(own), at, width, rate)
            for (_, at), own in np.ndenumerate(step.estimators_)
        ]
        base = step._raw_predict_init(np.zeros((1, step.n_features_in_), np.float32))[0]
        return _Ensemble(trees, base, 0.5 if step.loss == "exponential" else 1, is_classifier)
    if kind.startswith("HistGradient") and step.is_categorical_ is None:
        rounds = (enumerate(row) for row in step._predictors)
        width = step.n_trees_per_iteration_
        trees = [_in_column(_binned(own.nodes), at, width) for row in rounds for at, own in row]
        base, has_log_link = step._baseline_prediction.ravel(), step.loss in ("poisson", "gamma")
        return _Ensemble(
            trees, base, 1, is_classifier, rounds_rows=False, has_log_link=has_log_link
        )
    return None


def is_tree_ensemble(step: Any) -> bool:
    return _ensemble_of(step) is not None


def splits_in(step: Any) -> Iterator[tuple[_Array, _Array]]:
    """For each tree that reads the step's own columns, its nodes' columns and thresholds."""
    step = unwrapped(step)
    if hasattr(step, "tree_"):
        yield step.tree_.feature, step.tree_.threshold
    for tree in (_binned(own.nodes) for row in getattr(step, "_predictors", ()) for own in row):
        yield np.where(tree.left > 0, tree.feature, -1), tree.threshold
    subsets = getattr(step, "estimators_features_", None)
    for at, member in enumerate(members_of(step)):
        for used, limits in splits_in(member):
            yield (np.where(used < 0, -1, subsets[at][used.clip(0)]) if subsets else used), limits


def has_infinite_threshold(part: Any) -> bool:
    """Whether a tree, nested anywhere, has a split that only sets missing values apart."""
    if hasattr(part, "tree_"):
        return bool(np.isinf(part.tree_.threshold).any())
    if isinstance(part, list | tuple) or (isinstance(part, np.ndarray) and part.dtype == object):
        return any(map(has_infinite_threshold, part))
    is_sklearn = type(part).__module__.startswith("sklearn.") or hasattr(part, "get_params")
    return is_sklearn and has_infinite_threshold(list(getattr(part, "__dict__", {}).values()))


def rounds_its_rows(step: Any) -> bool:
    """Whether it is made of trees that see float32 alone."""
    members = np.ravel(np.array(getattr(step, "estimators_", [step]), object))
    return all(hasattr(own, "tree_") for own in members)


def tree_graph(step: Any, inputs: Tensors, gives_scores: bool) -> onnx.ModelProto | None:
    """None for any other kind of step. The scores are those of `decision_function`."""
    if (found := _ensemble_of(step)) is None:
        return None
    draft, classes = Draft(inputs), as_labels(classes_of(step))
    trees, is_binary = found.trees, len(classes) == 2
    if is_binary and trees[0].values.shape[1] == 2:
        # The lead of one class is half the work, and its sign survives rounding to float32.
        trees = [replace(tree, values=np.diff(tree.values)) for tree in trees]
    sums = _summed(draft, inputs["X"].dtype, replace(found, trees=trees))
    if gives_scores:
        return draft.finished({"values": sums})
    totals = sums = draft.add("Mul", sums, draft.constant([-0.5, 0.5])) if is_binary else sums
    if is_binary and not found.has_softmax:
        # Each class's own votes, so that dividing them rounds as it does in scikit-learn.
        totals = draft.add("Add", sums, draft.number(found.divisor / 2))
    scores = draft.add("Div", totals, draft.number(found.divisor))
    if not len(classes):
        return draft.finished(
            {"values": draft.add("Exp", scores) if found.has_log_link else scores}
        )
    if found.has_softmax:
        scores = draft.add("Softmax", scores, axis=1)
    best = draft.add("ArgMax", sums, axis=1, keepdims=0)
    return draft.finished(
        {"label": draft.add("Gather", draft.constant(classes), best), "probabilities": scores}
    )


def _summed(draft: Draft, dtype: Any, ensemble: _Ensemble) -> str:
    trees = ensemble.trees
    # Whole votes add up exactly in float32, which is the quicker. Fractions need double.
    is_single = ensemble.rounds_rows and not any((t.values[t.left <= 0] % 1).any() for t in trees)
    rows = draft.cast("X", np.float32) if ensemble.rounds_rows and dtype != np.float32 else "X"
    rows = rows if is_single else draft.cast(rows, np.float64)
    size = max(_GROUP_NODES * len(trees) // sum(len(tree.left) for tree in trees), 2)
    groups = (trees[start : start + size] for start in range(0, len(trees), size))
    parts = [draft.cast(_group(draft, rows, own, is_single), np.float64) for own in groups]
    parts += [] if ensemble.base is None else [draft.constant(ensemble.base, np.float64)]
    return reduce(partial(draft.add, "Add"), parts)


def _group(draft: Draft, rows: str, trees: Sequence[_Tree], is_single: bool) -> str:
    def every(field: str) -> _Array:
        return np.concatenate([getattr(tree, field) for tree in trees])

    owners = np.repeat(np.arange(len(trees)), [len(tree.left) for tree in trees])
    nodes = np.concatenate([np.arange(len(tree.left)) for tree in trees])
    is_leaf, values, limits = every("left") <= 0, every("values"), every("threshold")
    leaves, targets = np.nonzero(is_leaf[:, None] & ((values != 0) | (values.shape[1] == 1)))
    numbers = {"nodes_values": limits, "target_weights": values[leaves, targets]}
    if is_single:
        near = limits.astype(np.float32)
        numbers["nodes_values"] = np.where(
            near > limits, np.nextafter(near, np.float32(-np.inf)), near
        )
        attributes: dict[str, Any] = {name: own.tolist() for name, own in numbers.items()}
    else:
        attributes = {
            f"{k}_as_tensor": numpy_helper.from_array(v.astype(np.float64))
            for k, v in numbers.items()
        }

    def of_branches(field: str) -> Any:
        return np.where(is_leaf, 0, every(field)).tolist()

    return draft.add(
        "TreeEnsembleRegressor",
        rows,
        domain="ai.onnx.ml",
        n_targets=values.shape[1],
        nodes_treeids=owners.tolist(),
        nodes_nodeids=nodes.tolist(),
        nodes_modes=np.where(is_leaf, b"LEAF", b"BRANCH_LEQ").tolist(),
        nodes_featureids=of_branches("feature"),
        nodes_truenodeids=of_branches("left"),
        nodes_falsenodeids=of_branches("right"),
        nodes_missing_value_tracks_true=of_branches("missing_left"),
        target_treeids=owners[leaves].tolist(),
        target_nodeids=nodes[leaves].tolist(),
        target_ids=targets.tolist(),
        **attributes,
    )
