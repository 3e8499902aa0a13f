"""How tune chooses among its candidates, on made-up timings and scores."""

from dataclasses import replace

import pytest

from toolkit.backends import BACKENDS
from toolkit.hardware import Layout, detect
from toolkit.hardware.contention import Contention
from toolkit.models.steps.quantize import int8_target
from toolkit.results.noise import Control, Noise
from toolkit.results.records import Percentiles, Score
from toolkit.results.statistics import Estimate
from toolkit.tuning.choice import _put_static_first, choose
from toolkit.tuning.gate import Gate
from toolkit.tuning.timing import Goal, Setting, Timing
from toolkit.tuning.trials import Trial

RUNTIME = BACKENDS["onnxruntime"]


def timing(trial, speed, p99=1.0, batch=1):
    setting = Setting(trial, RUNTIME, Layout(1, 1), batch)
    return Timing(setting, Percentiles(p99, p99, p99), speed, Estimate(speed, speed, speed))


class FakeMeasurements:
    """Stands in for timing and scoring. More pruning is faster; only some ratios are confirmed."""

    backends, gate = (RUNTIME,), Gate(1, False, 100)

    def __init__(self, confirmable):
        self.confirmable, self.checked = confirmable, []

    def time_trials(self, *_):
        pass

    explore = time_trials

    def timings_of(self, trial):
        return [timing(trial, 1 + (trial.prune or 0))]

    def confirm(self, trial, _):
        self.checked.append(trial.prune)
        return trial.prune in self.confirmable


def chosen(confirmable):
    trials = [Trial("float")] + [
        Trial("pruned", prune=n / 10, search=Score(100, 100 - n, 100, Estimate(n, 0, 9), 100 - n))
        for n in range(1, 8)
    ]
    trials[-1].refusal = "The search refused it."
    measurements = FakeMeasurements(confirmable)
    best = choose(trials, measurements, measurements, Goal("latency", None))
    return best.setting.trial.prune, measurements.checked


def test_the_fastest_that_is_confirmed_wins():
    assert chosen(confirmable={0.7, 0.5, 0.4}) == (0.5, [0.6, 0.5])


@pytest.mark.parametrize(("speed", "winner"), [(2.06, None), (2.3, "decoder shorter by 1")])
def test_a_further_loss_must_buy_some_speed(speed, winner):
    whole, short = (
        Trial("int8", "plain", None, title, search=Score(99, 40, 40, Estimate(0, 0, 0), agreement))
        for title, agreement in ((None, 95), ("decoder shorter by 1", 85))
    )
    measurements, speeds = FakeMeasurements({None}), {whole: 2, short: speed}
    measurements.timings_of = lambda trial: [timing(trial, speeds.get(trial, 1))]
    best = choose([Trial("float"), whole, short], measurements, measurements, Goal("latency", None))
    assert (best.setting.trial.variant, best.setting.trial.positions) == ("int8", winner)


def test_the_safest_candidate_is_checked_last_and_then_float_wins():
    assert chosen(confirmable=set()) == (None, [0.6, 0.5, 0.4, 0.1])


@pytest.mark.parametrize(
    ("expected_drops", "highest", "winner"),
    [
        # The fastest has no margin, so the next is preferred.
        ((0.5, 0.7, 0.95), 2.0, 0.2),
        # The data confirms the fastest, which then needs none.
        ((0.5, 0.7, 0.95), 1.0, 0.3),
        # None has a margin, and the one that loses least is still better than float.
        ((0.9, 0.85, 0.95), 2.0, 0.2),
    ],
)
def test_a_margin_is_preferred_where_the_data_cannot_confirm(expected_drops, highest, winner):
    trials = [Trial("float")]
    for number, drop in enumerate(expected_drops, 1):
        found = Score(400, 100 - drop, 100, Estimate(drop, 0, highest), 100 - drop)
        trials.append(Trial("pruned", prune=number / 10, search=found, pooled=found))
    measurements = FakeMeasurements(confirmable={0.1, 0.2, 0.3})
    best = choose(trials, measurements, measurements, Goal("latency", None))
    assert best.setting.trial.prune == winner
    assert ("margin" in str(trials[-1].refusal)) == (winner != 0.3)


def test_a_last_stage_that_fails_takes_its_other_cascades_with_it():
    fine, poor = (Score(400, 90, 91, Estimate(d, -1, 3), a) for d, a in ((0, 99), (2, 95)))
    trials = [Trial("float")] + [
        Trial("pruned", prune=prune, cascade=number, search=fine, pooled=found)
        for number, (prune, found) in enumerate([(0.3, fine), *[(0.6, poor)] * 4], 1)
    ]
    measurements = FakeMeasurements(confirmable={0.3})
    best = choose(trials, measurements, measurements, Goal("latency", None))
    assert (best.setting.trial.prune, measurements.checked) == (0.3, [0.6, 0.3])


def test_the_most_work_within_the_limit_or_else_the_nearest_to_it():
    timings = [timing(None, 1, 10), timing(None, 2, 20, batch=4), timing(None, 3, 40, batch=16)]
    found = [Goal("throughput", limit).best(timings).setting.batch for limit in (None, 25, 5)]
    assert found == [16, 4, 1]


BUSY = Noise(Contention(50, 0, 0, is_busy=True))


@pytest.mark.parametrize(
    ("noise", "changes", "speed", "wins"),
    [
        (Noise(), {"layout": Layout(1, 2)}, 2.2, True),
        (BUSY, {"layout": Layout(1, 2)}, 9.0, False),
        (BUSY, {"batch": 2}, 2.2, True),
        (BUSY, {"backend": BACKENDS["openvino"]}, 3.5, False),
        (BUSY, {"backend": BACKENDS["openvino"]}, 5.0, True),
        (Noise(control=Control(0.8, 0.7, 0.9)), {"batch": 2}, 2.2, False),
    ],
)
def test_another_setting_must_lead_by_more_than_the_noise(noise, changes, speed, wins):
    first, other = timing(None, 2), timing(None, speed)
    other = replace(other, setting=replace(other.setting, **changes), noise=noise)
    assert (Goal("latency", None).best([first, other]) is other) == wins


@pytest.mark.parametrize(("low", "variant"), [(0.9, "float"), (1.1, "int8")])
def test_float_is_chosen_unless_int8_is_surely_faster(low, variant):
    base, int8 = Trial("float"), Trial("int8", search=Score(100, 100, 100, Estimate(0, 0, 1), 100))
    measurements = FakeMeasurements(confirmable={None})
    timings = {base: timing(base, 1), int8: replace(timing(int8, 1), speedup=Estimate(1.3, low, 2))}
    measurements.timings_of = lambda trial: [timings[trial]]
    best = choose([base, int8], measurements, measurements, Goal("latency", None))
    assert best.setting.trial.variant == variant


def test_weights_are_8_bits_only_if_both_cpus_can_sum_them():
    old, new = detect("zen3"), detect("zen4")
    pairs = [(old, new), (new, old), (new, new)]
    assert [int8_target(pair).suits(old.features) for pair in pairs] == [True, True, False]


@pytest.mark.parametrize(("highest", "first"), [(2.1, "static"), (1.95, "plain")])
def test_static_int8_wins_a_tie_with_scales_for_each_row(highest, first):
    ranked = [plain := Trial("int8", "plain"), static := Trial("int8", "static")]
    close = replace(timing(static, 1.9), speedup=Estimate(1.9, 1.8, highest))
    _put_static_first(ranked, {plain: timing(plain, 2), static: close})
    assert ranked[0].method == first
