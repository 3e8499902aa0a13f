import json

import numpy as np
import pytest
from scipy import stats

import toolkit
from tests import tiny
from toolkit.errors import InputError
from toolkit.results.statistics import unpaired_ratio

STEADY, NOISY = [1, 1.01, 0.99, 1] * 2, [1, 1.6, 0.6, 1] * 2


@pytest.fixture(scope="module")
def timed(colour_bundle):
    return json.dumps(
        {"schema": 1, **toolkit.bench(colour_bundle.path, variant="float", duration=0.1).to_json()}
    )


@pytest.fixture
def write(timed, tmp_path):
    def own(name, rates, machine=None, **changes):
        document = json.loads(timed)
        document["rows"][0] |= {
            "round_throughputs": list(rates),
            "throughput": np.mean(rates),
            # What the real run saw depends on what else the machine was doing.
            "contention": None,
            **changes,
        }
        document["machine"] |= machine or {}
        (tmp_path / name).write_text(json.dumps(document))
        return tmp_path / name

    return own


@pytest.mark.parametrize(
    ("rates", "slowdown", "regressed"),
    [(STEADY, 1.3, True), (STEADY, 1.04, False), (STEADY, 0.5, False), (NOISY, 1.2, False)],
)
def test_only_a_slowdown_that_the_samples_support_fails(cli, write, rates, slowdown, regressed):
    ran = cli(
        "compare", write("a.json", rates), write("b.json", np.array(rates) / slowdown), "--json"
    )
    found = json.loads(ran.out)
    assert (ran.code, found["regressed"], found["warnings"]) == (int(regressed), regressed, [])
    assert found["rows"][0]["slowdown"]["value"] == pytest.approx(100 * (slowdown - 1))


BUSY = {"other_processes_percent": 45, "stolen_percent": 5, "throttled_percent": 0, "is_busy": True}


@pytest.mark.parametrize(
    ("noise", "slowdown", "regressed"),
    [
        ({"contention": BUSY}, 1.9, False),
        ({"contention": BUSY}, 3, True),
        ({"control": {"value": 1.4, "low": 1.3, "high": 1.5}}, 1.3, False),
        ({"control": {"value": 1.4, "low": 1.3, "high": 1.5}}, 2, True),
    ],
)
def test_a_slowdown_must_exceed_the_noise_that_was_seen(write, noise, slowdown, regressed):
    quiet = write("a.json", STEADY, threads=1)
    noisy = write("b.json", np.array(STEADY) / slowdown, threads=1, **noise)
    worse, better = toolkit.compare(quiet, noisy), toolkit.compare(noisy, quiet)
    assert (worse.regressed, better.rows[0].slowdown.high < 0) == (regressed, regressed)
    assert (worse.rows[0].note is None) == regressed
    assert ["b.json" in warning for warning in worse.warnings] == [True]


def test_a_report_warns_of_the_load_in_every_form_of_text(write, tmp_path):
    for suffix in (".md", ".html", ".csv"):
        for load, is_warned in ((BUSY, True), (None, False)):
            toolkit.write_report(write("a.json", STEADY, contention=load), tmp_path / f"r{suffix}")
            assert ("processes took 45%" in (tmp_path / f"r{suffix}").read_text()) == is_warned


def test_the_interval_is_welchs_at_its_widest():
    ours, theirs = np.random.default_rng(0).lognormal(0, [[0.1], [0.2]], (2, 12))
    wanted = np.exp(
        stats.ttest_ind(np.log(ours), np.log(theirs), equal_var=False).confidence_interval()
    )
    found = unpaired_ratio(ours, theirs)
    assert wanted[0] * 0.98 < found.low <= wanted[0] and wanted[1] <= found.high < wanted[1] * 1.02


def test_other_machines_warn_and_a_new_failure_fails(cli, write):
    old = write("a.json", STEADY)
    ran = cli("compare", old, write("b.json", STEADY, {"model_name": "Another CPU"}, threads=7))
    assert (ran.code, "Machines differ" in ran.err, " ok " in ran.out) == (0, True, True)
    assert toolkit.compare(old, write("c.json", STEADY, error="It crashed.")).regressed
    with pytest.raises(InputError, match="no row in common"):
        toolkit.compare(old, write("d.json", STEADY, batch=64))


@pytest.mark.slow
def test_accuracy_is_paired_from_results_and_from_bundles(colours, colour_bundle, tmp_path):
    model = tiny.colour_net()
    head = next(own for own in model.graph.initializer if own.name == "head")
    head.CopyFrom(
        tiny.numpy_helper.from_array(np.eye(8, 3, dtype=np.float32)[:, ::-1].copy(), "head")
    )
    worse = toolkit.get(
        tiny.save(model, tmp_path / "worse.onnx"), variant="float", **colours.description
    )
    old, new = (toolkit.evaluate(own, colours.data) for own in (colour_bundle.path, worse))
    (row,) = toolkit.compare(old, new).rows
    assert (row.regressed, row.drop.value) == (True, old.rows[0].value - new.rows[0].value)
    assert not toolkit.compare(new, old).regressed
    speed, accuracy = toolkit.compare(
        colour_bundle.path, worse, data=colours.data, duration=0.2
    ).rows
    assert (accuracy.drop, speed.slowdown.low < speed.slowdown.high) == (row.drop, True)
