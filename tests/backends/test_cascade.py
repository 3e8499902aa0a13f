"""A cascade as one Bundle, in each command that takes a model."""

import csv
import json

import numpy as np
import pytest

import toolkit
from tests import tiny, topics
from tests.inline_jobs import inline_jobs  # noqa: F401
from toolkit.backends.early_answers import from_logits, to_logits
from toolkit.bundle import Tuning, open_bundle, write_info
from toolkit.errors import InputError

TEXTS = topics.texts(120, seed=5)


@pytest.fixture(scope="module")
def predictions(cascade_bundle):
    """Each text's two best classes, from a call of its own."""
    with toolkit.pipeline(model=cascade_bundle.path) as classify:
        return [classify(text, top_k=2) for text in TEXTS]


def test_easy_texts_are_answered_early_and_the_others_by_the_model_file(
    cascade_bundle, predictions
):
    stages = np.array([own[0]["stage"] for own in predictions])
    assert 0.3 < np.mean(stages == "exit") < 0.95
    logits = np.concatenate(
        [tiny.bare_run(cascade_bundle.model_path, topics.encode([t])) for t in TEXTS]
    )
    scores = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    labels = np.array([own[0]["label"] for own in predictions])
    assert np.mean(labels == np.take(topics.LABELS, logits.argmax(axis=1))) > 0.97
    late = np.array([own[0]["score"] for own in predictions])[stages == "model"]
    assert late == pytest.approx(scores.max(axis=1)[stages == "model"], abs=1e-5)
    for first, second in (own for own in predictions if own[0]["stage"] == "exit"):
        assert first["score"] / (first["score"] + second["score"]) >= 0.9


def test_infer_has_the_sources_names_and_no_answer_depends_on_its_neighbours(cascade_bundle):
    with toolkit.load(cascade_bundle.path) as model:
        assert [spec.name for spec in model.inputs] == ["input_ids", "attention_mask"]
        together = model.infer(topics.encode(TEXTS))
        alone = [model.infer(topics.encode([text]))["logits"] for text in TEXTS]
    assert list(together) == ["logits"]
    assert together["logits"].dtype == np.float32
    assert together["logits"] == pytest.approx(np.concatenate(alone), abs=1e-4)


def test_texts_with_words_that_the_data_lacked_fall_through(cascade_bundle):
    unfamiliar = [*topics.texts(40, seed=6, topics=(3,)), "sport1 sport2 sport3 zzz sport4"]
    with toolkit.pipeline(model=cascade_bundle.path) as classify:
        assert {own["stage"] for own in classify(unfamiliar)} == {"model"}


def test_run_says_which_stage_answered(cli, cascade_bundle, predictions, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    output = tmp_path / "out.csv"
    done = cli("run", cascade_bundle.path, tmp_path / "texts.txt", "--output", output, "--json")
    expected = [own[0]["stage"] for own in predictions]
    assert [own["stage"] for own in done.json["predictions"]] == expected
    assert [row["stage"] for row in csv.DictReader(output.read_text().splitlines())] == expected


def with_bound(bundle, folder, bound):
    settings = {"goal": "latency", "backend": "onnxruntime", "machine": "", "machine_kind": ""}
    tuning = Tuning(**settings, threads=1, instances=1, batch=1, is_widest=False, max_changed=bound)
    bundle.copy_files(folder)
    write_info(folder, bundle.info.model_copy(update={"tuning": tuning}))
    return folder


def test_eval_audits_the_early_answers(cli, topic_project, topic_bundle, tmp_path):
    careless = topics.with_exit(topic_bundle, topic_bundle, threshold=0.5, max_novelty=1e9)
    data, some_texts = tmp_path / "law.txt", topics.texts(300, seed=7, topics=(0, 1, 2, 3))
    data.write_text("\n".join(some_texts))
    done = cli("eval", with_bound(careless, tmp_path / "bound", 0.1), "--data", data, "--json")
    (row,) = done.json["rows"]
    with toolkit.load(careless.path) as model:
        ours = model.infer(inputs := topics.encode(some_texts))["logits"].argmax(axis=1)
    disagreements = int((ours != tiny.bare_run(topic_project.model, inputs).argmax(axis=1)).sum())
    assert [(own["name"], own["share"]) for own in row["stages"]] == [("exit", 1), ("model", 0)]
    assert row["audit"]["disagreements"] == disagreements > 3
    assert row["audit"]["is_past_bound"]
    assert "past its bound" in done.err


def test_bench_times_the_data_or_else_the_worst_case(cascade_bundle, predictions, tmp_path):
    (data := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    (row,) = toolkit.bench(cascade_bundle.path, data=data, duration=0.05).rows
    early = np.mean([own[0]["stage"] == "exit" for own in predictions])
    assert [stage.share for stage in row.stages] == pytest.approx([early, 1 - early])
    assert (row.timed_on, row.seq_len) == (f"{tmp_path.name}/texts.txt", None)
    assert min(row.samples_ms) < row.latency_ms.mean < max(row.samples_ms)
    without = toolkit.bench(cascade_bundle.path, duration=0.05)
    assert without.rows[0].timed_on == "the worst case"
    assert any("worst case" in warning for warning in without.warnings)


def test_the_worst_case_answers_nothing_early(cascade_bundle, tmp_path):
    cascade_bundle.copy_files(tmp_path)
    write_info(tmp_path, cascade_bundle.worst_case().info)
    with toolkit.pipeline(model=tmp_path) as classify:
        assert {own["stage"] for own in classify(TEXTS)} == {"model"}


@pytest.mark.parametrize("options", [{"output": "moved.zip"}, {"output": "old", "opset": 18}])
def test_it_can_be_moved_and_rewritten(cascade_bundle, predictions, tmp_path, options):
    moved = toolkit.get(cascade_bundle.path, **options | {"output": tmp_path / options["output"]})
    with toolkit.pipeline(model=moved.path) as classify:
        assert [own["stage"] for own in classify(TEXTS)] == [own[0]["stage"] for own in predictions]


def test_it_is_not_changed_further_and_is_only_made_by_tune(topic_bundle):
    in_float = topics.with_exit(topic_bundle, topic_bundle)
    assert in_float.info.variant == "cascade"
    with pytest.raises(InputError, match="is a cascade"):
        toolkit.get(in_float.path, variant="int8")
    with pytest.raises(InputError, match="toolkit tune"):
        toolkit.get(topic_bundle.path, variant="cascade")


def test_a_stage_without_its_component_is_damage(cascade_bundle, tmp_path):
    cascade_bundle.copy_files(tmp_path)
    info = cascade_bundle.info.model_dump(mode="json")
    del info["components"]["rest"]
    (tmp_path / "bundle.json").write_text(json.dumps(info))
    with pytest.raises(InputError, match="each stage of a cascade needs a component"):
        open_bundle(tmp_path)


@pytest.mark.parametrize(
    ("output", "is_probability"),
    [([[1.0, -2.0, 0.5]], False), ([[-1.5]], False), ([[0.2, 0.7, 0.1]], True), ([[0.9]], True)],
)
def test_each_form_of_output_becomes_logits_and_back(output, is_probability):
    given = np.array(output, np.float32)
    logits = to_logits(given, is_probability)
    assert logits.shape == (1, max(given.size, 2))
    assert from_logits(logits, given, is_probability) == pytest.approx(given)
