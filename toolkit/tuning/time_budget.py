"""Fitting the amount of work to the time budget and to this machine's speed."""

import math
import time
from dataclasses import replace

import numpy as np

from toolkit.backends import BACKENDS, Backend, Settings
from toolkit.backends.checks.loading import blaming_the_model, open_checked
from toolkit.benchmark.timing import repeat
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.execution.ready import run_job
from toolkit.hardware import Machine, default_threads
from toolkit.models.tuned import machine_kind
from toolkit.processors.runner import BatchRunner
from toolkit.results.statistics import samples_to_bound
from toolkit.tasks import task_of
from toolkit.tasks.common.retrieval import Retrieval
from toolkit.tuning.gate import Gate
from toolkit.tuning.resuming import cached
from toolkit.tuning.retrieval_data import with_fewer_queries, with_smaller_corpus
from toolkit.tuning.split import Parts

# The share of the budget that float may take to answer both parts.
_FLOAT_SHARE = 0.15
_MIN_PART = 32
# Queries and documents differ much in length, so more of them are timed.
_TIMED_TEXTS = 32
# Fitting at full effort suits a budget in which the machine can do this many float operations.
_FULL_EFFORT_FLOPS = 1.2e14
_MATRIX_SIDE = 1024


def fit_to_budget(
    bundle: Bundle, backend: Backend, parts: Parts, machine: Machine, budget: float, gate: Gate
) -> tuple[Parts, float]:
    """Return the parts cut down to suit the budget, and the seconds that float takes an input."""
    task = task_of(bundle).for_data(parts.search.examples)

    def measure() -> list[int]:
        few = task.model_inputs(parts.search.examples)
        few = (
            few.sample(_TIMED_TEXTS)
            if isinstance(task, Retrieval)
            else few.take(range(len(few))[:8])
        )
        job = (bundle, backend.name, default_threads(machine), few)
        return run_job("Sizing the work", backend, _measure_speeds, *job)

    # A resumed run must come to the same sizes, or it would find none of its trials.
    key = ["speed", bundle.checksum, parts.search.digest, machine_kind(machine)]
    (nanoseconds, flops), _ = cached(key, measure)
    size = max(int(_FLOAT_SHARE * budget * 1e9 / max(2 * nanoseconds, 1)), _MIN_PART)
    halvings = math.floor(math.log2(max(flops * budget, 1) / _FULL_EFFORT_FLOPS))
    calibration = replace(parts.calibration, effort=2.0 ** min(max(halvings, -4), 1))
    if isinstance(task, Retrieval):
        smaller = with_fewer_queries if task.task.reranks else with_smaller_corpus
        seconds = max(nanoseconds, 1) / 1e9
        return smaller(replace(parts, calibration=calibration), seconds, budget), seconds
    # With three times the fewest samples that a guarantee needs, four answers may change.
    unseen = max(size, 3 * samples_to_bound(gate.max_changed) if gate.max_changed else 0)
    cut = replace(
        parts, search=parts.search[:size], confirm=parts.confirm[:unseen], calibration=calibration
    )
    return cut, nanoseconds / 1e9


def _measure_speeds(bundle: Bundle, backend_name: str, threads: int, few: Examples) -> list[int]:
    """Measure the model's nanoseconds a sample, and the CPU's float operations a second."""
    square = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    flops = 2 * _MATRIX_SIDE**3 / min(repeat(lambda: square @ square, 0.1, 3)[0])
    session = open_checked(bundle, BACKENDS[backend_name], Settings(threads))
    with blaming_the_model(f"run {bundle.info.name} on {backend_name}"):
        task, runner = task_of(bundle), BatchRunner(bundle.info, session)
        task.answers(runner, few.take([0]))
        began = time.perf_counter_ns()
        task.answers(runner, few)
    return [(time.perf_counter_ns() - began) // len(few), int(flops)]
