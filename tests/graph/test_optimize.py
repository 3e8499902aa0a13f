import numpy as np
import onnx
import pytest

import toolkit
from tests import redundant, tiny
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit import progress
from toolkit.convert.describe import Description
from toolkit.convert.onnx.jobs import import_onnx
from toolkit.graph.optimizations import attention

TEXTS = redundant.encode(redundant.sentences(9, 5))


@pytest.mark.parametrize("one_projection", [False, True])
def test_attention_is_fused_however_it_was_written(tmp_path, words, one_projection):
    source = redundant.scrambled(redundant.encoder(one_projection=one_projection))
    got = toolkit.get(tiny.save(source, tmp_path / "m.onnx"), variant="float", **words.description)
    assert got.bundle.info.savings == (
        "2 attentions fused",
        "the last 4 products for the first token only",
    )
    assert "Softmax" not in {node.op_type for node in onnx.load(got.model_file).graph.node}
    want = tiny.bare_run(source, TEXTS)
    np.testing.assert_allclose(tiny.bare_run(got.model_file, TEXTS), want, atol=1e-4)


@pytest.mark.parametrize(("element", "inputs"), [(0, 3), (-2, 4)])
def test_a_mask_that_is_always_zero_is_left_out(tmp_path, words, element, inputs):
    source = redundant.encoder(layers=1)
    nodes = source.graph.node
    at = next(at for at, own in enumerate(nodes) if own.output[0] == "penalty")
    nodes[at - 1].CopyFrom(tiny.node("Shape", ["padding"], ["size"]))
    nodes[at].CopyFrom(tiny.node("Expand", ["element", "size"], ["penalty"]))
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([element]), "element"))
    got = toolkit.get(tiny.save(source, tmp_path / "m.onnx"), variant="float", **words.description)
    (fused,) = (own for own in onnx.load(got.model_file).graph.node if own.op_type == "Attention")
    assert len(fused.input) == inputs
    want = tiny.bare_run(source, TEXTS)
    np.testing.assert_allclose(tiny.bare_run(got.model_file, TEXTS), want, atol=1e-4)


def test_heads_that_are_merged_in_another_order_are_left_alone(tmp_path, words):
    source = redundant.encoder(layers=1)
    merge = next(node for node in source.graph.node if node.output[0] == "c0.t")
    merge.attribute[0].ints[:] = [0, 2, 3, 1]
    got = toolkit.get(tiny.save(source, tmp_path / "m.onnx"), variant="float", **words.description)
    assert not any("fused" in saving for saving in got.bundle.info.savings)
    want = tiny.bare_run(source, TEXTS)
    np.testing.assert_allclose(tiny.bare_run(got.model_file, TEXTS), want, atol=1e-4)


def test_an_optimization_that_fails_is_reported_and_left_out(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("no such kernel")

    warnings = []
    monkeypatch.setattr(attention, "fuse_attention", fail)
    monkeypatch.setattr(progress, "warn", warnings.append)
    (folder := tmp_path / "bundle").mkdir()
    path = tiny.save(tiny.text_net(), tmp_path / "m.onnx")
    bundle = import_onnx(path, folder, Description(), "float")
    assert warnings == ["m goes without attention fusion, which failed: no such kernel."]
    assert bundle.info.savings == ("the last 3 products for the first token only",)
