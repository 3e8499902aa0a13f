"""Fits tiny boosted models in the `boosters` build, and records the libraries' own answers.

For each model, FOLDER/NAME gets the saved model, rows.csv, wanted.npz, and the Bundles `native` and
`onnx`. In place of a Bundle that cannot be made, refusal.txt gives the reason.
"""

import sys
import warnings
from pathlib import Path

import catboost as cb
import joblib
import lightgbm as lgb
import numpy as np
import pandas as pd
import xgboost as xgb
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from toolkit.backends import BACKENDS, Settings
from toolkit.bundle import Source
from toolkit.convert.sklearn import jobs
from toolkit.data import Columns
from toolkit.errors import ToolkitError
from toolkit.models.sources.model_files import models_at
from toolkit.tasks import task_of

random, COUNT = np.random.default_rng(0), 900
FRAME = pd.DataFrame(random.normal(size=(COUNT, 3)).round(2), columns=["a b", "c", "d"])
FRAME["code"] = random.integers(0, 40, COUNT).astype(float)
FRAME["city"] = pd.Categorical(random.choice(["Oslo", "Lima", "Rome", "Pune", None], COUNT))
FRAME["shop"] = pd.Categorical(random.choice([5, 20, 2**24 + 1, 2**24 + 2], COUNT))
FRAME["size"] = pd.Categorical(random.choice(["S", "M", "L"], COUNT), ["S", "M", "L"], ordered=True)
FRAME["town"] = pd.Categorical(random.choice(["Köln", "Oslo", "São Paulo", "Zürich"], COUNT))
VALUE = FRAME["a b"] + FRAME.c * FRAME.d + (FRAME.code % 3 == 0) + FRAME.city.isin(["Lima", "Pune"])
VALUE += (FRAME.shop == 2**24 + 1) + 0.5 * FRAME["size"].cat.codes + (FRAME.town == "Zürich") - 1.7
VALUE = VALUE.to_numpy()
FRAME.loc[::7, "c"], FRAME.loc[::9, "d"], FRAME.loc[::11, "code"] = np.nan, 0, np.nan
TWO, THREE = (VALUE > 0).astype(int), np.digitize(VALUE, [-0.5, 0.5])
WORDS, POSITIVE = np.array(["low", "mid", "high"])[THREE], np.exp(VALUE / 3)
PAIRS, LABELS = np.c_[VALUE, POSITIVE + 5], np.c_[TWO, THREE == 1]
NUMBERS, CATEGORIES = FRAME.iloc[:, :4], FRAME.iloc[:, :7]
ARRAY, GROUPS = NUMBERS.to_numpy(), np.arange(600) // 20
TEXTS = CATEGORIES.astype({"city": object, "size": object, "shop": int}).fillna({"city": ""})
STOPS = {"eval_set": [(ARRAY[600:], random.permutation(TWO[600:]))]}
XGB, LGB = {"n_estimators": 8, "max_depth": 4}, {"n_estimators": 8, "verbose": -1}
SETS = {"min_data_per_group": 5, "cat_smooth": 1, "min_child_samples": 5, **LGB}
CAT = {"iterations": 8, "depth": 3, "verbose": 0, "allow_writing_files": False}
XGB_SETS = {"enable_categorical": True, **XGB}


def encoded(model, **options):
    steps = (OneHotEncoder(handle_unknown="ignore"), ["city", "size"]), (StandardScaler(), ["a b"])
    return make_pipeline(make_column_transformer(*steps, **options), model)


def passed_on(model, output="pandas"):
    steps = make_column_transformer((StandardScaler(), ["c", "d"]), remainder="passthrough")
    return make_pipeline(steps.set_output(transform=output), model)


