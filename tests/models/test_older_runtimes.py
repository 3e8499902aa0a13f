import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import toolkit
from tests import published, redundant, reference, tiny
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit import progress
from toolkit.backends import BACKENDS, Settings
from toolkit.backends.checks.loading import open_unchecked
from toolkit.bundle import open_bundle, seal
from toolkit.errors import InputError, SystemFault
from toolkit.graph.downgrade import expansions
from toolkit.graph.requirements import releases
from toolkit.models.stored_variants import stored_variants

TEXTS = redundant.encode(redundant.sentences(9, 5))
# Prints, for each Bundle, the largest error on its reference inputs, or null if it does not load.
RUN_BUNDLES = """
import json, sys, numpy as np, onnxruntime

def error(folder):
    try:
        session = onnxruntime.InferenceSession(folder + "/model.onnx")
    except Exception:
        return None
    case = np.load(folder + "/reference.npz")
    got = session.run(None, {own.name: case["1/in/" + own.name] for own in session.get_inputs()})[0]
    want = case["1/out/" + session.get_outputs()[0].name]
    return float(abs(got - want).max() / abs(want).max())

print(json.dumps([error(folder) for folder in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def encoder(twins):
    return toolkit.get(twins.model, variant="float", **twins.description)


@pytest.fixture(scope="module")
def boosted():
    rows = published.normal(60, 3).astype(float)
    return GradientBoostingRegressor(n_estimators=3).fit(rows, rows[:, 0])


def versions_in(path):
    model = onnx.load(path)
    return model.ir_version, {own.domain: own.version for own in model.opset_import}


@pytest.mark.parametrize(("variant", "release"), [("float", "1.23"), ("int8", "1.24")])
def test_a_transformer_is_written_with_its_attention_unfused(encoder, variant, release, tmp_path):
    fused = toolkit.get(encoder, variant=variant)
    assert fused.to_json()["oldest_runtime"] == {"onnxruntime": release}
    got = toolkit.get(encoder, variant=variant, opset=16, output=tmp_path / "old")
    assert versions_in(got.model_file) == (8, {"": 16})
    want = tiny.bare_run(fused.model_file, TEXTS)
    assert tiny.relative_error(tiny.bare_run(got.model_file, TEXTS), want) < 0.01
    saved = json.loads((got.path / "bundle.json").read_text())
    assert (saved["opset"], saved["oldest_runtime"]) == (16, {"onnxruntime": "1.16"})
    assert saved["savings"] == ["the last 4 products for the first token only"]
    assert saved["recipe"][-1] == {"step": "opset", "version": 16}
    assert got.bundle.checksum not in {own.checksum for own in stored_variants(encoder.bundle)}


def test_the_command_shows_the_oldest_runtime(cli, encoder, tmp_path):
    bare = tmp_path / "old.onnx"
    ran = cli("get", encoder.path, "--variant", "float", "--opset", "21", "--output", bare)
    assert "ONNX Runtime 1.18 or later (opset 21)" in ran.out
    assert versions_in(bare)[1] == {"": 21}


def test_a_model_that_is_old_enough_is_left_as_it_is(colour_bundle):
    assert toolkit.get(colour_bundle.path, variant="float", opset=99).path == colour_bundle.path


def test_every_component_is_rewritten_and_counted(colour_bundle, encoder, tmp_path):
    both = colour_bundle.with_components(tmp_path / "both", {"text": encoder.bundle})
    assert toolkit.get(both.path, variant="float").bundle.info.oldest_runtime == {
        "onnxruntime": "1.23"
    }
    older = open_bundle(toolkit.get(both.path, variant="float", opset=14).path)
    assert [versions_in(older.path / name) for name in older.info.onnx_files] == [(7, {"": 14})] * 2


def test_a_refusal_names_the_operator_and_the_lowest_opset(boosted):
    with pytest.raises(InputError, match=r"opset 13, which has no TreeEnsemble.*--opset 16\."):
        toolkit.get(boosted, opset=13)
    assert versions_in(toolkit.get(boosted, opset=16).model_file) == (8, {"": 16, "ai.onnx.ml": 3})


def test_types_are_followed_past_an_operator_of_another_domain():
    texts = make_pipeline(TfidfVectorizer(), Ridge()).fit(["a good film", "a bad one"], [1, 0])
    got = toolkit.get(texts, opset=20)
    assert versions_in(got.model_file)[1] == {"": 20, "ai.onnx.ml": 3, "com.microsoft": 1}
    # That release is the first with ReduceL2 for float64.
    assert got.bundle.info.oldest_runtime == {"onnxruntime": "1.20"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"opset": 12}, "lowest that toolkit writes is --opset 13"),
        ({"opset": "17"}, "whole number"),
        ({"opset": 17, "format": "torch"}, "for the onnx format"),
    ],
)
def test_a_bad_opset_is_refused(encoder, options, cause):
    with pytest.raises(InputError, match=cause):
        toolkit.get(encoder, **options)


def test_a_rewrite_that_changes_the_outputs_is_refused(tmp_path, monkeypatch):
    path = published.saved(tmp_path, "g (float[N,9] x) => (float[N,9] y) { y = Gelu (x) }", 20)
    monkeypatch.setattr(expansions, "_gelu", lambda writer, source: writer.add("Relu", source))
    with pytest.raises(InputError, match="opset 19: its outputs would be off"):
        toolkit.get(path, variant="float", opset=19)


def test_a_kernel_that_came_after_its_opset_is_named(encoder, monkeypatch):
    monkeypatch.setattr(progress, "warn", (warnings := []).append)
    toolkit.get(encoder, variant="int8", opset=23)
    assert "needs 1.24, the first to have QuantizeLinear of opset 23" in warnings[0]


def test_an_earlier_bundle_gains_the_statement_and_keeps_its_checksum(encoder, tmp_path):
    folder = toolkit.get(encoder, variant="float", output=tmp_path / "earlier").path
    saved = json.loads((folder / "bundle.json").read_text())
    del saved["opset"], saved["oldest_runtime"]
    (folder / "bundle.json").write_text(json.dumps(saved))
    copy = open_bundle(toolkit.get(folder, variant="float", output=tmp_path / "copy").path)
    assert copy.info.oldest_runtime == {"onnxruntime": "1.23"}
    assert copy.checksum == open_bundle(folder).checksum
    tiny.save(tiny.text_net(), copy.model_path)
    assert seal(copy.path, copy.info).info.oldest_runtime == {}


def test_a_runtime_that_is_too_old_says_what_to_do(colour_bundle, tmp_path):
    colour_bundle.copy_files(tmp_path)
    model = onnx.load(colour_bundle.model_path)
    model.ir_version = 99
    onnx.save(model, tmp_path / "model.onnx")
    newer = toolkit.get(seal(tmp_path, colour_bundle.info).path, variant="float").bundle
    with pytest.raises(SystemFault, match=r"needs onnxruntime 1\.\d+ or later.*Upgrade.*--opset"):
        open_unchecked(newer, BACKENDS["onnxruntime"], Settings(1))


def test_the_table_of_releases_reaches_the_one_that_toolkit_installs():
    newest = [*releases()][-1]
    assert BACKENDS["onnxruntime"].build.packages[0].startswith(f"onnxruntime=={newest}.")


@pytest.mark.real
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="these releases have no wheels for it")
def test_real_releases_load_a_bundle_from_the_one_that_it_states(
    encoder, boosted, session_home, tmp_path
):
    # ArgMax has a kernel for int64 from 1.20 on, whatever the opset.
    text = """g (float[N,9] x) => (float[N,9] y) {
        a = Cast <to=7> (x) b = ArgMax <axis=1> (a) c = Cast <to=1> (b) y = Add (x, c) }"""
    made = [
        toolkit.get(encoder, variant=variant, opset=opset)
        for variant in ("float", "int8")
        for opset in (None, 13, 17, 21)
    ]
    made += [toolkit.get(boosted, opset=opset) for opset in (None, 17)]
    made.append(toolkit.get(published.saved(tmp_path, text), variant="float"))
    stated = [own.bundle.info.oldest_runtime["onnxruntime"] for own in made]
    assert set(stated) == {"1.16", "1.18", "1.20", "1.23", "1.24"}
    numpy = reference.install_beside(session_home / "numpy-1", "numpy==1.26.4")
    for release in ("1.17.0", "1.18.0", "1.22.0", "1.23.0", "1.24.1"):
        folder = reference.install_beside(session_home / release, f"onnxruntime=={release}")
        env = {"PYTHONPATH": f"{folder}{os.pathsep}{numpy}", "ORT_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", RUN_BUNDLES, *made]
        errors = json.loads(subprocess.check_output(command, env=os.environ | env))
        assert [own is not None for own in errors] == [own <= release for own in stated], release
        assert np.max([own or 0 for own in errors]) < 0.01
