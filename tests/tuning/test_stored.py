"""With a short budget, tune starts from the variants that are in the store."""

import logging

import numpy as np
import pytest

import toolkit
from tests.published import normal, saved
from tests.tuning.timings import scripted_timings
from toolkit.bundle import Bundle
from toolkit.data import Columns
from toolkit.execution.deadline import OutOfTime
from toolkit.hardware import detect
from toolkit.models.stored_variants import calibration_samples, record_calibration
from toolkit.tasks import task_of
from toolkit.tuning.search import Search
from toolkit.tuning.split import split
from toolkit.tuning.stored import SHORT_BUDGET, stored_trials


def test_a_stored_variant_is_gated_even_if_the_search_gets_nowhere(twins, home, monkeypatch):
    def out_of_time(_):
        raise OutOfTime

    int8 = toolkit.get(twins.model, variant="int8", **twins.description).bundle
    monkeypatch.setattr(Search, "try_cheap_recipes", out_of_time)
    options = {"backend": "onnxruntime", "budget": SHORT_BUDGET - 1, "max_drop": 3}
    with scripted_timings():
        result = toolkit.tune(twins.model, twins.data, **options, **twins.description)
    rows = [row for row in result.candidates if row.variant == "int8"]
    assert {(row.name, row.bundle_checksum) for row in rows} == {("int8 stored", int8.checksum)}
    assert rows[0].search.samples == len(result.split.search)
    assert result.chosen.name == "int8 stored"
    assert result.chosen.confirmed.samples == len(result.split.confirm)


def test_only_variants_that_the_data_can_confirm_are_offered(colours, home, caplog):
    caplog.set_level(logging.INFO)
    base = toolkit.get(colours.model, variant="float", **colours.description).bundle
    int8 = toolkit.get(base.path, variant="int8", calibration=colours.data).bundle
    parts = split(base, task_of(base).read(colours.data, Columns()), None, 0)

    def offered(model=base):
        return [make().checksum for _, make in stored_trials(model, parts, [detect()], 1)]

    for record in home.glob("evidence/*.calibration.json"):
        record.unlink()
    assert offered() == []
    assert "not on record" in caplog.text
    record_calibration(int8, parts.search.digests)
    assert offered() == [int8.checksum]
    assert offered(Bundle(base.path, base.info.model_copy(update={"image": None}))) == []
    record_calibration(int8, parts.confirm.digests[:1])
    assert offered() == []
    assert "calibrated on samples that would confirm it" in caplog.text


@pytest.mark.parametrize("recipe", [None, "plain"])
def test_a_variant_that_get_calibrated_is_offered_on_other_data(tmp_path, home, recipe):
    text = "g (float[n, 3, 8, 8] x) => (float[n, 16, 6, 6] y) { y = Conv(x, w) }"
    base = toolkit.get(saved(tmp_path, text, w=normal(16, 3, 3, 3)), variant="float").bundle
    seen, other = tmp_path / "seen.npz", tmp_path / "other.npz"
    for seed, file in enumerate((seen, other)):
        np.savez(file, x=normal(40, 3, 8, 8, seed=seed))
    int8 = toolkit.get(base.path, variant="int8", calibration=seen, recipe=recipe).bundle
    for file, want in ((other, [int8.checksum]), (seen, [])):
        parts = split(base, task_of(base).read(file, Columns()), None, 0)
        assert [make().checksum for _, make in stored_trials(base, parts, [detect()], 1)] == want


def test_short_texts_are_on_record_singly_though_they_calibrate_in_pairs(words, tmp_path, home):
    (file := tmp_path / "short.txt").write_text("".join(f"good film {n}\n" for n in range(200)))
    int8 = toolkit.get(words.model, variant="int8", calibration=file, **words.description).bundle
    task = task_of(int8)
    assert calibration_samples(int8) == set(task.processor.digests(task.read(file, Columns())))