# The name's suffix says how the model is saved. Each has its rows, its target and options for fit.
MODELS = {
    "xgb-binary.json": (xgb.XGBClassifier(**XGB), NUMBERS, TWO),
    "xgb-multi.ubj": (xgb.XGBClassifier(objective="multi:softmax", **XGB), ARRAY, THREE),
    "xgb-stopped.json": (xgb.XGBClassifier(early_stopping_rounds=3), ARRAY, TWO, STOPS),
    "xgb-stopped.joblib": (xgb.XGBClassifier(early_stopping_rounds=3), ARRAY, TWO, STOPS),
    "xgb-dart.json": (xgb.XGBRegressor(booster="dart", rate_drop=0.5, **XGB), ARRAY, VALUE),
    "xgb-linear.json": (xgb.XGBRegressor(booster="gblinear"), ARRAY, VALUE),
    "xgb-forest.joblib": (xgb.XGBRFClassifier(**XGB), ARRAY, THREE),
    "xgb-pruned.json": (xgb.XGBRegressor(tree_method="exact", gamma=9, **XGB), ARRAY, VALUE),
    "xgb-tweedie.json": (xgb.XGBRegressor(objective="reg:tweedie", **XGB), ARRAY, POSITIVE),
    "xgb-hinge.json": (xgb.XGBClassifier(objective="binary:hinge", **XGB), ARRAY, TWO),
    "xgb-targets.json": (xgb.XGBRegressor(**XGB), ARRAY, PAIRS),
    "xgb-vectors.json": (xgb.XGBRegressor(multi_strategy="multi_output_tree", **XGB), ARRAY, PAIRS),
    "xgb-labels.joblib": (xgb.XGBClassifier(**XGB), ARRAY, LABELS),
    "xgb-marker.joblib": (xgb.XGBRegressor(missing=0.0, **XGB), np.nan_to_num(ARRAY), VALUE),
    "xgb-ranker.json": (xgb.XGBRanker(**XGB), ARRAY, THREE, {"qid": GROUPS}),
    "xgb-categories.ubj": (xgb.XGBClassifier(**XGB_SETS), CATEGORIES, TWO),
    "xgb-accents.json": (xgb.XGBRegressor(**XGB_SETS), FRAME, VALUE),
    "xgb-codes.json": (xgb.XGBRegressor(feature_types=[*"qqqc"], **XGB_SETS), ARRAY, VALUE),
    "xgb-sparse.joblib": (encoded(xgb.XGBClassifier(**XGB), sparse_threshold=1), TEXTS, TWO),
    "xgb-search.joblib": (GridSearchCV(xgb.XGBRegressor(**XGB), {"gamma": [0]}), NUMBERS, VALUE),
    "lgb-binary.txt": (lgb.LGBMClassifier(sigmoid=0.7, **LGB), NUMBERS, TWO),
    "lgb-words.joblib": (lgb.LGBMClassifier(**LGB), ARRAY, WORDS),
    "lgb-apart.txt": (lgb.LGBMClassifier(objective="multiclassova", **LGB), ARRAY, THREE),
    "lgb-stopped.joblib": (lgb.LGBMClassifier(early_stopping_round=3, **LGB), ARRAY, TWO, STOPS),
    "lgb-dart.txt": (lgb.LGBMRegressor(boosting_type="dart", **LGB), ARRAY, VALUE),
    "lgb-forest.txt": (
        lgb.LGBMClassifier(boosting_type="rf", colsample_bytree=0.6, **LGB),
        ARRAY,
        THREE,
    ),
    "lgb-linear.txt": (lgb.LGBMRegressor(linear_tree=True, **LGB), ARRAY, VALUE),
    "lgb-zeros.txt": (lgb.LGBMRegressor(zero_as_missing=True, **LGB), ARRAY, VALUE),
    "lgb-no-missing.txt": (lgb.LGBMRegressor(use_missing=False, **LGB), ARRAY, VALUE),
    "lgb-poisson.txt": (lgb.LGBMRegressor(objective="poisson", **LGB), ARRAY, POSITIVE),
    "lgb-root.txt": (lgb.LGBMRegressor(reg_sqrt=True, **LGB), ARRAY, VALUE),
    "lgb-lambda.txt": (lgb.LGBMRegressor(objective="xentlambda", **LGB), ARRAY, TWO),
    "lgb-stump.txt": (lgb.LGBMRegressor(min_split_gain=1e9, **LGB), ARRAY, VALUE),
    "lgb-ranker.txt": (lgb.LGBMRanker(**LGB), ARRAY, THREE, {"group": [20] * 30}),
    "lgb-categories.txt": (lgb.LGBMClassifier(**SETS), FRAME, TWO),
    "lgb-only-sets.txt": (lgb.LGBMRegressor(**SETS), FRAME[["city", "town"]], VALUE),
    "lgb-codes.txt": (lgb.LGBMRegressor(**SETS), ARRAY, VALUE, {"categorical_feature": [3]}),
    "lgb-encoded.joblib": (encoded(lgb.LGBMClassifier(**LGB)), TEXTS, WORDS),
    "lgb-passed.joblib": (passed_on(lgb.LGBMClassifier(**SETS)), CATEGORIES, WORDS),
    "cat-binary.cbm": (cb.CatBoostClassifier(nan_mode="Max", **CAT), NUMBERS, TWO),
    "cat-words.cbm": (cb.CatBoostClassifier(**CAT), ARRAY, WORDS),
    "cat-apart.cbm": (cb.CatBoostClassifier(objective="MultiClassOneVsAll", **CAT), ARRAY, THREE),
    "cat-entropy.cbm": (cb.CatBoostClassifier(objective="CrossEntropy", **CAT), ARRAY, TWO),
    "cat-cutoff.cbm": (cb.CatBoostClassifier(**CAT), ARRAY, TWO),
    "cat-labels.cbm": (cb.CatBoostClassifier(objective="MultiLogloss", **CAT), ARRAY, LABELS),
    "cat-depthwise.cbm": (cb.CatBoostRegressor(grow_policy="Depthwise", **CAT), ARRAY, VALUE),
    "cat-poisson.cbm": (cb.CatBoostRegressor(objective="Poisson", **CAT), ARRAY, POSITIVE),
    "cat-targets.cbm": (cb.CatBoostRegressor(objective="MultiRMSE", **CAT), ARRAY, PAIRS),
    "cat-ranker.cbm": (cb.CatBoostRanker(**CAT), ARRAY, THREE, {"group_id": GROUPS}),
    "cat-counters.cbm": (cb.CatBoostClassifier(cat_features=[4, 5, 6], **CAT), TEXTS, WORDS),
    "cat-encoded.joblib": (encoded(cb.CatBoostClassifier(**CAT)), TEXTS, WORDS),
    "cat-passed.joblib": (
        passed_on(cb.CatBoostRegressor(cat_features=[4, 5, 6], **CAT), "default"),
        TEXTS,
        VALUE,
    ),
    "voting.joblib": (
        VotingClassifier(
            [("x", xgb.XGBClassifier(**XGB_SETS)), ("l", lgb.LGBMClassifier(**SETS))], voting="soft"
        ),
        CATEGORIES,
        WORDS,
    ),
}


