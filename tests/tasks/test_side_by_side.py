"""Running an engine's batches side by side."""

import threading
from itertools import count
from types import SimpleNamespace

import pytest

from toolkit.tasks.generation.side_by_side import run_batches


def engine_with(cores):
    return SimpleNamespace(parallel_calls=cores, side_by_side=lambda: "narrow")


def test_batches_run_at_once_and_come_back_in_order():
    together = threading.Barrier(3, timeout=30)

    def run(session, batch):
        together.wait()
        return session, -batch

    found = list(run_batches(engine_with(3), run, range(12)))
    assert found == [(batch, ("narrow", -batch)) for batch in range(12)]


@pytest.mark.parametrize(("cores", "batches"), [(1, 5), (2, 1), (64, 15)])
def test_too_few_batches_get_all_the_threads_in_turn(cores, batches):
    engine = engine_with(cores)
    found = run_batches(engine, lambda session, _: session, range(batches))
    assert [session for _, session in found] == [engine] * batches


def test_a_long_recording_is_not_read_far_ahead():
    endless = count()
    results = run_batches(engine_with(2), lambda _, batch: batch, endless)
    assert next(results) == (0, 0)
    results.close()
    assert next(endless) == 5
