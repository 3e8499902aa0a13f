"""One real model in three frameworks."""

import numpy as np
import pytest

import toolkit
from tests.tuning.timings import AMPLE_BUDGET, brief_timings, without_search
from toolkit.backends.checks.parity import read_cases

pytestmark = pytest.mark.real

TENSORFLOW = """
import sys, pathlib
import numpy as np, tensorflow as tf
folder, batch = pathlib.Path(sys.argv[1]), np.load(sys.argv[2]).transpose(0, 2, 3, 1)
saved = tf.saved_model.load(str(folder))
first = saved.signatures["serving_default"](pixel_values=tf.constant(batch))["logits"]
graph = tf.compat.v1.GraphDef.FromString((folder / "model.pb").read_bytes())
assert not {node.op for node in graph.node} & {"Transpose", "VarHandleOp"}
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    tf.import_graph_def(graph, name="")
    second = session.run("logits:0", {"pixel_values:0": batch})
np.save(sys.argv[3], [first, second])
"""
TORCH = """
import sys, numpy as np, torch
batch = torch.from_numpy(np.load(sys.argv[3]))
program, script = torch.export.load(sys.argv[1]).module(), torch.jit.load(sys.argv[2])
found = program(pixel_values=batch), script(batch)
np.save(sys.argv[4], [own["logits"].detach() for own in found])
"""


def test_each_frameworks_own_loader_gives_the_same_answers(in_torch, in_tensorflow, tmp_path):
    with toolkit.load("resnet18") as model:
        batch = np.concatenate(
            [case.inputs["pixel_values"] for case in read_cases(model.bundle.path)]
        )
        wanted = model.infer({"pixel_values": batch})["logits"]
    np.save(inputs := tmp_path / "batch.npy", batch)
    saved = toolkit.get("resnet18", format="tensorflow", output=tmp_path / "saved")
    in_tensorflow(TENSORFLOW, saved.path, inputs, tmp_path / "tensorflow.npy")
    files = [toolkit.get("resnet18", output=tmp_path / name).path for name in ("net.pt2", "net.pt")]
    in_torch(TORCH, *files, inputs, tmp_path / "torch.npy")
    for found in (*np.load(tmp_path / "tensorflow.npy"), *np.load(tmp_path / "torch.npy")):
        np.testing.assert_allclose(found, wanted, atol=1e-3)
    with toolkit.load(saved) as model:
        np.testing.assert_allclose(
            model.infer({"pixel_values": batch})["logits"], wanted, atol=1e-3
        )


@pytest.mark.skipif(toolkit.detect().arch != "x86_64", reason="the plugins are for x86")
def test_the_plugins_really_run_and_answer_correctly(shared):
    plugins = "zentorch,zentf"
    rows = toolkit.bench("resnet18", backend=plugins, variant="float,int8", duration=0.2).rows
    assert [row.unsupported for row in rows] == [False, True] * 2
    assert rows[0].plugin.active == ("avx512f" in toolkit.detect())
    assert rows[2].plugin.active
    data = shared / "data/imagenet/val"
    scored = toolkit.evaluate("resnet18", data, backend=f"onnxruntime,{plugins}", limit=24).rows
    assert [row.agreement for row in scored] == [100] * 3


def test_tune_times_other_frameworks(colours):
    options = {"backend": "tensorflow,onnxruntime", "budget": AMPLE_BUDGET}
    with without_search(), brief_timings():
        result = toolkit.tune(colours.model, colours.data, **options, **colours.description)
    (row, *_) = (row for row in result.candidates if row.backend == "tensorflow")
    assert (row.name, row.search.agreement) == ("float as tensorflow", 100)
    assert row.throughput > 0


def test_a_transformer_is_rebuilt_in_tensorflow():
    texts = ["Lovely.", "A long and joyless slog of a film."]
    found = []
    for backend in ("onnxruntime", "tensorflow"):
        with toolkit.pipeline("sentiment-analysis", backend=backend) as classify:
            found.append([own["score"] for own in classify(texts)])
    assert found[1] == pytest.approx(found[0], abs=1e-5)
