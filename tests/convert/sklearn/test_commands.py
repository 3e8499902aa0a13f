import re
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn import ensemble, linear_model, metrics
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import toolkit
import toolkit.data
from toolkit.data.tables import CHUNK_ROWS
from toolkit.errors import InputError

NAMES = list("abcde")


@pytest.fixture(scope="module")
def forest(table, tmp_path_factory):
    rows, values, unseen, truths = table
    folder = tmp_path_factory.mktemp("forest")
    estimator = ensemble.RandomForestClassifier(9, random_state=0)
    estimator.fit(pd.DataFrame(rows, columns=NAMES), np.where(values > 3, "high", "low"))
    skops.io.dump(estimator, folder / "forest.skops")
    joblib.dump(estimator, folder / "forest.joblib")
    frame = pd.DataFrame(unseen, columns=NAMES).assign(label=np.where(truths > 3, "high", "low"))
    frame.to_csv(folder / "rows.csv", index=False)
    return estimator, folder, frame


def test_eval_scores_the_conversion_against_scikit_learn(cli, forest):
    estimator, folder, frame = forest
    found = cli("eval", folder / "forest.skops", "--data", folder / "rows.csv", "--json").json
    (row,) = found["rows"]
    assert (found["baseline"]["backend"], row["backend"]) == ("sklearn", "onnxruntime")
    assert row["value"] == pytest.approx(100 * estimator.score(frame[NAMES], frame.label))
    assert (row["agreement"], row["disagreements"]) == (100, [])


def test_eval_takes_a_long_table_whose_last_chunk_is_one_bad_row(forest, tmp_path):
    estimator, folder, frame = forest
    long = frame.sample(2 * CHUNK_ROWS, replace=True, random_state=0)
    (data := tmp_path / "rows.csv").write_text(long.to_csv(index=False) + "oops,1,1,1,1,no class\n")
    with pytest.raises(InputError, match=f"line {len(long) + 2}, has 'oops'"):
        toolkit.evaluate(folder / "forest.skops", data)
    columns = toolkit.data.Columns(label="label", skip_bad_rows=True)
    (row,) = toolkit.evaluate(folder / "forest.skops", data, columns=columns).rows
    assert row.value == pytest.approx(100 * estimator.score(long[NAMES], long.label))
    assert (row.samples, row.agreement) == (len(long), 100)


def test_regression_is_scored_by_r2_on_a_file_with_no_header(table, tmp_path):
    rows, values, unseen, truths = table
    estimator = linear_model.LinearRegression().fit(rows, values)
    np.savetxt(tmp_path / "rows.csv", np.column_stack([unseen, truths]), delimiter=",")
    columns = toolkit.data.Columns(label="5")
    (row,) = toolkit.evaluate(estimator, tmp_path / "rows.csv", columns=columns).rows
    assert (row.metric, row.samples) == ("r2", len(unseen))
    assert row.value == pytest.approx(100 * metrics.r2_score(truths, estimator.predict(unseen)))


def test_the_documented_converter_works_and_a_wrong_one_is_found(table, tmp_path):
    page = Path(__file__).parents[3].joinpath("docs/scikit-learn.md").read_text()
    code = next(
        own for own in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "register" in own
    )
    exec(code, names := {"__name__": "script"})
    rows, values, unseen, _ = table
    unseen = unseen.copy()
    unseen[[3, 17], 0] = 5000
    pd.DataFrame(unseen, columns=NAMES).to_csv(data := tmp_path / "rows.csv", index=False)
    estimator = Pipeline([("cap", names["Cap"](1000)), ("fit", linear_model.Ridge())]).fit(
        rows, values
    )
    assert toolkit.evaluate(estimator, data).rows[0].value == 100

    exec(code.replace("operator.raw_operator.limit", "2000"), names)
    estimator = Pipeline([("cap", names["Cap"](1000)), ("fit", linear_model.Ridge())]).fit(
        rows, values
    )
    (row,) = toolkit.evaluate(estimator, data).rows
    assert (row.metric, row.step_at_fault) == ("agreement", "cap (Cap)")
    assert [own.line for own in row.disagreements] == [5, 19]
    assert [own.baseline for own in row.disagreements] == pytest.approx(
        estimator.predict(unseen[[3, 17]])
    )


def test_run_writes_a_prediction_for_each_row(cli, forest, tmp_path):
    estimator, folder, frame = forest
    ran = cli(
        "run", folder / "forest.skops", folder / "rows.csv", "--output", tmp_path / "out.parquet"
    )
    assert ran.code == 0, ran.err
    assert list(pd.read_parquet(tmp_path / "out.parquet").label) == list(
        estimator.predict(frame[NAMES])
    )


@pytest.mark.slow
def test_a_pickle_loads_only_when_it_is_trusted(cli, forest, table, tmp_path):
    file = forest[1] / "forest.joblib"
    assert (
        toolkit.get(file, trust_pickle=True, format="sklearn", output=tmp_path / "own").variant
        == "float"
    )
    for model in (file, tmp_path / "own"):
        cli("get", model).refused(2, "pickled", "--trust-pickle")
    sly = make_pipeline(FunctionTransformer(print), linear_model.Ridge().fit(*table[:2]))
    skops.io.dump(sly, tmp_path / "sly.skops")
    cli("get", tmp_path / "sly.skops").refused(2, "builtins.print", "--trust-pickle")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("a,b,c,d\n1,2,3,4\n", "no column 'e'"),
        ("a,b,c,d,e\n1,2,3,4,5\n1,2,x,4,5\n", "line 3, has 'x' in the column 'c'"),
        ("a,b,c,d,e,label\n1,2,3,4,5,middling\n", "matches no class"),
    ],
)
def test_a_bad_table_is_explained(forest, tmp_path, text, phrase):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=phrase):
        toolkit.evaluate(forest[0], tmp_path / "bad.csv")


