"""Encoders answer unseen, infrequent and missing categories as scikit-learn does."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

from tests.convert.sklearn.parity import assert_answers

pytestmark = pytest.mark.filterwarnings("ignore:Found unknown categories")

ENCODERS = [
    OneHotEncoder(handle_unknown="ignore", drop="first"),
    OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=5),
    OneHotEncoder(handle_unknown="warn", max_categories=3, drop="if_binary"),
    OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan),
    OrdinalEncoder(
        handle_unknown="use_encoded_value",
        unknown_value=-1,
        encoded_missing_value=-2,
        min_frequency=5,
    ),
    TargetEncoder(target_type="continuous"),
]


def frame_of(cities, floors):
    return pd.DataFrame({"city": pd.Series(cities, dtype=object), "floor": np.array(floors, float)})


def assert_same_on_edges(estimator, gap, is_gap_known):
    cities = (
        ["Oslo"] * 20 + ["São Paulo"] * 9 + ["Lima", "Bern"] + [gap if is_gap_known else "Rome"] * 9
    )
    floors = [1] * 20 + [2] * 10 + [3.5] + [np.nan if is_gap_known else 4] * 9
    estimator = clone(estimator).fit(frame_of(cities, floors), np.arange(40.0))
    asked = frame_of(["Oslo", "oslo", "Lima", gap, "São Paulo", "Kyiv"], [9, 1, np.nan, 3.5, 0, 2])
    inputs = {"X": asked[["floor"]].to_numpy(), "texts": asked[["city"]].fillna("").to_numpy(str)}
    assert_answers(estimator, asked, inputs, ["sklearn", "onnxruntime", "numpy"])


@pytest.mark.parametrize(
    ("gap", "is_gap_known"), [(np.nan, False), (np.nan, True), (None, True), ("", True)], ids=repr
)
@pytest.mark.parametrize("encoder", ENCODERS, ids=lambda own: type(own).__name__)
def test_an_encoder_at_its_edges(encoder, gap, is_gap_known):
    assert_same_on_edges(encoder, gap, is_gap_known)


@pytest.mark.parametrize("gap", [np.nan, None, ""], ids=repr)
def test_an_imputer_fills_its_own_kind_of_missing_text(gap):
    imputer = SimpleImputer(missing_values=gap, strategy="most_frequent")
    estimator = make_pipeline(imputer, OneHotEncoder(handle_unknown="ignore"))
    estimator.fit(np.array([["Oslo"], ["Oslo"], ["Lima"], [gap]], object))
    asked = np.array([["Lima"], [gap], ["Kyiv"]], object)
    inputs = {"texts": np.array([["Lima"], [""], ["Kyiv"]])}
    assert_answers(estimator, asked, inputs, ["sklearn", "onnxruntime"])
