"""Every converted estimator is compared with scikit-learn itself, on rows that it never saw."""

import numpy as np
import onnx
import pytest
from sklearn import (
    cluster,
    decomposition,
    ensemble,
    linear_model,
    naive_bayes,
    neighbors,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import BaseEstimator, TransformerMixin, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectFromModel
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import toolkit
from tests.convert.sklearn.parity import assert_answers, seeded
from toolkit.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

BACKENDS = ("sklearn", "onnxruntime", "onnxruntime-bind", "numpy")
CLASSIFIERS = [
    linear_model.LogisticRegression(),
    linear_model.RidgeClassifier(),
    tree.DecisionTreeClassifier(),
    ensemble.RandomForestClassifier(10),
    ensemble.ExtraTreesClassifier(10, max_depth=4),
    ensemble.AdaBoostClassifier(n_estimators=10),
    ensemble.GradientBoostingClassifier(n_estimators=10),
    ensemble.HistGradientBoostingClassifier(max_iter=10),
    neighbors.KNeighborsClassifier(),
    neighbors.KNeighborsClassifier(3, weights="distance"),
    neighbors.KNeighborsClassifier(p=1),
    naive_bayes.GaussianNB(),
    svm.LinearSVC(),
    MLPClassifier(8, max_iter=30),
    GridSearchCV(
        make_pipeline(StandardScaler(), tree.DecisionTreeClassifier()),
        {"decisiontreeclassifier__max_depth": [2, 5]},
    ),
]
OTHERS = [
    linear_model.LinearRegression(),
    linear_model.Lasso(),
    ensemble.RandomForestRegressor(10),
    ensemble.GradientBoostingRegressor(n_estimators=10),
    ensemble.HistGradientBoostingRegressor(max_iter=10),
    ensemble.AdaBoostRegressor(n_estimators=5),
    neighbors.KNeighborsRegressor(weights="distance"),
    svm.SVR(),
    cluster.KMeans(3),
    make_pipeline(
        make_union(decomposition.PCA(2), preprocessing.MinMaxScaler()),
        preprocessing.PolynomialFeatures(),
        linear_model.Ridge(),
    ),
    make_pipeline(preprocessing.RobustScaler(), decomposition.PCA(3)),
]


def assert_same(estimator, rows, backends=BACKENDS):
    assert_answers(
        estimator, rows, {"X": rows}, backends, 1e-5 if is_classifier(estimator) else 1e-4
    )


@pytest.mark.parametrize("classes", [[7, 3], [30, 10, 20]], ids=len)
@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=lambda own: type(own).__name__)
def test_a_classifier_gives_every_label_and_its_classes_in_order(table, estimator, classes):
    rows, values, unseen, _ = table
    edges = np.quantile(values, np.arange(1, len(classes)) / len(classes))
    assert is_classifier(seeded(estimator).fit(rows, np.array(classes)[np.digitize(values, edges)]))
    assert_same(estimator, unseen)


@pytest.mark.parametrize("estimator", OTHERS, ids=lambda own: type(own).__name__)
def test_other_estimators_give_the_same_values(table, estimator):
    rows, values, unseen, _ = table
    assert_same(seeded(estimator).fit(rows, values), unseen)


def test_values_on_a_threshold_take_the_same_branch():
    """Whole numbers land just on the midpoints, where float32 or x * (1 / y) would tip them."""
    random = np.random.default_rng(0)
    rows = random.integers(0, 60, (2300, 4)) * [1.0, 3.0, 7.0, 0.1]
    estimator = make_pipeline(StandardScaler(), tree.DecisionTreeRegressor(random_state=0))
    estimator.fit(rows[:300], random.normal(size=300))
    assert_same(estimator, rows)

    from skl2onnx import to_onnx

    from tests.tiny import bare_run

    single = rows.astype(np.float32)
    plain = bare_run(to_onnx(estimator, single[:1]), {"X": single}).ravel()
    assert (abs(plain - estimator.predict(rows)) > 1e-3).any()


def test_a_threshold_between_two_floats_is_not_rounded_up():
    low = np.nextafter(np.float32(3), np.float32(4))
    rows = np.array([[low], [np.nextafter(low, np.float32(4))]] * 2)
    forest = ensemble.RandomForestClassifier(3, bootstrap=False).fit(rows, [0, 1] * 2)
    assert np.float32(forest[0].tree_.threshold[0]) == rows[1, 0]
    assert_same(forest, rows)


@pytest.mark.parametrize(
    "kind", [ensemble.RandomForestClassifier, ensemble.HistGradientBoostingClassifier]
)
def test_missing_values_go_the_way_that_was_learnt(table, kind):
    rows, values, unseen, _ = table
    rows, unseen = np.where(rows > 8, np.nan, rows), np.where(unseen < 3, np.nan, unseen)
    assert_same(kind(random_state=0).fit(rows, values > 3), unseen)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_a_normalizer_leaves_a_row_of_zeros(table, norm):
    rows = np.vstack([table[2] - 5, np.zeros(5)])
    assert_same(preprocessing.Normalizer(norm).fit(rows), rows)