@pytest.fixture(scope="module")
def strict():
    frame = pd.DataFrame(
        {"age": [20.0, 60] * 6, "pay": [1.0, 2, 3] * 4, "city": ["Oslo", "Lima"] * 6}
    ).assign(floor=[1, 2, 3, 4] * 3)
    columns = make_column_transformer(
        (SimpleImputer(), ["age"]), ("passthrough", ["pay"]), (OneHotEncoder(), ["city", "floor"])
    )
    estimator = make_pipeline(columns, linear_model.LogisticRegression()).fit(frame, [0, 1] * 6)
    return estimator, frame, toolkit.get(estimator).path


@pytest.mark.parametrize(
    ("column", "cell", "phrase"),
    [
        ("pay", np.nan, "'pay', and .* needs a value"),
        ("pay", np.inf, "'pay', and .* needs a value"),
        ("city", None, "'city', and .* needs a value"),
        ("city", "Olso", "'Olso' in the column 'city', a category"),
        ("floor", 9, "'9' in the column 'floor', a category"),
    ],
)
def test_a_cell_that_scikit_learn_refuses_is_named(strict, tmp_path, column, cell, phrase):
    estimator, frame, bundle = strict
    frame = frame.copy()
    frame.loc[3, column] = cell
    with pytest.raises(ValueError, match=r"NaN|infinity|unknown"):
        estimator.predict(frame)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(InputError, match=f"line 5, has .*{phrase}"):
        toolkit.evaluate(bundle, tmp_path / "rows.csv")


def test_an_imputed_gap_and_a_header_in_capitals_are_taken(strict):
    estimator, frame, bundle = strict
    frame = frame.assign(age=frame.age.mask(frame.pay == 2))
    found = toolkit.pipeline(model=bundle)(frame.rename(columns=str.upper))
    assert [own["score"] for own in found] == pytest.approx(estimator.predict_proba(frame).max(1))


@pytest.mark.slow
def test_a_gap_that_passes_through_is_null_in_json(cli, tmp_path):
    skops.io.dump(StandardScaler().fit([[0, 0], [2, 2]]), tmp_path / "scaler.skops")
    (tmp_path / "rows.csv").write_text("a,b\n3,\n")
    found = cli("run", tmp_path / "scaler.skops", tmp_path / "rows.csv", "--json").json
    assert found["predictions"][0]["values"] == [2, None]
    cli("run", tmp_path / "scaler.skops", tmp_path / "rows.csv", "--output", tmp_path / "out.jsonl")
    assert "[2.0, null]" in (tmp_path / "out.jsonl").read_text()


def test_a_column_of_words_is_not_a_length(strict):
    (row,) = toolkit.bench(strict[2], backend="onnxruntime", batch=1, duration=0.05).rows
    assert (row.seq_len, row.error) == (None, None)


@pytest.mark.slow
def test_bench_compares_four_backends_by_batch_and_width(cli):
    found = toolkit.bench("linear-regression", features=[3, 6], batch=[1, 50], duration=0.1)
    backends = ["sklearn", "onnxruntime", "onnxruntime-bind", "numpy"]
    assert [(r.features, r.batch, r.backend, r.error) for r in found.rows] == [
        (width, batch, backend, None)
        for width in (3, 6)
        for batch in (1, 50)
        for backend in backends
    ]
    assert [(w.features, w.batch) for w in found.winners] == [(3, 1), (3, 50), (6, 1), (6, 50)]
    assert all(found.rows[w.row].batch == w.batch for w in found.winners)
    ran = cli(
        "bench",
        "knn",
        "--backend",
        "numpy,onnxruntime",
        "--variant",
        "float,int8",
        "--batch",
        "1,2",
        "--duration",
        "100ms",
    )
    assert "Fastest at each batch size" in ran.out
    assert "unsupported: An estimator has no int8 variant" in ran.out


@pytest.mark.slow
def test_timed_rows_change_from_call_to_call():
    from toolkit.benchmark.timing import changing_inputs

    inputs = changing_inputs(toolkit.get("adaboost").bundle, 1, None)
    assert len({own["X"].tobytes() for own in inputs}) == len(inputs) > 1000


@pytest.mark.slow
def test_tune_needs_no_data_and_keeps_every_label(forest, tmp_path):
    estimator, _, frame = forest
    result = toolkit.tune(estimator, budget=240, output=tmp_path / "tuned")
    assert {row.backend for row in result.candidates} == {"sklearn", "onnxruntime", "numpy"}
    with toolkit.load(tmp_path / "tuned", trust_pickle=True) as model:
        assert model.backend == result.chosen.backend
        assert list(model.infer({"X": frame[NAMES]})["label"]) == list(
            estimator.predict(frame[NAMES])
        )
