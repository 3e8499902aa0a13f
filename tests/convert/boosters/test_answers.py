"""Every kind of boosted model gives its library's own answers on every backend."""

import re
from pathlib import Path

import numpy as np
import pytest

from toolkit.backends import BACKENDS, Settings
from toolkit.bundle import open_bundle
from toolkit.data import Columns
from toolkit.tasks import task_of

pytestmark = pytest.mark.real

# The script itself imports only where the libraries are installed.
NAMES = re.findall(
    r'^    "([\w-]+\.\w+)": \(', Path(__file__).with_name("fit_models.py").read_text(), re.M
)
NOT_CONVERTED = {
    "xgb-linear.json": "gblinear has no trees",
    "xgb-accents.json": "cuts off names of categories",
    "lgb-linear.txt": "linear_tree",
    "cat-counters.cbm": "hashes of its categories",
    "cat-passed.joblib": "hashes of its categories",
}


def assert_same(found, folder, rows=slice(None)):
    with np.load(folder / "wanted.npz") as wanted:
        assert set(found) == set(wanted)
        for name, values in wanted.items():
            if name == "label":
                assert found[name].tolist() == values[rows].tolist()
            else:
                np.testing.assert_allclose(found[name], values[rows], rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_gives_the_answers_of_its_library(fitted, name):
    folder = fitted / name
    refusal = (folder / "refusal.txt").read_text() if (folder / "refusal.txt").exists() else None
    assert (refusal is None) == (name not in NOT_CONVERTED), refusal
    with np.load(folder / "native.npz") as native:
        assert_same(native, folder)
    if refusal:
        assert NOT_CONVERTED[name] in refusal
        return
    bundle = open_bundle(folder / "onnx")
    processor = task_of(bundle).processor
    inputs = processor.batch(processor.read(folder / "rows.csv", Columns()))
    for backend in ("onnxruntime", "llvm-trees", "numpy"):
        session = BACKENDS[backend].open(bundle.model_path, Settings(1))
        for rows in (slice(None), slice(12)):
            assert_same(
                session.infer({key: own[rows] for key, own in inputs.items()}), folder, rows
            )
