"""The options for reading data, through each command and function that reads it."""

import csv
import json
import shutil

import numpy as np
import pyarrow.parquet as parquet
import pytest
from sklearn.linear_model import LinearRegression

import toolkit
from tests.published import predictions
from tests.workbooks import write_xlsx
from toolkit.data import Columns
from toolkit.deploy.fleet import _words, column_flags

SKIP = Columns(skip_bad_rows=True)
GAPPED = "id,text,label\n1,,0\n2,good film,1\n3,too,many,0\n4,dull,0\n"


@pytest.fixture
def gapped(tmp_path):
    (tmp_path / "gapped.csv").write_text(GAPPED)
    return tmp_path / "gapped.csv"


def test_what_exists_is_never_a_text_unless_asked(cli, text_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_xlsx(tmp_path / "my reviews", Notes=[["text"], ["no"]], Data=[["good"], ["dull"]])
    (tmp_path / "good").mkdir()

    def inputs(*words):
        found = cli("run", text_bundle.path, *words, "--json").json["predictions"]
        return [row["input"] for row in found]

    assert inputs("my reviews", "--sheet", "Data", "--no-header") == ["good", "dull"]
    assert inputs("--text", "good", "gone.xlsx") == ["good", "gone.xlsx"]
    cli("run", text_bundle.path, "good").refused(2, "is a folder", "--text")
    cli("run", text_bundle.path, "gone.csv.gz").refused(2, "does not exist")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_bad_row_keeps_its_place_in_the_output(cli, text_bundle, gapped, suffix):
    path = gapped.with_name(f"out{suffix}")
    options = ["--skip-bad-rows", "--keep-columns", "id,label", "--output", path]
    assert "2 bad rows" in cli("run", text_bundle.path, gapped, *options).err
    if suffix == ".parquet":
        rows = parquet.read_table(path).to_pylist()
    else:
        lines = path.read_text().splitlines()
        rows = list(csv.DictReader(lines) if suffix == ".csv" else map(json.loads, lines))
    first, second = (own["label"] for own in predictions(text_bundle.path, "good film", "dull"))
    assert [row["id"] for row in rows] == ["1", "2", "3", "4"]
    assert [row["label"] or None for row in rows] == [None, first, None, second]
    assert [bool(row["error"]) for row in rows] == [True, False, True, False]
    assert "line 4, has 4 fields" in rows[2]["error"]


def test_bad_rows_when_printing_scoring_and_profiling(cli, text_bundle, gapped):
    printed = cli("run", text_bundle.path, gapped, "--skip-bad-rows").out
    assert printed.count("Skipped: ") == 2
    result = toolkit.bench(text_bundle.path, profile=True, data=gapped, columns=SKIP, duration=0.05)
    assert result.rows[0].profile.data == "2 of gapped.csv"


@pytest.mark.filterwarnings("ignore:Skipping 2 bad rows")
def test_bad_rows_in_pipelines_and_batches(text_bundle, gapped):
    with toolkit.pipeline(model=text_bundle.path) as classify:
        first, second = classify(["good film", "dull"])
        assert classify(gapped, skip_bad_rows=True) == [None, first, None, second]
    loader = toolkit.batches(gapped, text_bundle.path, skip_bad_rows=True)
    assert list(loader.map(lambda batch: batch.rows.tolist())) == [None, 1, None, 3]
    assert list(loader.map(lambda batch: batch.labels)) == [None, "1", None, "0"]


def test_cells_that_an_estimator_cannot_take(tmp_path):
    rows = np.random.default_rng(0).normal(size=(20, 2))
    estimator = LinearRegression().fit(rows, rows @ [1, 2])
    (path := tmp_path / "a.csv").write_text("a;b;y\n1,5;oops;0\n1,5;1;3,5\n1\n;2;0\n2;0,5;3\n")
    found = predictions(estimator, path, columns=SKIP)
    assert [row["value"] for row in found] == pytest.approx([None, 3.5, None, None, 3])
    assert [row["input"] for row in found] == [f"{path}, line {line}" for line in range(2, 7)]
    assert toolkit.evaluate(estimator, path, columns=SKIP).rows[0].value == pytest.approx(100)


def test_images_that_are_missing_or_damaged(colour_bundle, colours, tmp_path):
    shutil.copy(photo := next(colours.data.glob("*/*")), tmp_path / "good.png")
    (tmp_path / "torn.png").write_text("not an image")
    rows = "".join(f"{name}.png,{photo.parent.name}\n" for name in ("torn", "good", "gone"))
    (tmp_path / "metadata.csv").write_text(f"file_name,label\n{rows}")
    found = predictions(colour_bundle.path, tmp_path, columns=SKIP)
    assert [row["label"] for row in found] == [None, photo.parent.name, None]
    assert found[2]["input"] == str(tmp_path / "gone.png")
    assert toolkit.evaluate(colour_bundle.path, tmp_path, columns=SKIP).rows[0].value == 100
    with toolkit.pipeline(model=colour_bundle.path) as classify, pytest.warns(match="bad row"):
        assert list(map(bool, classify(tmp_path, skip_bad_rows=True))) == [False, True, False]


def test_a_clusters_jobs_get_the_options():
    flags = column_flags(Columns(label="y", sheet="Q1", header=False, skip_bad_rows=True))
    assert _words(flags) == ["--label-column=y", "--sheet=Q1", "--no-header", "--skip-bad-rows"]
    assert _words(column_flags(Columns(header=True))) == ["--header"]
