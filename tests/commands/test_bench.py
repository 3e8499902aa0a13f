import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import toolkit
from tests import tiny
from tests.marks import linux, two_cores
from toolkit.benchmark import rounds
from toolkit.errors import InputError

QUICK = {"duration": 0.08}


def test_float_and_int8_are_timed_and_figures_follow_from_the_samples(words):
    result = toolkit.bench(words.model, **QUICK)
    first, second = result.rows
    assert [(row.variant, row.seq_len) for row in result.rows] == [("float", 128), ("int8", 128)]
    assert vars(first.speedup) == {"value": 1, "low": 1, "high": 1}
    ratios = np.divide(second.round_throughputs, first.round_throughputs)
    assert second.speedup.value == pytest.approx(np.exp(np.log(ratios).mean()))
    assert second.speedup.low < second.speedup.value < second.speedup.high
    assert second.latency_ms.p50 == pytest.approx(np.median(second.samples_ms), rel=0.01)
    assert second.latency_ms.p50 <= second.latency_ms.p90 <= second.latency_ms.p99
    assert second.load_seconds > 0
    assert second.build["onnxruntime"] == tiny.onnxruntime.__version__


def test_peak_memory_is_the_candidates_own(words):
    ballast = np.ones(600_000_000, np.uint8)
    (row,) = toolkit.bench(words.model, variant="float", **QUICK).rows
    assert 20e6 < row.peak_rss_bytes < ballast.nbytes / 2


def test_a_sweep_compares_rows_of_one_shape(words):
    rows = toolkit.bench(words.model, batch=[1, 4], seq_len=[8, 16], **QUICK).rows
    assert [(r.seq_len, r.batch, r.variant) for r in rows] == [
        (length, batch, variant)
        for length in (8, 16)
        for batch in (1, 4)
        for variant in ("float", "int8")
    ]
    assert [row.speedup.value == 1 for row in rows] == [True, False] * 4


@linux
@two_cores
def test_rounds_interleave_on_pinned_processes_while_the_others_sleep(words, monkeypatch):
    turns, seen, busy, real = [], {}, [], rounds._take_turn

    def watch(measurement, seconds, timeout):
        own, layout = id(measurement), measurement.candidate.layout
        seen[own] = [worker._process.pid for worker in measurement.workers]
        for pid, cpus in zip(seen[own], layout.cpus, strict=True):
            for thread in psutil.Process(pid).threads():
                assert os.sched_getaffinity(thread.id) == set(cpus)
        others = [psutil.Process(p) for key, pids in seen.items() if key != own for p in pids]
        before = sum(sum(other.cpu_times()[:2]) for other in others)
        real(measurement, seconds, timeout)
        busy.append(sum(sum(other.cpu_times()[:2]) for other in others) - before)
        turns.append(own)

    monkeypatch.setattr(rounds, "_take_turn", watch)
    rows = toolkit.bench(words.model, variant="float", threads=1, instances=[1, 2], **QUICK).rows
    assert [(row.instances, row.error) for row in rows] == [(1, None), (2, None)]
    assert len(set(rows[1].cpus)) == 2
    # Each round has both rows and the control.
    assert [len(set(turns[index : index + 3])) for index in range(0, 24, 3)] == [3] * 8
    assert sum(busy) < 0.03
    assert not any(psutil.pid_exists(pid) for pids in seen.values() for pid in pids)


@pytest.mark.parametrize(
    ("sent", "message"),
    [(signal.SIGSEGV, "crashed"), (signal.SIGKILL, "killed"), (signal.SIGSTOP, "no answer")],
)
def test_a_crash_or_a_hang_is_one_failed_row(words, monkeypatch, sent, message):
    real = rounds._take_turn

    def sabotage(measurement, seconds, timeout):
        if measurement.candidate.bundle.info.variant == "float" and len(measurement.rates) == 3:
            os.kill(measurement.workers[0]._process.pid, sent)
            timeout = 1
        real(measurement, seconds, timeout)

    monkeypatch.setattr(rounds, "_take_turn", sabotage)
    failed, sound = toolkit.bench(words.model, **QUICK).rows
    assert message in failed.error
    assert (failed.latency_ms, failed.speedup, failed.throughput) == (None, None, None)
    assert sound.error is None
    assert len(sound.round_throughputs) == 8


@linux
def test_a_busy_process_on_the_timed_cpu_is_noticed(words, caplog):
    cpu = min(os.sched_getaffinity(0))
    toolkit.get(words.model, variant="float")
    spin = "import time\nend = time.time() + 600\nwhile time.time() < end: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as busy:
        try:
            os.sched_setaffinity(busy.pid, [cpu])
            result = toolkit.bench(words.model, variant="float", cpuset=str(cpu), duration=1)
        finally:
            busy.kill()
    document = result.to_json()
    assert document["contention"]["is_busy"]
    assert document["contention"]["other_processes_percent"] > 10
    assert document["rows"][0]["contention"] == document["contention"]
    (warning,) = result.warnings
    assert "other processes took" in warning
    assert warning in caplog.text


def test_a_model_never_beats_itself_whatever_the_clock_says(words, monkeypatch):
    def rigged(measurement, seconds, timeout):
        # The second row is twice as fast as the first, and the control is level with the first.
        speed = 2.0 if measurement is started[1] else 1.0
        measurement.latencies.append(1 / speed)
        measurement.rates.append(speed)

    started = []
    monkeypatch.setattr(rounds, "_start", lambda measurement, *_, **__: started.append(measurement))
    monkeypatch.setattr(rounds, "_take_turn", rigged)
    result = toolkit.bench([words.model, words.model], variant="float", **QUICK)
    assert (len(started), len(result.rows), result.control.value) == (3, 2, 1)
    assert (result.winner, result.rows[1].speedup.value, result.rows[1].speedup.low) == (None, 2, 1)
    started.clear()
    assert toolkit.bench(words.model, **QUICK).winner == 1


def test_what_cannot_run_is_a_row_with_the_reason(tmp_path):
    path = tiny.save(tiny.colour_net(batch=1), tmp_path / "single.onnx")
    rows = toolkit.bench(path, batch=[1, 2], threads=[1, 9999], **QUICK).rows
    assert [row.variant for row in rows] == ["float"] * 4
    assert rows[0].error is None
    assert "9999" in rows[1].error.replace(",", "")
    assert "1x3x16x16" in rows[2].error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch cannot be 0"),
        ({"duration": 0}, "above zero"),
        ({"variant": "itn8"}, "Did you mean 'int8'"),
        ({"variant": "int4"}, "only for language models"),
        ({"backend": "onnx-runtime"}, "Did you mean 'onnxruntime'"),
        ({"backend": "torch"}, "cannot be turned into torch"),
        ({"seq_len": 8}, "takes no tokens"),
        ({"batch": range(1, 999)}, "256 rows"),
    ],
)
def test_bad_options(colours, options, message):
    with pytest.raises(InputError, match=message):
        toolkit.bench(colours.model, **options)
