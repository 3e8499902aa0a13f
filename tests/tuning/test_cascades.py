"""Whole runs of tune that try students and cascades, with scripted timings."""

import numpy as np
import pytest
from scipy.stats import beta

import toolkit
from tests import tiny, topics
from tests.inline_jobs import inline_jobs  # noqa: F401
from tests.tuning.timings import (
    AMPLE_BUDGET,
    run_in_this_process,
    scripted_timings,
    without_training,
)
from toolkit.bundle import open_bundle
from toolkit.errors import InputError
from toolkit.tuning.search import Search

USUAL = {"backend": "onnxruntime", "budget": AMPLE_BUDGET}


@pytest.fixture(autouse=True)
def _without_pruning(monkeypatch):
    monkeypatch.setattr(Search, "try_pruning", lambda *_, **__: None)


def tune(project, **options):
    calibration = project.model.with_name("unlabelled.txt")
    options = {"calibration": calibration, **USUAL, **project.description, **options}
    return toolkit.tune(project.model, options.pop("data", project.data), **options)


@pytest.mark.slow
def test_the_guarantee_counts_the_changes_on_rows_that_nothing_else_saw(topic_project, tmp_path):
    calibration = ["--calibration", topic_project.model.with_name("unlabelled.txt")]
    arguments = [topic_project.model, *topic_project.flags, "--data", topic_project.data]
    usual = ["--backend", "onnxruntime", "--budget", "1h", "--output", tmp_path / "out", "--json"]
    with scripted_timings(also_run=True), without_training():
        tuned = run_in_this_process(
            "tune", *arguments, *calibration, *usual, "--max-changed", 4
        ).json
    chosen, guarantee = tuned["chosen"], tuned["guarantee"]
    assert [stage["name"] for stage in chosen["stages"]][-1] == "model"
    assert sum(stage["share"] for stage in chosen["stages"]) == pytest.approx(1)
    assert chosen["stages"][0]["share"] > 0.5
    assert chosen["stages"][0]["threshold"] >= 0.5

    lines = topic_project.data.read_text().splitlines()
    inputs = topics.encode([lines[row] for row in tuned["split"]["confirm"]])
    with toolkit.load(tmp_path / "out") as model:
        ours = model.infer(inputs)["logits"].argmax(axis=1)
    changed = int(np.sum(ours != tiny.bare_run(topic_project.model, inputs).argmax(axis=1)))
    upper = pytest.approx(100 * beta.ppf(0.95, changed + 1, 400 - changed))
    expected = {"max_changed": 4, "confidence": 0.95, "samples": 400, "changed": changed}
    assert guarantee == expected | {"upper": upper}
    assert guarantee["upper"] <= 4

    info = open_bundle(tmp_path / "out").info
    assert info.tuning.max_changed == 4
    assert all(stage.classes == (0, 1, 2) for stage in info.cascade.stages)
    assert any("too few samples of 1 of the classes" in note for note in tuned["notes"])


@pytest.mark.slow
def test_cascades_can_be_left_out_and_little_data_is_named(topic_project, tmp_path):
    (few := tmp_path / "few.txt").write_text("\n".join(topics.texts(300, seed=3)))
    with scripted_timings():
        with without_training():
            single = tune(topic_project, max_drop=3, cascade=False)
        untrained = tune(topic_project, max_drop=3, calibration=few)
    assert not any(row.stages for result in (single, untrained) for row in result.candidates)
    assert single.chosen.variant == untrained.chosen.variant == "int8"
    assert any("too little data to train on: 300" in note for note in untrained.notes)


def test_too_few_rows_for_a_guarantee_are_named_with_the_number_needed(topic_project):
    with pytest.raises(InputError, match=r"needs 598 unseen samples.* leave 400.* 1,196 different"):
        tune(topic_project, max_changed=0.5)
    with pytest.raises(InputError, match="--max-changed cannot be 0"):
        tune(topic_project, max_changed=0)


def test_answers_that_always_differ_have_no_guarantee(topic_project):
    with pytest.raises(InputError, match="gives values outputs"):
        tune(topic_project, max_changed=5, output_kinds={"logits": "values"})


@pytest.mark.slow
def test_photos_are_answered_at_fewer_pixels_first(colours, tmp_path):
    for index in range(240):
        tiny.write_photo(tmp_path / "photos" / f"{index}.png", tiny.COLOURS[index % 3], 100 + index)
    with scripted_timings(), without_training():
        tuned = toolkit.tune(colours.model, tmp_path / "photos", **USUAL, **colours.description)
    assert tuned.chosen.stages[0].name.endswith("-pixels")
    with toolkit.pipeline(model=tuned.path) as classify:
        found = classify([str(path) for path in sorted(colours.data.glob("green/*"))], top_k=1)
        noise = classify(np.random.default_rng(0).integers(0, 2, (16, 16, 3), np.uint8) * 255)
    assert {own["label"] for (own,) in found} == {"green"}
    assert tuned.chosen.stages[0].name in {own["stage"] for (own,) in found}
    assert noise[0]["stage"] == "model"


@pytest.mark.usefixtures("in_torch")
def test_a_zero_shot_student_answers_all_its_labels_at_once(topic_project, tmp_path):
    model = tiny.save(topics.entailment_network(), tmp_path / "entails.onnx")
    (tmp_path / "labels.txt").write_text("contradiction\nentailment")
    description = {**topic_project.description, "labels": tmp_path / "labels.txt"}
    description["task"], labels = "zero-shot-classification", ["sport", "food", "travel"]
    calibration = topic_project.model.with_name("unlabelled.txt")
    options = {"task_options": {"candidate_labels": labels}, "calibration": calibration}
    with scripted_timings(also_run=True), topics.with_few_variations():
        tuned = toolkit.tune(
            model, topic_project.data, max_drop=3, **options, **USUAL, **description
        )
    some_texts = topics.texts(200, seed=4)
    with (
        toolkit.pipeline(model=tuned.path) as ours,
        toolkit.pipeline(model=model, **description) as theirs,
    ):
        found, expected = (own(some_texts, labels[::-1]) for own in (ours, theirs))
        with pytest.warns(UserWarning, match="made for other labels"):
            assert ours(some_texts[0], ["law", "food"])["stage"] == "model"
    assert np.mean([own["stage"] != "model" for own in found]) > 0.6
    pairs = list(zip(found, expected, strict=True))
    assert np.mean([a["labels"][0] == b["labels"][0] for a, b in pairs]) > 0.94
    assert np.mean([abs(a["scores"][0] - b["scores"][0]) for a, b in pairs]) < 0.05