def test_clipped_probabilities_that_tie_do_not_decide_the_label(table):
    rows, values, unseen, _ = table
    estimator = linear_model.SGDClassifier("modified_huber", random_state=0)
    estimator.fit(rows, np.digitize(values, [0, 5]))
    assert (estimator.predict_proba(unseen).argmax(1) != estimator.predict(unseen)).any()
    assert_same(estimator, unseen)


def test_columns_selected_by_trees_that_were_fitted_with_missing_values(table):
    rows, unseen = (np.where(own > 9, np.nan, own) for own in (table[0], table[2]))
    selector = SelectFromModel(ensemble.RandomForestRegressor(5, random_state=0))
    assert_same(selector.fit(rows, table[1]), unseen, ["onnxruntime"])


def test_neighbours_use_the_fast_distance_operator(table):
    found = toolkit.get(neighbors.KNeighborsRegressor().fit(*table[:2]))
    kinds = {node.op_type for node in onnx.load(found.model_file).graph.node}
    assert "CDist" in kinds
    assert not kinds & {"Scan", "ZipMap"}


@pytest.mark.parametrize(
    "function",
    [
        np.log1p,
        lambda x: np.column_stack([x[:, 0] / x[:, 1], np.sqrt(x[:, 2]) - 1]),
        lambda x: np.hstack([x, x[:, [0, 3]] ** 2, x.sum(axis=1, keepdims=True)]),
        lambda x: np.where(x > 5, np.clip(x, 0, 8), -np.abs(x) * np.arange(5)),
        lambda x: (np.exp(-x[:, 1]) + np.maximum(x[:, 0], 4)).reshape(-1, 1),
    ],
)
def test_plain_numpy_arithmetic_converts(table, function):
    estimator = make_pipeline(FunctionTransformer(function), linear_model.Ridge())
    assert_same(estimator.fit(abs(table[0]), table[1]), abs(table[2]), ["onnxruntime", "numpy"])


def test_a_frame_with_words_gaps_and_an_unread_column(customers):
    frame, labels = customers
    ratio = FunctionTransformer(lambda own: (own["income"] / 1000).to_numpy().reshape(-1, 1))
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), ["age", "income"]),
        (
            make_pipeline(SimpleImputer(strategy="most_frequent"), preprocessing.OrdinalEncoder()),
            ["city"],
        ),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["class", "city"]),
        (ratio, ["income"]),
    )
    estimator = make_pipeline(columns, ensemble.RandomForestClassifier(9, random_state=0))
    estimator.fit(frame[:300], labels[:300])
    unseen = frame[300:].assign(**{"class": frame["class"][300:] + 1})
    for backend in ("sklearn", "onnxruntime", "numpy"):
        with toolkit.pipeline(model=estimator, backend=backend) as predict:
            found = predict(unseen[unseen.columns[::-1]])
        assert [own["label"] for own in found] == list(estimator.predict(unseen))
        assert [own["score"] for own in found] == pytest.approx(
            estimator.predict_proba(unseen).max(1)
        )
    with pytest.raises(InputError, match="cannot carry texts"):
        toolkit.load(estimator, backend="onnxruntime-bind")


def test_a_pipeline_of_texts():
    texts = ["a warm and funny film", "dull and bad", "Good, funny", "not good, just dull"] * 3
    estimator = make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression())
    estimator.fit(texts, [1, 0] * 6)
    with toolkit.pipeline(model=estimator) as predict:
        found = predict(asked := ["funny and WARM", "a bad, dull film"])
    assert [own["score"] for own in found] == pytest.approx(estimator.predict_proba(asked).max(1))


class Halve(TransformerMixin, BaseEstimator):
    def fit(self, rows, _=None):
        self.n_features_in_ = rows.shape[1]
        return self

    def transform(self, rows):
        return rows / 2


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Halve(), "no converter"),
        (FunctionTransformer(lambda x: np.sort(np.asarray(x))), "values themselves"),
    ],
)
def test_a_step_that_cannot_convert_is_named_and_still_runs(table, step, cause):
    estimator = Pipeline(
        [("scale", StandardScaler()), ("odd", step), ("fit", linear_model.Ridge())]
    )
    estimator.fit(*table[:2])
    with pytest.raises(InputError, match=rf"step odd \({type(step).__name__}\).*{cause}"):
        toolkit.load(estimator, backend="onnxruntime")
    assert_same(estimator, table[2], [None])


@pytest.mark.parametrize(
    ("model", "cause"), [(linear_model.Ridge(), "not fitted"), (object(), "not a model")]
)
def test_what_is_no_fitted_estimator_is_refused(model, cause):
    with pytest.raises(InputError, match=cause):
        toolkit.load(model)
