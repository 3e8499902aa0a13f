"""Reading the trees of XGBoost, LightGBM and CatBoost models.

Each reader raises a ValueError that gives the cause if the model is more than a sum of such trees.
"""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.formats.boosters import (
    BoostedModel,
    CatBoostModel,
    LightGBMModel,
    XGBoostModel,
    fields_in,
)
from toolkit.convert.sklearn.converters.trees import Tree

_Array = NDArray[Any]
Link = Literal["identity", "sigmoid", "softmax", "exp", "softplus", "step", "square"]

# LightGBM takes a number of up to this size for zero.
LIGHTGBM_ZERO = float(np.float32(1e-35))
# An ONNX graph spells out every node, also of a symmetric tree, and must fit in memory.
_MAX_VALUES = 4_000_000
# No category's code is this, so it stands for an empty set.
_NO_CODE = 2**24

_XGBOOST_LINKS: dict[str, Link] = {
    **dict.fromkeys(("binary:logistic", "reg:logistic"), "sigmoid"),
    **dict.fromkeys(("multi:softmax", "multi:softprob"), "softmax"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), "exp"),
    **dict.fromkeys(("survival:cox", "survival:aft"), "exp"),
    "binary:hinge": "step",
}
_LIGHTGBM_LINKS: dict[str, Link] = {
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), "sigmoid"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    "multiclass": "softmax",
    "cross_entropy_lambda": "softplus",
}
# Each output of these losses has a probability of its own.
_CATBOOST_APART = ("MultiClassOneVsAll", "MultiLogloss", "MultiCrossEntropy")


@dataclass(frozen=True)
class Forest:
    trees: Sequence[Tree]
    # What each target's sum starts from. Its type is the one that the library adds in.
    base: _Array
    # The prediction is `link(scale * sum)`.
    link: Link = "identity"
    scale: float = 1.0
    # The columns in which zero counts as missing.
    zero_is_missing: Sequence[int] = ()


def forest_of(model: BoostedModel) -> Forest:
    if isinstance(model, XGBoostModel):
        forest = _xgboost_forest(model)
    elif isinstance(model, LightGBMModel):
        forest = _lightgbm_forest(model)
    else:
        assert isinstance(model, CatBoostModel)
        forest = _catboost_forest(model)
    if not forest.trees:
        raise ValueError("it has no trees")
    _check_size(sum(tree.values.size for tree in forest.trees))
    return forest


def split_values(model: BoostedModel) -> dict[int, tuple[_Array, bool]]:
    """Return what each feature is compared with, and whether those are codes of categories.

    The result is empty if the trees cannot be read.
    """
    try:
        trees = forest_of(model).trees
    except ValueError:
        return {}
    features = np.concatenate([np.where(own.left > 0, own.feature, -1) for own in trees])
    thresholds = np.concatenate([own.threshold for own in trees])
    coded = set_features(trees)
    # A split that only sets missing values apart has an infinite or a huge threshold.
    features[np.abs(thresholds) > 1e38] = -1
    return {at: (thresholds[features == at], at in coded) for at in set(features.tolist()) - {-1}}


def set_features(trees: Sequence[Tree]) -> set[int]:
    """Return the features that are split by sets of categories."""
    used = (tree.feature[tree.is_equal] for tree in trees if tree.is_equal is not None)
    return {feature for own in used for feature in own.tolist()}


def _check_size(values: int) -> None:
    if values > _MAX_VALUES:
        raise ValueError(f"its trees have {values:,} nodes, and the limit is {_MAX_VALUES:,}")


def _with_sets(tree: Tree, sets: Mapping[int, Sequence[int]]) -> Tree:
    """Drop the nodes that no row reaches, and spell each split on a set as a chain of equalities.

    `sets` has the categories that go left at such a split.
    """
    left, right = tree.left.tolist(), tree.right.tolist()
    order, places, sources = [0], {}, list[int]()
    for node in order:
        places[node] = len(sources)
        sources += [node] * max(len(sets.get(node, ())), 1)
        order += [left[node], right[node]] if left[node] > 0 else []
        if len(order) > len(left):
            raise ValueError("its nodes do not form trees")
    is_leaf = tree.left[sources] <= 0
    lefts, rights = (
        np.where(is_leaf, 0, [places.get(side[node], 0) for node in sources])
        for side in (left, right)
    )
    thresholds, is_equal = tree.threshold[sources], np.zeros(len(sources), bool)
    for node in sets.keys() & places.keys():
        start, codes = places[node], sets[node] or [_NO_CODE]
        end = start + len(codes)
        thresholds[start:end], is_equal[start:end] = codes, True
        rights[start : end - 1] = range(start + 1, end)
    parts = tree.feature[sources], thresholds, lefts, rights, tree.missing_left[sources]
    return Tree(*parts, tree.values[sources], tree.first_target, is_equal)


