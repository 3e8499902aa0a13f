"""With a short budget, tune starts from the variants that are in the store."""

import logging

import toolkit
from toolkit.bundle import Bundle
from toolkit.data import Columns
from toolkit.hardware import detect
from toolkit.runners.deadline import OutOfTime
from toolkit.tasks import task_of
from toolkit.tuning.search import Search
from toolkit.tuning.split import split
from toolkit.tuning.stored import stored_trials
from toolkit.zoo.stored_variants import record_calibration


def test_a_stored_variant_is_gated_even_if_the_search_gets_nowhere(twins, home, monkeypatch):
    def out_of_time(_):
        raise OutOfTime

    int8 = toolkit.get(twins.model, variant="int8", **twins.description).bundle
    monkeypatch.setattr(Search, "run", out_of_time)
    result = toolkit.tune(
        twins.model, twins.data, backend="onnxruntime", budget=280, **twins.description
    )
    rows = [row for row in result.candidates if row.variant == "int8"]
    assert {(row.name, row.bundle_checksum) for row in rows} == {("int8 stored", int8.checksum)}
    assert rows[0].search.samples == len(result.split.search)
    assert rows[0].control is not None
    assert result.chosen.variant == "float" or result.chosen.confirmed


def test_only_variants_that_the_data_can_confirm_are_offered(colours, home, caplog):
    caplog.set_level(logging.INFO)
    base = toolkit.get(colours.model, variant="float", **colours.description).bundle
    int8 = toolkit.get(base.path, variant="int8", calibration=colours.data).bundle
    parts = split(base, task_of(base).read(colours.data, Columns()), None, Columns(), 0)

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
