"""`apply --locked` makes each kind of tuned Bundle again, in an empty store and with no search."""

import json
from contextlib import contextmanager
from importlib import import_module
from pkgutil import iter_modules
from unittest.mock import patch

import numpy as np
import pytest

import toolkit
from tests import tiny, topics
from tests.inline_jobs import inline_jobs  # noqa: F401
from tests.projects.folders import empty_store, files_of, lock_of, remade, table, write_project
from tests.tuning import timings
from tests.tuning.test_retrieval import folder as queries  # noqa: F401
from tests.tuning.timings import scripted_timings, without_search, without_training
from toolkit.errors import GateError
from toolkit.models import steps
from toolkit.models.saved_steps import step_types
from toolkit.tuning import distilling, retrieval_search
from toolkit.tuning.engines import candidates
from toolkit.tuning.search import Search

USUAL = {"backends": ["onnxruntime"], "budget": "1h"}


@contextmanager
def preferring(words):
    """The candidates that have these words in their names are by far the fastest."""
    usual = timings.scripted_latency_ms

    def latency_ms(setting, reference):
        return usual(setting, reference) / (100 if words in str(setting.trial) else 1)

    with scripted_timings(), patch.object(timings, "scripted_latency_ms", latency_ms):
        yield


def tuned_and_remade(tmp_path, project, words, **keys):
    """Return the names of the locked steps, the tuned Bundle, and the one that was made again."""
    (folder := tmp_path / "project").mkdir()
    write_project(
        folder, table(folder, "model", project, **{"data": project.data, **USUAL, **keys})
    )
    with preferring(words), empty_store(tmp_path / "first-home"):
        (model,) = toolkit.apply(folder).models
    assert model.action == "tune"
    (locked,) = lock_of(folder)["models"]["model"]["bundles"]
    (again,) = remade(folder, tmp_path)
    assert again.gate == "passed"
    return [step["step"] for step in locked["recipe"]], model.bundles[0], again


def assert_same(first, again):
    assert again.identical and again.checksum == first.checksum and not again.notes
    assert files_of(again.path) == files_of(first.path)
    assert again.accuracy.value == pytest.approx(first.accuracy.value)


def test_every_step_can_be_read_back():
    modules = [
        import_module(f"{steps.__name__}.{own.name}") for own in iter_modules(steps.__path__)
    ]
    classes = [own for module in modules for own in vars(module).values() if isinstance(own, type)]
    named = {own for own in classes if issubclass(own, steps.step.Step) and "name" in vars(own)}
    assert named == set(step_types().values())


def test_float(tmp_path, colours):
    with without_search():
        (folder := tmp_path / "project").mkdir()
        write_project(folder, table(folder, "net", colours, data=colours.data, **USUAL))
        with scripted_timings():
            (first,) = toolkit.apply(folder).models[0].bundles
    (again,) = remade(folder, tmp_path)
    assert first.variant == "float" and files_of(again.path) == files_of(first.path)


def test_int8_and_its_gate(tmp_path, twins):
    with without_training(), patch.object(Search, "try_pruning"):
        found, *both = tuned_and_remade(tmp_path, twins, "plain", cascade=False, max_drop=5)
    assert found == ["quantize"]
    assert_same(*both)

    lock = lock_of(folder := tmp_path / "project")
    lock["models"]["model"]["bundles"][0]["recipe"] = [{"step": "prune", "ratio": 0.85}]
    (folder / "toolkit.lock").write_text(json.dumps(lock))
    with pytest.raises(GateError, match=r"model: Its Bundle fails the gate.*--update model"):
        toolkit.apply(folder, locked=True)


@pytest.mark.slow
def test_pruned_with_the_effort_of_the_first_machine(tmp_path, twins):
    with without_training(), patch("toolkit.tuning.time_budget._FULL_EFFORT_FLOPS", 1e30):
        found, *both = tuned_and_remade(tmp_path, twins, "pruned", cascade=False, max_drop=5)
    assert found == ["prune", "quantize"]
    assert_same(*both)


@pytest.mark.slow
def test_a_cascade(tmp_path, topic_project):
    keys = {"calibration": topic_project.model.with_name("unlabelled.txt"), "max_changed": 4}
    with without_training(), patch.object(Search, "try_pruning"), topics.with_few_variations():
        found, *both = tuned_and_remade(tmp_path, topic_project, "cascade", **keys)
    assert found[-1] == "cascade"
    assert_same(*both)


@pytest.mark.usefixtures("in_torch")
def test_a_student(tmp_path, topic_project):
    keys = {"calibration": topic_project.model.with_name("unlabelled.txt"), "max_drop": 30}
    with (
        patch.object(Search, "try_pruning"),
        patch.object(distilling, "_STUDENT_SHARES", {"pooled": 0.02}),
        topics.with_few_variations(),
    ):
        found, first, again = tuned_and_remade(
            tmp_path, topic_project, "distilled", cascade=False, **keys
        )
    assert found == ["distill"]
    assert again.accuracy.samples == first.accuracy.samples
    assert again.identical == (again.checksum == first.checksum) != bool(again.notes)


@pytest.mark.slow
def test_an_embedder_that_reads_fewer_tokens(tmp_path, embedder, queries):  # noqa: F811
    with patch.multiple(retrieval_search, _WEIGHT_RATIOS=(), _SHORTENED_SHARES=(0.5,)):
        found, *both = tuned_and_remade(tmp_path, embedder, "tokens", data=queries, max_drop=10)
    assert found[-1] == "shorten"
    assert_same(*both)


@pytest.mark.slow
def test_a_reranker_that_rescores(tmp_path, reranker, queries):  # noqa: F811
    with (
        patch.multiple(retrieval_search, _WEIGHT_RATIOS=(), _STAGE_SHARES=(0.22,)),
        patch("toolkit.tuning.retrieval_data._RERANKING_SHARE", 0),
    ):
        keys = {"data": queries, "max_drop": 50, "depth": 40}
        found, *both = tuned_and_remade(tmp_path, reranker, "then the best", **keys)
    assert found[-1] == "rescore"
    assert_same(*both)


@pytest.mark.slow
def test_an_estimator_with_no_data(tmp_path):
    import skops.io
    from sklearn.linear_model import LogisticRegression

    rows = np.random.default_rng(0).normal(size=(200, 4))
    skops.io.dump(LogisticRegression().fit(rows, rows[:, 0] > 0), file := tmp_path / "m.skops")
    backends = ["sklearn", "onnxruntime"]
    _, *both = tuned_and_remade(tmp_path, tiny.Project(file, {}), "onnx", backends=backends)
    assert both[0].backend == "onnxruntime"
    assert_same(*both)


@pytest.mark.real
def test_a_model_on_an_engine_with_a_shortlist(tmp_path):
    things = ["house", "dog", "book", "car", "garden", "city", "child", "table", "school", "road"]
    lines = [f"The {thing} is {word}." for thing in things for word in ("big", "old", "new")]
    for name, part in (("data.txt", lines[::3]), ("more.txt", lines[1::3] + lines[2::3])):
        (tmp_path / name).write_text("\n".join(f"translate English to German: {t}" for t in part))
    keys = {"calibration": tmp_path / "more.txt", "backends": ["ctranslate2"], "max_drop": 60}
    project = tiny.Project("t5-small", {}, tmp_path / "data.txt")
    with patch.object(candidates, "SHORTLIST_SHARES", (0.55,)):
        found, *both = tuned_and_remade(tmp_path, project, "output tokens", **keys)
    assert found == ["int8", "shortlist"]
    assert_same(*both)
