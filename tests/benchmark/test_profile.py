import numpy as np
import pytest

import toolkit
from tests import tiny

STAGES = ["reading", "preprocessing", "inference", "decoding"]


@pytest.mark.parametrize(
    ("backend", "operator"),
    [("onnxruntime", "Conv"), pytest.param("openvino", "Conv", marks=pytest.mark.real)],
)
def test_stages_and_operators_on_the_users_data(colour_bundle, colours, backend, operator):
    options = {"profile": True, "data": colours.data, "duration": 0.1, "backend": backend}
    profile = toolkit.bench(colour_bundle.path, **options).rows[0].profile
    assert [stage.name for stage in profile.stages] == STAGES
    assert all(stage.ms > 0 for stage in profile.stages)
    assert profile.data == "20 of photos"
    assert any(operator in own.name for own in profile.operators)
    assert sum(own.percent for own in profile.operators) == pytest.approx(100)


@pytest.mark.real
def test_torch_names_its_own_operators(cli):
    options = ["--backend", "torch", "--seq-len", 8, "--duration", "0.1s", "--profile", "--json"]
    (row,) = cli("bench", "distilbert-sst2", *options).json["rows"]
    assert row["profile"]["operators"][0]["name"].startswith("aten::")


@pytest.mark.slow
def test_the_table_and_a_model_with_no_task(cli, text_bundle, tmp_path):
    printed = cli("bench", text_bundle.path, "--profile", "--duration", "0.1s").out
    assert all(word in printed for word in [*STAGES, "MatMul", "made-up inputs"])
    bare = tiny.save(tiny.dense(np.ones((8, 8))), tmp_path / "bare.onnx")
    profile = toolkit.bench(bare, profile=True, duration=0.1).rows[0].profile
    assert [stage.name for stage in profile.stages] == ["inference"]
    cli("bench", bare, "--data", tmp_path).refused(2, "not known how to prepare data")