def _xgboost_forest(model: XGBoostModel) -> Forest:
    import xgboost

    if model.is_linear:
        raise ValueError("gblinear has no trees")
    saved = json.loads(model.model.save_raw("json"))
    booster = saved["learner"]["gradient_booster"]
    own = booster.get("gbtree", booster)["model"]
    weights = booster.get("weight_drop") or own.get("weight_drop") or [1] * len(own["trees"])
    parts = zip(own["trees"], own["tree_info"], weights, strict=True)
    trees = [_xgboost_tree(*part) for part in parts]
    # How base_score becomes a margin depends on the objective and the version, so XGBoost is asked
    # what the model predicts without its trees.
    own.update(trees=[], tree_info=[], iteration_indptr=[0])
    own["gbtree_model_param"]["num_trees"] = "0"
    weights.clear()
    saved["learner"]["learner_model_param"]["boost_from_average"] = "0"
    bare = xgboost.Booster(model_file=bytearray(json.dumps(saved, ensure_ascii=False).encode()))
    row = xgboost.DMatrix(np.full((1, model.n_features_in_), np.nan))
    base = bare.predict(row, output_margin=True, validate_features=False).ravel()
    return Forest(trees, base, _XGBOOST_LINKS.get(model.objective, "identity"))


def _xgboost_tree(own: Mapping[str, Any], target: int, weight: float) -> Tree:
    left, right = np.array(own["left_children"]), np.array(own["right_children"])
    conditions = np.array(own["split_conditions"], np.float32)
    values, width = conditions[:, None], int(own["tree_param"]["size_leaf_vector"])
    if width > 1:
        values = np.array(own.get("leaf_weights") or own["base_weights"], np.float32)
        values = values.reshape(-1, width)
        values = values[np.where(left < 0, right, 0)] if own.get("leaf_weights") else values
    places = zip(own["categories_segments"], own["categories_sizes"], strict=True)
    sets = {
        node: own["categories"][start : start + size]
        for node, (start, size) in zip(own["categories_nodes"], places, strict=True)
        if left[node] > 0
    }
    # XGBoost sends a set's members to the right, and numbers to the left if `x < condition`.
    is_set = np.isin(range(len(left)), list(sets))
    tree = Tree(
        np.array(own["split_indices"]),
        np.nextafter(conditions, -np.inf),
        np.where(is_set, right, left),
        np.where(is_set, left, right),
        np.array(own["default_left"], bool) ^ is_set,
        values * np.float32(weight),
        target,
    )
    return _with_sets(tree, sets)


def _lightgbm_forest(model: LightGBMModel) -> Forest:
    text = model.model.model_to_string().partition("\nend of trees")[0]
    width, trees = int(model.header["num_tree_per_iteration"]), []
    zeros: dict[bool, set[int]] = {False: set(), True: set()}
    for at, section in enumerate(text.split("\nTree=")[1:]):
        tree, kinds = _lightgbm_tree(fields_in(section))
        trees.append(replace(tree, first_target=at % width))
        for feature, zero_is_missing in kinds:
            zeros[zero_is_missing].add(feature)
    if zeros[False] & zeros[True]:
        raise ValueError("only some of its trees take zero for a missing value")
    options = dict(own.partition(":")[::2] for own in model.options)
    scale = float(options.get("sigmoid", 1))
    scale /= len(trees) // width if "average_output" in model.header else 1
    link = _LIGHTGBM_LINKS.get(model.objective, "square" if "sqrt" in options else "identity")
    return Forest(trees, np.zeros(width), link, scale, sorted(zeros[True]))


