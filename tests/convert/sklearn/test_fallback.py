"""An estimator whose conversion is not right stays on scikit-learn, and the user is told why."""

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomTreesEmbedding,
    StackingClassifier,
)
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import toolkit
from tests.convert.sklearn.parity import assert_answers
from tests.convert.sklearn.wrong_converters import Cap, FillGaps
from toolkit.commands.run import run
from toolkit.errors import InputError, Unsupported

TEXTS = ["a warm café, isn't it", "dull and bad!", "Good, funny", "not good, just dull"] * 3


@pytest.mark.parametrize(
    ("vectorizer", "cause"),
    [
        (HashingVectorizer(), "hashes n-grams"),
        (TfidfVectorizer(token_pattern=r"\w+|\w+'t"), "token_pattern"),
        (TfidfVectorizer(token_pattern=r"\b[\w']+\b"), "token_pattern"),
        (TfidfVectorizer(token_pattern="[^,]+", ngram_range=(1, 2)), "can hold spaces"),
        (TfidfVectorizer(preprocessor=str.upper), "preprocessor is a Python function"),
    ],
)
def test_a_vectorizer_that_onnx_cannot_follow(vectorizer, cause, caplog):
    estimator = make_pipeline(vectorizer, LogisticRegression()).fit(TEXTS, [1, 0] * 6)
    assert_answers(estimator, TEXTS, {"texts": np.array(TEXTS)[:, None]}, [None])
    (said,) = caplog.messages
    assert cause in said
    assert "stays on the sklearn backend" in said
    with pytest.raises(Unsupported, match=f"{cause}.*--backend sklearn"):
        toolkit.load(estimator, backend="onnxruntime")


def test_a_converter_that_is_wrong_only_on_missing_values_is_found(table):
    estimator = make_pipeline(FillGaps(), Ridge()).fit(*table[:2])
    with pytest.raises(Unsupported, match=r"fillgaps \(FillGaps\).*all with missing values"):
        toolkit.get(estimator, format="onnx")
    assert toolkit.get(estimator).format == "sklearn"


@pytest.mark.parametrize(
    "estimator",
    [
        FixedThresholdClassifier(DecisionTreeClassifier(random_state=0)),
        make_pipeline(RandomTreesEmbedding(3, sparse_output=False), LogisticRegression()),
        HistGradientBoostingClassifier(max_iter=5, categorical_features=[0]),
    ],
    ids=lambda own: type(own).__name__,
)
def test_other_estimators_of_trees_are_right_by_default(table, estimator):
    known, values, unseen, _ = table
    known, unseen = (np.where(own > 9, np.nan, abs(own).round()) for own in (known, unseen))
    estimator.fit(known, values > 3)
    assert_answers(estimator, unseen, {"X": unseen}, [None])


def test_a_split_on_missing_values_is_kept_from_skl2onnx():
    rows, labels = np.array([[1.0], [2], [np.nan], [np.nan]] * 3), [0, 0, 1, 1] * 3
    tree = DecisionTreeClassifier().fit(rows, labels)
    assert np.isinf(tree.tree_.threshold[0])
    members = [("tree", tree), ("near", make_pipeline(SimpleImputer(), SVC()))]
    estimator = StackingClassifier(members, cv=2).fit(rows, labels)
    with pytest.raises(Unsupported, match="splits on missing values"):
        toolkit.get(estimator, format="onnx")


@pytest.fixture
def capped(table, tmp_path):
    """An estimator whose conversion is wrong on line 302 of `far.csv`, and right on `near.csv`."""
    estimator = make_pipeline(Cap(), Ridge()).fit(*table[:2])
    frame = pd.DataFrame(table[2][:400], columns=list("abcde"), copy=True)
    frame.to_csv(tmp_path / "near.csv", index=False)
    frame.loc[300, "c"] = 5000
    frame.to_csv(tmp_path / "far.csv", index=False)
    return estimator, estimator.predict(frame.to_numpy())


def test_calibration_rows_check_the_conversion(capped, tmp_path):
    estimator, near, far = capped[0], tmp_path / "near.csv", tmp_path / "far.csv"
    assert toolkit.get(estimator, calibration=near).format == "onnx"
    assert toolkit.get(estimator, calibration=far).format == "sklearn"
    with toolkit.load(estimator, calibration=far) as model:
        assert model.backend == "sklearn"
    with pytest.raises(Unsupported, match=r"1 of 400 rows.*line 302.*\(Cap\).*--format sklearn"):
        toolkit.get(estimator, format="onnx", calibration=far)


def test_the_inputs_of_run_check_the_conversion(capped, tmp_path, caplog):
    estimator, wanted = capped

    def values(backend):
        inputs = [str(tmp_path / "far.csv")]
        with run(estimator, inputs, {}, variant=None, backend=backend) as (_, chunks):
            return [own["value"] for chunk in chunks for own in chunk]

    assert values(None) == pytest.approx(wanted)
    assert "line 302" in caplog.text
    with pytest.raises(Unsupported, match=r"line 302.*--backend sklearn"):
        values("numpy")


def test_tune_does_not_race_a_conversion_that_is_wrong_on_its_data(capped, tmp_path):
    with pytest.raises(InputError, match=r"cannot be tuned on onnxruntime.*line 302"):
        toolkit.tune(capped[0], tmp_path / "far.csv", backend="onnxruntime")


@pytest.mark.slow
def test_commands_use_scikit_learn_and_say_why_once(cli, tmp_path):
    frame = pd.DataFrame({"note": TEXTS, "label": [1, 0] * 6})
    columns = make_column_transformer((HashingVectorizer(), "note"))
    estimator = make_pipeline(columns, LogisticRegression()).fit(frame[["note"]], frame.label)
    skops.io.dump(estimator, model := tmp_path / "notes.skops")
    frame.to_csv(data := tmp_path / "notes.csv", index=False)

    def asked(*words):
        ran = cli(*words, "--json")
        assert " ".join(ran.err.split()).count("hashes n-grams") == 1
        return ran.json

    scores = [own["score"] for own in asked("run", model, data)["predictions"]]
    assert scores == pytest.approx(estimator.predict_proba(frame).max(1))
    assert asked("get", model)["format"] == "sklearn"
    for words in (("eval", "--data", data), ("bench", "--batch", "1", "--duration", "50ms")):
        assert [row["backend"] for row in asked(words[0], model, *words[1:])["rows"]] == ["sklearn"]
    cli("get", model, "--output", tmp_path / "a.onnx").refused(2, "hashes", "--format sklearn")
