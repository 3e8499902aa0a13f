"""Boosted models as users give them: to the commands, in damaged files, and as objects."""

import json
import shutil

import numpy as np
import pytest

import toolkit
from tests.fork_server import run_process
from toolkit.backends import BACKENDS
from toolkit.bundle import open_bundle
from toolkit.data import Columns
from toolkit.errors import InputError, Unsupported
from toolkit.files import PACKAGE
from toolkit.hardware import detect
from toolkit.tasks import task_of

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def one_build(boosters_python, tmp_path_factory):
    """A home in which the build with all three libraries stands in for each library's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLKIT_HOME", str(tmp_path_factory.mktemp("home")))
        setup = toolkit.setup("xgboost,lightgbm,catboost", python=boosters_python)
        assert {own.status for own in setup.builds if own.selected} == {"present"}
        yield


def labels_in(folder):
    with np.load(folder / "wanted.npz") as wanted:
        return list(map(str, wanted["label"].tolist()))


def test_tl2cgen_gives_the_answers_of_the_libraries(fitted):
    backend = BACKENDS["tl2cgen"]
    if reason := backend.build.unsuited(detect()) or backend.missing_tool():
        pytest.skip(reason)
    for name in ("xgb-categories.ubj", "lgb-categories.txt", "cat-words.cbm"):
        processor = task_of(open_bundle(fitted / name / "onnx")).processor
        inputs = processor.batch(processor.read(fitted / name / "rows.csv", Columns()))
        with toolkit.load(fitted / name / "onnx", backend="tl2cgen") as model:
            found = model.infer(inputs)
        with np.load(fitted / name / "wanted.npz") as wanted:
            assert found["label"].tolist() == wanted["label"].tolist()
            np.testing.assert_allclose(found["probabilities"], wanted["probabilities"], atol=1e-6)


def test_a_file_from_windows_runs_on_the_compiled_kernels(fitted, one_build, tmp_path, cli):
    folder = fitted / "lgb-categories.txt"
    text = (folder / folder.name).read_text()
    (path := tmp_path / "model.txt").write_text(text, "utf-8-sig", newline="\r\n")
    ran = cli("run", path, folder / "rows.csv", "--output", tmp_path / "out.jsonl")
    assert ran.code == 0, ran.err
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["label"] for line in lines] == labels_in(folder)
    assert toolkit.load(path).backend == "llvm-trees"


def test_a_model_that_cannot_be_converted_stays_on_its_library(fitted, one_build, caplog):
    folder = fitted / "cat-counters.cbm"
    with toolkit.pipeline(model=folder / folder.name) as classify:
        assert "stays on the catboost backend" in caplog.text
        assert [own["label"] for own in classify(folder / "rows.csv")] == labels_in(folder)
    with pytest.raises(Unsupported) as caught:
        toolkit.load(folder / folder.name, backend="onnxruntime")
    assert "--backend catboost" in caught.value.hint


def test_xgboost_refuses_an_unseen_category_by_name(fitted):
    row = {"a b": 0, "c": 0, "d": 0, "code": 0, "city": "Olso", "shop": 5, "size": "S"}
    with pytest.raises(InputError, match=r"'Olso'.* not fitted on"):
        toolkit.pipeline(model=fitted / "xgb-categories.ubj" / "onnx")(row)


def test_only_a_pickle_needs_trust(fitted):
    assert not open_bundle(fitted / "xgb-binary.json" / "native").info.is_pickled
    for path in (fitted / "lgb-words.joblib" / own for own in ("native", "lgb-words.joblib")):
        with pytest.raises(InputError, match="pickled"):
            toolkit.load(path)


def in_build(python, script, *arguments):
    done = run_process([python, "-c", script, *arguments], {"PYTHONPATH": str(PACKAGE.parent)})
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_file_that_is_cut_off_is_refused(fitted, boosters_python, tmp_path):
    script = """
import sys
from pathlib import Path
from toolkit.backends.formats.boosters import read_boosted_model
from toolkit.errors import InputError
for path, library in zip(map(Path, sys.argv[1::2]), sys.argv[2::2]):
    data = path.read_bytes()
    for size in (len(data) // 50, len(data) // 2, len(data) - 30):
        path.write_bytes(data[:size])
        try:
            read_boosted_model(path, library)
        except InputError as error:
            print(error.message)
"""
    names = {
        "xgb-binary.json": "xgboost",
        "xgb-multi.ubj": "xgboost",
        "lgb-categories.txt": "lightgbm",
        "cat-binary.cbm": "catboost",
    }
    pairs = [(shutil.copy(fitted / name / name, tmp_path), own) for name, own in names.items()]
    lines = in_build(boosters_python, script, *(own for pair in pairs for own in pair))
    assert len(lines) == 12
    assert all("is not a whole" in line for line in lines)


def test_a_booster_is_taken_as_an_object(fitted, boosters_python):
    script = """
import sys, numpy as np, toolkit, xgboost
from toolkit.backends import Settings
from toolkit.backends.onnxruntime import open_session
booster = xgboost.Booster(model_file=sys.argv[1])
rows = np.random.default_rng(0).normal(size=(50, 4))
converted = open_session(toolkit.get(booster).model_file, Settings(1))
for model in (toolkit.load(booster, backend="xgboost"), converted):
    found = model.infer({"X": rows.astype(np.float32)})["probabilities"][:, 1]
    print(np.abs(found - booster.predict(xgboost.DMatrix(rows))).max() < 1e-6)
"""
    # Unlike its wrapper, a Booster uses the rounds after the best one too.
    path = fitted / "xgb-stopped.json" / "xgb-stopped.json"
    assert in_build(boosters_python, script, path) == ["True", "True"]