def fresh_rows(name, rows):
    """Rows that were not fitted on, with missing values and categories that training never saw."""
    rows = pd.DataFrame(rows[600:]).copy()
    if rows.shape[1] > 3 and "marker" not in name:
        rows.iloc[::5, 0] = np.nan
        rows.iloc[:6, 3] = [-1, -0.5, 0.5, 3.7, 41, 1000]
    if "city" in rows and name.startswith(("lgb", "cat")):
        cities = rows.city.astype(object).where(np.arange(len(rows)) % 6 > 0, "Kyiv")
        rows["city"] = cities.astype("category" if rows.city.dtype == "category" else object)
    return rows


def record(name, folder, model, rows, target, options=None):
    model.fit(rows[:600], target[:600], **(options or {}))
    if "cutoff" in name:
        model.set_probability_threshold(0.6)
    if (path := folder / name).suffix == ".joblib":
        joblib.dump(model, path, compress=3)
    else:
        getattr(model, "booster_", model).save_model(str(path))
    fresh, is_named = fresh_rows(name, rows), isinstance(rows, pd.DataFrame)
    # A file's columns are matched by name, so they may come in any order.
    (fresh.iloc[:, ::-1] if is_named else fresh).to_csv(
        folder / "rows.csv", index=False, header=is_named
    )
    fresh = fresh if is_named else fresh.to_numpy()
    answers = np.array(model.predict(fresh).tolist()).reshape(len(fresh), -1)
    if hasattr(model, "predict_proba") and "labels" not in name:
        wanted = {"label": answers[:, 0], "probabilities": model.predict_proba(fresh)}
    else:
        wanted = {"values": answers}
    np.savez(folder / "wanted.npz", **wanted)

    (file,), source = models_at(path, path), Source(name=name)
    (folder / "native").mkdir()
    if file.kind == "sklearn":
        native = jobs.import_estimator(path, folder / "native", source, True, file.format)
    else:
        native = jobs.import_booster(path, folder / "native", source, file.format)
    processor = task_of(native).processor
    inputs = processor.batch(processor.read(folder / "rows.csv", Columns()))
    session = BACKENDS[file.format].open(native.model_path, Settings(1))
    np.savez(folder / "native.npz", **session.infer(inputs))
    jobs.convert_estimator(native, folder / "onnx")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, case in MODELS.items():
        if name.startswith(tuple(sys.argv[2:]) or ""):
            (folder := Path(sys.argv[1], name)).mkdir(parents=True)
            try:
                record(name, folder, *case)
            except ToolkitError as error:
                (folder / "refusal.txt").write_text(error.message)
