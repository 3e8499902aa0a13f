"""Load and noise, from recorded counters and rates."""

from dataclasses import replace

import pytest

from toolkit.backends import BACKENDS
from toolkit.benchmark.rounds import Candidate, Measurement
from toolkit.benchmark.speedups import speedup_over, winner_among
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.hardware import Layout
from toolkit.hardware.contention import Contention, ContentionMeter
from toolkit.hardware.counters import Counters, CpuTime, parse_proc_stat
from toolkit.results.noise import Control, Noise


def measured(own, busy, stolen=0, throttled=0, parent=0, seconds=10, threads=None):
    """One turn. `own` has each instance's CPU time, and `busy` each CPU's."""
    idle = Counters(0, 0, 0, tuple(CpuTime(cpu, 0, 0) for cpu in range(len(busy))))
    cpus = tuple(CpuTime(cpu, used, stolen) for cpu, used in enumerate(busy))
    meter = ContentionMeter()
    after = [Counters(seconds, used, throttled, cpus) for used in own]
    meter.add([idle] * len(own), after, parent, threads)
    return meter.result()


def test_proc_stat_keeps_the_numbers_of_cpus_and_counts_guests_once():
    text = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 100 10 20 900 50 5 15 30 70 0\ncpu2 0 0 0 1 0 0 0 0 0 0"
    assert parse_proc_stat(text, 100) == [CpuTime(0, 1.5, 0.3), CpuTime(2, 0, 0)]


def test_our_own_processes_are_not_load():
    assert measured([9, 8], [10, 10], parent=3) == Contention(0, 0, 0, is_busy=False)
    assert measured([9, 8], [10, 10]) == Contention(15, 0, 0, is_busy=True)


def test_stolen_and_throttled_time_are_named_with_their_figures():
    found = measured([5, 5], [5, 5], stolen=2, throttled=6)
    assert found == Contention(0, 20, 30, is_busy=True)
    warning = Noise(found).warning()
    assert "20% of the CPU time (stolen time)" in warning
    assert "throttled it for 30%" in warning
    assert "other processes" not in warning


def test_one_tick_in_a_short_turn_is_not_load():
    assert not measured([0.02], [0.03], seconds=0.03).is_busy


def test_unpinned_threads_compete_only_when_the_spare_cpus_are_taken():
    assert not measured([10], [10, 10, 10, 0], threads=1).is_busy
    assert measured([5], [10, 10, 10, 10], threads=1).other_processes_percent == 50


def test_a_system_without_counters_records_nothing():
    assert measured([1], []) is None


BUSY = Noise(Contention(50, 0, 0, is_busy=True))


@pytest.mark.parametrize(
    ("noise", "changes", "winner"),
    [
        (Noise(control=Control(1.01, 0.98, 1.04)), {"batch": 2}, 1),
        (Noise(control=Control(1.9, 1.8, 2.0)), {"batch": 2}, None),
        (Noise(control=Control(0.52, 0.5, 0.54)), {"batch": 2}, None),
        (Noise(control=Control(1.0, 0.5, 2.0)), {"batch": 2}, None),
        (Noise(), {"layout": Layout(1, 1)}, 1),
        (BUSY, {"layout": Layout(1, 1)}, None),
        (BUSY, {"backend": BACKENDS["openvino"]}, None),
        (BUSY, {"batch": 2}, 1),
        (Noise(), {}, None),
    ],
)
def test_a_lead_that_noise_can_explain_wins_nothing(colour_bundle, noise, changes, winner):
    backend = BACKENDS["onnxruntime"]
    with open_executor(RuntimeSpec()) as runner:
        first = Candidate(
            "", colour_bundle, backend, runner.launcher(backend), Layout(1, 2), 1, None
        )
    slow = Measurement(first, rates=[100, 101, 99, 100] * 2, latencies=[0.01])
    fast = Measurement(replace(first, **changes), rates=[197] * 8, latencies=[0.005])
    assert winner_among({0: slow, 1: fast}, noise) == winner


@pytest.mark.parametrize(
    ("noise", "seconds", "is_faster"), [(BUSY, 1, False), (BUSY, 0.5, True), (Noise(), 1, True)]
)
def test_under_load_a_lead_must_show_in_the_median_call(
    colour_bundle, text_bundle, noise, seconds, is_faster
):
    backend = BACKENDS["onnxruntime"]
    with open_executor(RuntimeSpec()) as runner:
        first = Candidate(
            "", colour_bundle, backend, runner.launcher(backend), Layout(1, 2), 1, None
        )
    stalled = Measurement(first, rates=[0.25] * 8, latencies=[1, 1, 10] * 8)
    other = Measurement(replace(first, bundle=text_bundle), rates=[1 / seconds] * 8)
    other.latencies = [seconds] * 8
    found = speedup_over(other, stalled, noise)
    assert (found.value, found.low > 1) == (pytest.approx(4 / seconds), is_faster)
