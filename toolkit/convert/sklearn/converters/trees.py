"""Trees, forests and boosting as one ONNX ensemble that takes the same branches as scikit-learn.

scikit-learn rounds a row to float32 and compares that with a threshold in double precision. A
threshold that is rounded to the nearest float32 may land on the other side of a value; one that is
rounded down never does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from toolkit.backends.formats.estimators import (
    classes_of,
    is_adapted_booster,
    is_from_sklearn,
    members_of,
    unwrapped,
)
from toolkit.backends.formats.tree_ensembles import rounded_down
from toolkit.convert.sklearn.graph_builder import GraphBuilder, Outputs
from toolkit.convert.sklearn.steps import DECISION_FUNCTION, Step

_Array = NDArray[Any]

# ONNX Runtime takes a few rows through all of an operator's trees before the next few. This many
# nodes stay in a core's cache meanwhile, which a whole forest's nodes would not.
_GROUP_NODES = 12_000


@dataclass(frozen=True)
class Tree:
    feature: _Array
    threshold: _Array
    # Both are 0 or less at a leaf.
    left: _Array
    right: _Array
    missing_left: _Array
    # One row for each node, and one column for each class or target.
    values: _Array
    # The class or target of the first of those columns.
    first_target: int = 0
    # The nodes that send a value left if it equals the threshold, and not also if it is less.
    is_equal: _Array | None = None


@dataclass(frozen=True)
class _Ensemble:
    trees: Sequence[Tree]
    base: _Array | None = None
    # What the sums are divided by. For a softmax, this is its temperature.
    divisor: float = 1.0
    has_softmax: bool = False
    # Whether scikit-learn rounds each row to float32 first.
    rounds_rows: bool = True
    # Whether the sum is the logarithm of the prediction.
    has_log_link: bool = False


def _read_tree(estimator: Any) -> Tree:
    own = estimator.tree_
    values = own.value[:, 0] if hasattr(estimator, "classes_") else own.value[:, :, 0]
    parts = own.feature, own.threshold, own.children_left, own.children_right
    return Tree(*parts, own.missing_go_to_left, values)


def _read_hist_tree(nodes: _Array) -> Tree:
    parts = nodes["feature_idx"], nodes["num_threshold"], nodes["left"], nodes["right"]
    return Tree(*parts, nodes["missing_go_to_left"], nodes["value"][:, None])


def _in_column(tree: Tree, column: int, width: int, factor: float = 1.0) -> Tree:
    return replace(tree, values=factor * tree.values * np.eye(width)[column])


def _bagged_trees(model: Any) -> list[Tree]:
    """Read bagged trees, each of which has its own columns and may not have seen every class."""
    trees = []
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        tree = _read_tree(member)
        if hasattr(model, "classes_"):
            one_hot = np.eye(model.n_classes_)[member.classes_.astype(int)]
            tree = replace(tree, values=tree.values @ one_hot)
        trees.append(replace(tree, feature=columns[tree.feature.clip(0)]))
    return trees


def _isolation_forest(model: Any) -> _Ensemble:
    """Sum a row's depths, minus the sum that scores `offset_`. An inlier's result is positive."""
    from sklearn.ensemble._iforest import _average_path_length

    trees, has_subsets = [], model._max_features != model.n_features_in_
    for at, tree in enumerate(map(_read_tree, model.estimators_)):
        depths = model._decision_path_lengths[at] + model._average_path_length_per_tree[at] - 1
        used = model.estimators_features_[at][tree.feature.clip(0)] if has_subsets else tree.feature
        trees.append(replace(tree, feature=used, values=depths[:, None]))
    limit = -np.log2(-model.offset_) * len(trees) * _average_path_length([model._max_samples])
    # `offset_` may be a training row's own score. That row is an inlier, however its sum rounds.
    return _Ensemble(trees, -limit * (1 - np.finfo(np.float32).eps))


def _ensemble_of(model: Any) -> _Ensemble | None:
    kind, is_classifier = type(model).__name__, hasattr(model, "classes_")
    if not is_from_sklearn(model) or (is_classifier and getattr(model, "n_outputs_", 1) > 1):
        return None
    if kind.startswith(("DecisionTree", "ExtraTree", "RandomForest")):
        members = getattr(model, "estimators_", [model])
        return _Ensemble(list(map(_read_tree, members)), divisor=len(members))
    if kind == "IsolationForest":
        return _isolation_forest(model)
    if kind.startswith("Bagging") and hasattr(model.estimators_[0], "tree_"):
        return _Ensemble(_bagged_trees(model), divisor=len(model.estimators_))
    if kind == "AdaBoostClassifier" and hasattr(model.estimators_[0], "tree_"):
        count, trees = model.n_classes_, list(map(_read_tree, model.estimators_))
        votes = np.where(np.eye(count), 1, -1 / (count - 1)) / model.estimator_weights_.sum()
        pairs = zip(trees, model.estimator_weights_, strict=False)
        trees = [replace(tree, values=own * votes[tree.values.argmax(1)]) for tree, own in pairs]
        return _Ensemble(trees, divisor=count - 1, has_softmax=True)
    if kind.startswith("GradientBoosting") and model.init in (None, "zero"):
        width, rate = model.estimators_.shape[1], model.learning_rate
        trees = [
            _in_column(_read_tree(own), at, width, rate)
            for (_, at), own in np.ndenumerate(model.estimators_)
        ]
        base = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
        return _Ensemble(trees, base, 0.5 if model.loss == "exponential" else 1, is_classifier)
    if kind.startswith("HistGradient") and model.is_categorical_ is None:
        rounds = (enumerate(row) for row in model._predictors)
        width = model.n_trees_per_iteration_
        trees = [
            _in_column(_read_hist_tree(own.nodes), at, width) for row in rounds for at, own in row
        ]
        base, has_log_link = model._baseline_prediction.ravel(), model.loss in ("poisson", "gamma")
        return _Ensemble(
            trees, base, 1, is_classifier, rounds_rows=False, has_log_link=has_log_link
        )
    return None


def is_tree_ensemble(model: Any) -> bool:
    return _ensemble_of(model) is not None


def splits_in(model: Any) -> Iterator[tuple[_Array, _Array]]:
    """Yield the columns and thresholds of each tree that reads the model's own columns."""
    model = unwrapped(model)
    if hasattr(model, "tree_"):
        yield model.tree_.feature, model.tree_.threshold
    for predictor in chain.from_iterable(getattr(model, "_predictors", ())):
        tree = _read_hist_tree(predictor.nodes)
        yield np.where(tree.left > 0, tree.feature, -1), tree.threshold
    subsets = getattr(model, "estimators_features_", None)
    for at, member in enumerate(members_of(model)):
        for used, thresholds in splits_in(member):
            columns = np.where(used < 0, -1, subsets[at][used.clip(0)]) if subsets else used
            yield columns, thresholds