def _lightgbm_tree(own: Mapping[str, str]) -> tuple[Tree, set[tuple[int, bool]]]:
    """Return a tree, and for each of its numeric features whether zero counts as missing."""

    def array(name: str, dtype: Any = np.int64) -> _Array:
        return np.array(own.get(name, "").split(), dtype)

    if own.get("is_linear") == "1":
        raise ValueError("its leaves hold linear models (linear_tree), and ONNX's hold constants")
    kinds, thresholds, leaves = (
        array("decision_type"),
        array("threshold", float),
        array("leaf_value", float),
    )
    features, bounds, bits = (
        array("split_feature"),
        array("cat_boundaries"),
        array("cat_threshold", "<u4"),
    )
    is_set, missing_type, sets = kinds & 1 > 0, kinds >> 2 & 3, {}
    for node in np.flatnonzero(is_set).tolist():
        start, end = bounds[int(thresholds[node]) :][:2]
        members = np.unpackbits(bits[start:end].view(np.uint8), bitorder="little")
        sets[node] = np.flatnonzero(members).tolist()
    # A feature that was never missing in training has zero in place of a missing value.
    missing_left = np.where(missing_type == 0, thresholds >= 0, kinds & 2 > 0) & ~is_set
    thresholds[thresholds == -LIGHTGBM_ZERO] = np.nextafter(-LIGHTGBM_ZERO, -1)
    # The leaves follow the splits. LightGBM refers to a leaf by the complement of its number.
    sides = [array("left_child"), array("right_child")]
    sides = [np.where(side < 0, len(kinds) + ~side, side) for side in sides]
    columns = [
        np.pad(part, (0, len(leaves))) for part in (features, thresholds, *sides, missing_left)
    ]
    values = np.pad(leaves, (len(kinds), 0))[:, None]
    tree = Tree(columns[0], columns[1], columns[2], columns[3], columns[4], values)
    pairs = zip(features[~is_set].tolist(), (missing_type[~is_set] == 1).tolist(), strict=True)
    return _with_sets(tree, sets), set(pairs)


def _catboost_forest(model: CatBoostModel) -> Forest:
    if model.text_columns:
        raise ValueError(
            "CatBoost keeps only hashes of its categories and texts, and ONNX cannot compute them"
        )
    if model.objective == "RMSEWithUncertainty":
        raise ValueError("its two outputs have different link functions")
    _check_size(2 * len(model.model.get_leaf_values()))
    with tempfile.TemporaryDirectory() as folder:
        model.model.save_model(f"{folder}/model.json", format="json")
        saved = json.loads(Path(folder, "model.json").read_bytes())
    features = saved["features_info"]["float_features"]
    scale, bias = saved["scale_and_bias"]
    roots = [_nested(own, len(own["splits"] or ())) for own in saved.get("oblivious_trees", ())]
    trees = [_catboost_tree(root, features, scale) for root in roots or saved["trees"]]
    link: Link = "identity"
    if hasattr(model.model, "predict_proba"):
        is_joint = trees[0].values.shape[1] > 1 and model.objective not in _CATBOOST_APART
        link = "softmax" if is_joint else "sigmoid"
    elif model.objective in ("Poisson", "Tweedie") and "Regressor" in type(model.model).__name__:
        link = "exp"
    return Forest(trees, np.resize(np.array(bias, float), trees[0].values.shape[1]), link)


def _nested(tree: Mapping[str, Any], depth: int, leaf: int = 0) -> dict[str, Any]:
    """Write a symmetric tree as CatBoost writes others. Split number n sets bit n of the leaf."""
    if not depth:
        width = len(tree["leaf_values"]) >> len(tree["splits"] or ())
        return {"value": tree["leaf_values"][leaf * width : (leaf + 1) * width]}
    left, right = (_nested(tree, depth - 1, leaf | bit << (depth - 1)) for bit in (0, 1))
    return {"split": tree["splits"][depth - 1], "left": left, "right": right}


def _catboost_tree(root: Mapping[str, Any], features: Sequence[Any], scale: float) -> Tree:
    nodes, splits, leaves = [root], [], {}
    for at, node in enumerate(nodes):
        if "value" in node:
            leaves[at] = node["value"]
            splits.append((0, 0.0, 0, 0, False))
            continue
        feature = features[node["split"]["float_feature_index"]]
        missing_left = feature["nan_value_treatment"] != "AsTrue"
        test = feature["flat_feature_index"], float(np.float32(node["split"]["border"]))
        splits.append((*test, len(nodes), len(nodes) + 1, missing_left))
        nodes += [node["left"], node["right"]]
    found = np.array(list(leaves.values()), float).reshape(len(leaves), -1)
    values = np.zeros((len(nodes), found.shape[1]))
    values[list(leaves)] = scale * found
    feature, threshold, left, right, missing = map(np.array, zip(*splits, strict=True))
    return Tree(feature, threshold, left, right, missing, values)
