"""Trees inside other estimators send missing values the way that scikit-learn does."""

import numpy as np
import onnx
import pytest
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PowerTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import toolkit
from tests.convert.sklearn.parity import assert_answers, seeded

BACKENDS = ("onnxruntime", "numpy")
TREE, FOREST = DecisionTreeClassifier(), ensemble.RandomForestClassifier(10)
BOOSTED = ensemble.HistGradientBoostingClassifier(max_iter=5)
LINEAR = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
RIDGE = make_pipeline(SimpleImputer(), RidgeClassifier())
VOTERS = [("tree", TREE), ("forest", FOREST), ("extra", ensemble.ExtraTreesClassifier(10))]
REGRESSORS = [
    ("tree", DecisionTreeRegressor()),
    ("boosted", ensemble.HistGradientBoostingRegressor(max_iter=5)),
    ("ridge", make_pipeline(SimpleImputer(), Ridge())),
]
CLASSIFIERS = {
    "bagging": ensemble.BaggingClassifier(max_features=3, bootstrap_features=True),
    "bagged forests": ensemble.BaggingClassifier(FOREST, 3, max_features=0.6),
    "soft voting": ensemble.VotingClassifier([*VOTERS, ("no", "drop")], voting="soft"),
    "weighted voting": ensemble.VotingClassifier(
        [("bag", ensemble.BaggingClassifier()), ("linear", LINEAR)], voting="soft", weights=[2, 1]
    ),
    "hard voting": ensemble.VotingClassifier([*VOTERS, ("b", BOOSTED)], weights=[1, 2, 1, 2]),
    "stacking": ensemble.StackingClassifier([*VOTERS[:2], ("no", "drop"), ("r", RIDGE)], cv=2),
    "passthrough": ensemble.StackingClassifier(
        VOTERS[:2], FOREST, cv=2, passthrough=True, stack_method="predict"
    ),
    "sigmoid": CalibratedClassifierCV(FOREST, cv=2),
    "isotonic": CalibratedClassifierCV(FOREST, cv=2, method="isotonic"),
    "isotonic scores": CalibratedClassifierCV(BOOSTED, cv=2, method="isotonic", ensemble=False),
    "temperature": CalibratedClassifierCV(FOREST, cv=2, method="temperature"),
    "temperature scores": CalibratedClassifierCV(BOOSTED, cv=2, method="temperature"),
    "one vs rest": OneVsRestClassifier(TREE),
    "one vs rest by scores": OneVsRestClassifier(BOOSTED),
    "one vs one": OneVsOneClassifier(FOREST),
    "one vs one by scores": OneVsOneClassifier(BOOSTED),
    "selected features": RFE(ensemble.RandomForestClassifier(5), n_features_to_select=3),
    "search": GridSearchCV(ensemble.BaggingClassifier(), {"max_features": [2, 4]}, cv=2),
}


@pytest.fixture(scope="module")
def gaps(table):
    rows, values, unseen, _ = table
    random = np.random.default_rng(2)
    rows, unseen = (np.where(random.random(r.shape) < 0.15, np.nan, r) for r in (rows, unseen))
    return rows, values, unseen


@pytest.mark.parametrize("classes", [["b", "a"], [30, 10, 20]], ids=len)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_of_trees_follows_missing_values(gaps, name, classes):
    rows, values, unseen = gaps
    if name.startswith("temperature") and len(classes) > 2:
        # scikit-learn's temperature scaling uses numeric labels as indices, unchecked.
        classes = [2, 0, 1]
    edges = np.quantile(values, np.arange(1, len(classes)) / len(classes))
    estimator = seeded(CLASSIFIERS[name]).fit(rows, np.array(classes)[np.digitize(values, edges)])
    assert_answers(estimator, unseen, {"X": unseen}, BACKENDS)


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.BaggingRegressor(max_features=0.6),
        ensemble.BaggingRegressor(REGRESSORS[1][1], 2, max_features=0.6),
        ensemble.VotingRegressor(REGRESSORS, weights=[1, 2, 3]),
        ensemble.StackingRegressor(REGRESSORS, cv=2),
        ensemble.HistGradientBoostingRegressor(max_iter=5, loss="poisson"),
        make_pipeline(PowerTransformer(), DecisionTreeRegressor(max_depth=4)),
    ],
    ids=lambda own: type(own).__name__,
)
def test_a_regressor_of_trees_follows_missing_values(gaps, estimator):
    rows, values, unseen = gaps
    assert_answers(seeded(estimator).fit(rows, abs(values)), unseen, {"X": unseen}, BACKENDS)


@pytest.mark.parametrize(
    "estimator",
    [
        MultiOutputRegressor(ensemble.RandomForestRegressor(3)),
        MultiOutputClassifier(FOREST),
        OneVsRestClassifier(FOREST),
    ],
    ids=lambda own: type(own).__name__,
)
def test_several_outputs_follow_missing_values(gaps, estimator):
    rows, values, unseen = gaps
    targets = np.column_stack([values > 0, values > 5, abs(values) < 3]).astype(int)
    assert_answers(seeded(estimator).fit(rows, targets), unseen, {"X": unseen}, BACKENDS)


@pytest.mark.parametrize(
    "member",
    [
        ensemble.AdaBoostClassifier(n_estimators=5),
        ensemble.GradientBoostingClassifier(n_estimators=5),
    ],
    ids=lambda own: type(own).__name__,
)
@pytest.mark.parametrize("classes", [2, 3])
def test_boosted_members_give_their_scores(table, member, classes):
    rows, values, unseen, _ = table
    estimator = seeded(CalibratedClassifierCV(member, cv=2))
    estimator.fit(rows, np.digitize(values, [0, 5][: classes - 1]))
    assert_answers(estimator, unseen, {"X": unseen}, BACKENDS)


@pytest.mark.parametrize("options", [{}, {"max_features": 3, "contamination": 0.25}], ids=str)
def test_an_isolation_forest_follows_missing_values(gaps, options):
    rows = np.vstack([gaps[0], gaps[2]])
    forest = ensemble.IsolationForest(n_estimators=10, random_state=0, **options).fit(rows[:401])
    assert_answers(forest, rows, {"X": rows}, BACKENDS)


def test_bagged_trees_are_one_ensemble(gaps):
    estimator = ensemble.BaggingClassifier(max_features=3).fit(gaps[0], gaps[1] > 3)
    kinds = [node.op_type for node in onnx.load(toolkit.get(estimator).model_file).graph.node]
    assert kinds.count("TreeEnsembleRegressor") == 1


def test_members_may_be_pipelines_that_read_words(customers):
    frame, labels = customers
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city"]), ("passthrough", ["age", "income"])
    )
    members = [(name, make_pipeline(columns, own)) for name, own in VOTERS]
    estimator = seeded(ensemble.VotingClassifier(members, voting="soft")).fit(frame, labels)
    frame = frame.assign(city=frame.city.replace("Oslo", "Bern"))
    with toolkit.pipeline(model=estimator, backend="onnxruntime") as predict:
        found = [own["score"] for own in predict(frame)]
    assert found == pytest.approx(estimator.predict_proba(frame).max(1))
