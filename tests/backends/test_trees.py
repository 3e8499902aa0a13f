"""The compiled tree backends, against ONNX Runtime and scikit-learn."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from toolkit.backends import BACKENDS, Settings
from toolkit.convert.sklearn.converters.trees import Tree, ensemble_node
from toolkit.convert.sklearn.graph_builder import GraphBuilder

WIDTH = 3


def random_tree(random, depth, target, is_symmetric):
    """A full tree. Its thresholds are tenths, so that rows lie exactly on them."""
    count = 2 ** (depth + 1) - 1
    nodes = np.arange(count)
    split = np.log2(nodes + 1).astype(int) if is_symmetric else nodes
    left = np.where(nodes < count // 2, 2 * nodes + 1, 0)
    thresholds = random.integers(-400, 400, count) / 10
    thresholds[random.random(count) < 0.02] = np.inf
    is_equal = (left > 0) & (random.random(count) < 0.1)[split] & np.isfinite(thresholds[split])
    return Tree(
        random.integers(WIDTH, size=count)[split],
        thresholds[split],
        left,
        np.where(left > 0, left + 1, 0),
        (random.random(count) < 0.5)[split],
        random.normal(size=(count, 1)),
        target,
        is_equal & (target == 1),
    )


def save_forest(path, dtype, depths, is_symmetric=False):
    random = np.random.default_rng(0)
    trees = [random_tree(random, depth, at % 2, is_symmetric) for at, depth in enumerate(depths)]
    graph = GraphBuilder({"X": np.zeros((1, WIDTH), dtype)})
    sums = ensemble_node(graph, "X", trees, dtype == np.float32)
    onnx.save(graph.to_model({"y": sums}, {"y": np.zeros((1, 2), np.float32)}), path)
    return path


def awkward_rows(count, dtype):
    random = np.random.default_rng(1)
    rows = random.integers(-410, 410, (count, WIDTH)) / 10
    special = random.choice([np.nan, np.inf, -np.inf, -0.0], rows.shape)
    return np.where(random.random(rows.shape) < 0.1, special, rows).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("depths", "is_symmetric"),
    [([0, 1, 8, 8, 8, 8, 8, *[3] * 40, 0], False), ([8, 0, 5, 5, 1], True), ([9, 2], False)],
    ids=["over 255 thresholds", "symmetric", "over 256 leaves"],
)
def test_the_kernels_agree_with_onnx_runtime(tmp_path, dtype, depths, is_symmetric):
    path = save_forest(tmp_path / "model.onnx", dtype, depths, is_symmetric)
    rows = awkward_rows(9001, dtype)
    wanted = BACKENDS["onnxruntime"].open(path, Settings(1)).infer({"X": rows})["y"]
    session = BACKENDS["llvm-trees"].open(path, Settings(2))
    parts = [slice(0), slice(1), slice(15), slice(16), slice(129), slice(None), slice(0, None, 3)]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda part: session.infer({"X": rows[part]})["y"], parts)
    for part, found in zip(parts, results, strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, wanted[part], atol=1e-5)


def test_rows_that_are_too_narrow_are_refused(tmp_path):
    path = save_forest(tmp_path / "model.onnx", np.float32, [4, 4])
    with pytest.raises(ValueError, match="read 3 columns, and got 2"):
        BACKENDS["llvm-trees"].open(path, Settings(1)).infer({"X": np.zeros((1, 2), np.float32)})


@pytest.mark.parametrize(
    ("attribute", "at", "value", "cause"),
    [
        ("nodes_truenodeids", 1, 0, "do not form trees"),
        ("nodes_featureids", 0, -1, "does not exist"),
        ("target_ids", 0, 2, "does not exist"),
    ],
)
def test_a_damaged_ensemble_never_reaches_the_kernels(tmp_path, attribute, at, value, cause):
    model = onnx.load(path := save_forest(tmp_path / "model.onnx", np.float32, [2, 2]))
    next(own for own in model.graph.node[0].attribute if own.name == attribute).ints[at] = value
    onnx.save(model, path)
    with pytest.raises(ValueError, match=cause):
        BACKENDS["llvm-trees"].open(path, Settings(1)).infer({"X": awkward_rows(1, np.float32)})


def test_a_scikit_learn_forest_runs_on_the_kernels():
    from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

    import toolkit

    rows = np.random.default_rng(0).normal(size=(500, 4))
    target = np.digitize(rows[:, 0] * rows[:, 1], [-0.3, 0.3])
    for kind in (RandomForestClassifier, GradientBoostingClassifier):
        forest = kind(n_estimators=5, random_state=0).fit(rows[:200], target[:200])
        with toolkit.load(forest, backend="llvm-trees") as model:
            # The second call reuses the cast that the first one found.
            found = [model.infer({"X": own})["probabilities"] for own in (rows[::-1], rows)]
        np.testing.assert_allclose(found[1], forest.predict_proba(rows), atol=1e-6)