def rounds_to_float32(model: Any) -> bool:
    """Say whether the model is made of trees that round their inputs to float32."""
    if is_adapted_booster(model):
        # A category may be a number that float32 cannot hold.
        return model.rounds_to_float32 and not model.categories
    members = np.ravel(np.array(getattr(model, "estimators_", [model]), object))
    return all(hasattr(own, "tree_") for own in members)


def convert_trees(graph: GraphBuilder, step: Step) -> Outputs | None:
    if (ensemble := _ensemble_of(step.estimator)) is None:
        return None
    classes, trees = classes_of(step.estimator), ensemble.trees
    is_binary = len(classes) == 2
    if is_binary and trees[0].values.shape[1] == 2:
        # The margin between two classes is half the work, and its sign survives float32 rounding.
        trees = [replace(tree, values=np.diff(tree.values)) for tree in trees]
    sums = _sum_of_trees(graph, step.inputs["X"].dtype, replace(ensemble, trees=trees))
    if step.method == DECISION_FUNCTION:
        return {"values": sums}
    totals = sums = graph.op("Mul", sums, [-0.5, 0.5]) if is_binary else sums
    if is_binary and not ensemble.has_softmax:
        # Recover each class's own votes, so that dividing them rounds as it does in scikit-learn.
        totals = graph.op("Add", sums, ensemble.divisor / 2)
    scores = graph.op("Div", totals, float(ensemble.divisor))
    if not len(classes):
        return {"values": graph.op("Exp", scores) if ensemble.has_log_link else scores}
    if ensemble.has_softmax:
        scores = graph.op("Softmax", scores, axis=1)
    return {"label": graph.best_class(classes, sums), "probabilities": scores}


