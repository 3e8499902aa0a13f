"""The program of a Job, which times the candidates in its image and chooses for its node.

python -m toolkit.tuning.fleet.node PLAN
"""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from toolkit.backends import BACKENDS
from toolkit.benchmark.workload import Workload, read_calls
from toolkit.bundle import open_bundle
from toolkit.data import Examples
from toolkit.deploy.executors import RuntimeSpec, open_executor
from toolkit.errors import SystemFault, unexpected
from toolkit.execution.deadline import OutOfTime, seconds_left, within
from toolkit.execution.job_logs import pack
from toolkit.hardware import plan_layout
from toolkit.results.noise import Noise
from toolkit.results.records import Percentiles
from toolkit.results.statistics import Estimate
from toolkit.tuning.timing import Goal, Setting, Timer, Timing, inputs_folder
from toolkit.tuning.trials import Trial

# The folder of the inputs to time on, within the first candidate's Bundle.
INPUTS_FOLDER = "timed-inputs"


@dataclass(frozen=True)
class PlannedCandidate:
    # Its place among the finalists, and its Bundle's folder in the image.
    number: int
    folder: str
    backends: tuple[str, ...]
    cascade: int


@dataclass(frozen=True)
class NodePlan:
    """What a Job is to time. The first candidate, on its first backend, is the reference."""

    candidates: tuple[PlannedCandidate, ...]
    goal: Goal
    seconds: float
    sample_seconds: float
    times_whole_calls: bool


@dataclass(frozen=True)
class NodeTiming:
    number: int
    backend: str
    instances: int
    threads: int
    batch: int
    is_chosen: bool
    latency_ms: Percentiles | None
    throughput: float
    speedup: Estimate | None
    peak_rss_bytes: int | None
    error: str | None
    noise: Noise


@dataclass(frozen=True)
class NodeReport:
    """What a Job found. The same toolkit writes and reads it, and it is never stored."""

    machine: dict[str, Any]
    timings: tuple[NodeTiming, ...]


def time_candidates(plan: NodePlan) -> NodeReport:
    """Time the candidates. The working folder must be the one that holds the inputs."""
    trials = {}
    for candidate in plan.candidates:
        bundle = open_bundle(Path(candidate.folder))
        trials[Trial(bundle.info.variant, bundle=bundle, cascade=candidate.cascade)] = candidate
    base = next(iter(trials))
    assert base.bundle
    folder, batch = Path.cwd(), base.bundle.info.fixed_batch or 1
    calls = read_calls(inputs_folder(folder, batch, 0)) if plan.times_whole_calls else []
    # The inputs are written already, so the workload needs no examples.
    workload = Workload(Examples(folder, ()), plan.sample_seconds, calls=calls)
    with open_executor(RuntimeSpec()) as executor:
        layout = plan_layout(executor.machine)
        settings = [
            Setting(trial, BACKENDS[name], layout, batch)
            for trial, candidate in trials.items()
            for name in candidate.backends
        ]
        is_limited = plan.goal.max_p99_ms is not None
        timer = Timer(settings[0], executor, workload, folder, is_p99_limited=is_limited)
        with within(plan.seconds):
            chosen = fastest_setting(settings, timer, plan.goal)
        timings = (
            _reported(own, trials[own.setting.trial].number, own is chosen)
            for own in timer.timings.values()
        )
        return NodeReport(executor.machine.to_json(), tuple(timings))


def fastest_setting(settings: list[Setting], timer: Timer, goal: Goal) -> Timing:
    """Time the settings, and then other layouts and batches for the fastest candidate.

    A later setting must beat an earlier one by more than the noise.
    """
    with suppress(OutOfTime), within(0.6 * seconds_left()):
        timer.time(settings)
    if not (timed := [timer.timings[own] for own in settings if own in timer.timings]):
        raise SystemFault("The time ran out before anything was timed.", "Raise --budget.")
    leader = goal.best(timed).setting.trial
    with suppress(OutOfTime):
        timer.explore(leader, goal)
    return goal.best(timer.timings_of(leader))


def _reported(timing: Timing, number: int, is_chosen: bool) -> NodeTiming:
    figures = dict(vars(timing))
    setting = figures.pop("setting")
    instances, threads = setting.layout.shape
    name = setting.backend.name
    return NodeTiming(number, name, instances, threads, setting.batch, is_chosen, **figures)


def main() -> int:
    try:
        plan = TypeAdapter(NodePlan).validate_json(sys.argv[1])
        # The inputs name their photos by relative paths, and the workers start in this folder too.
        with suppress(FileNotFoundError):
            os.chdir(Path(plan.candidates[0].folder, INPUTS_FOLDER))
        report = TypeAdapter(NodeReport).dump_json(time_candidates(plan)).decode()
    except Exception as error:
        known = unexpected(error)
        print(f"Error: {known}", file=sys.stderr)
        return known.exit_code
    for line in pack([report]) or ():
        print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