def _sum_of_trees(graph: GraphBuilder, dtype: Any, ensemble: _Ensemble) -> str:
    trees = ensemble.trees
    # Whole votes add up exactly in float32, which is faster. Fractions need double.
    is_single = ensemble.rounds_rows and not any((t.values[t.left <= 0] % 1).any() for t in trees)
    rows = graph.cast("X", np.float32) if ensemble.rounds_rows and dtype != np.float32 else "X"
    rows = rows if is_single else graph.cast(rows, np.float64)
    size = max(_GROUP_NODES * len(trees) // sum(len(tree.left) for tree in trees), 2)
    groups = (trees[start : start + size] for start in range(0, len(trees), size))
    parts = [graph.cast(ensemble_node(graph, rows, own, is_single), np.float64) for own in groups]
    if ensemble.base is not None:
        parts.append(graph.constant(ensemble.base, np.float64))
    return graph.sum(parts)


def ensemble_node(graph: GraphBuilder, rows: str, trees: Sequence[Tree], is_single: bool) -> str:
    def every(field: str) -> _Array:
        return np.concatenate([getattr(tree, field) for tree in trees])

    tree_ids = np.repeat(np.arange(len(trees)), [len(tree.left) for tree in trees])
    nodes = np.concatenate([np.arange(len(tree.left)) for tree in trees])
    firsts = np.array([tree.first_target for tree in trees])[tree_ids]
    is_equal = np.concatenate(
        [np.zeros(len(own.left), bool) if own.is_equal is None else own.is_equal for own in trees]
    )
    is_leaf, values, thresholds = every("left") <= 0, every("values"), every("threshold")
    leaves, targets = np.nonzero(is_leaf[:, None] & ((values != 0) | (values.shape[1] == 1)))
    numbers = {"nodes_values": thresholds, "target_weights": values[leaves, targets]}
    if is_single:
        numbers["nodes_values"] = rounded_down(thresholds, np.float32)
        attributes: dict[str, Any] = {name: own.tolist() for name, own in numbers.items()}
    else:
        attributes = {
            f"{k}_as_tensor": numpy_helper.from_array(v.astype(np.float64))
            for k, v in numbers.items()
        }

    def of_branches(field: str) -> Any:
        return np.where(is_leaf, 0, every(field)).tolist()

    return graph.op(
        "TreeEnsembleRegressor",
        rows,
        domain="ai.onnx.ml",
        n_targets=int(firsts.max()) + values.shape[1],
        nodes_treeids=tree_ids.tolist(),
        nodes_nodeids=nodes.tolist(),
        nodes_modes=np.select([is_leaf, is_equal], [b"LEAF", b"BRANCH_EQ"], b"BRANCH_LEQ").tolist(),
        nodes_featureids=of_branches("feature"),
        nodes_truenodeids=of_branches("left"),
        nodes_falsenodeids=of_branches("right"),
        nodes_missing_value_tracks_true=of_branches("missing_left"),
        target_treeids=tree_ids[leaves].tolist(),
        target_nodeids=nodes[leaves].tolist(),
        target_ids=(firsts[leaves] + targets).tolist(),
        **attributes,
    )
