"""Tuned detectors, a segmenter and an image embedder against other quantizers and a plain script.

SHARED holds data/ and models/. WORK keeps the peers' environments and models, the tuned Bundles and
each side's answers; what is there is not made again. `tune` gets one half of each data set, and
every side is scored and timed on the other.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

from common.processes import measure_command
from common.ratios import interleave, print_heading, print_ratio_of_means, verdict
from common.running import Running
from common.sides import THREADS
from common.vision_cases import VisionCase, cases_in
from common.vision_sides import peers_of, toolkit_side

from toolkit.bundle import Bundle, open_bundle
from toolkit.evaluation.scoring import drop
from toolkit.tasks import task_of

MAX_DROP = 1.0
_ROUNDS = 10


def tuned(case: VisionCase, work: Path, budget: str) -> Bundle:
    folder = work / f"{case.name}-tuned"
    if not folder.exists():
        command = [sys.executable, "-m", "toolkit", "tune", case.model, *case.flags]
        command += ["--data", case.tuning, "--calibration", case.calibration, "--output", folder]
        command += ["--max-drop", MAX_DROP, "--budget", budget]
        command += ["--goal", "throughput"] if case.is_from_files else []
        with (work / f"{case.name}.log").open("w") as log:
            measure_command(command, log=log)
    bundle = open_bundle(folder)
    evidence, chosen = bundle.info.tuning.evidence, bundle.info.tuning.evidence["chosen"]
    print_heading(f"{case.name}, {THREADS} threads")
    print(f"  tune: {chosen['name']} on {chosen['backend']}, {evidence['seconds']:.0f} s")
    return bundle


class Comparison:
    def __init__(self, case: VisionCase, sides: dict[str, Running], work: Path) -> None:
        self._case, self._sides, self._work = case, sides, work
        self._task = task_of(case.source)
        self._examples = next(self._task.read_chunks(case.scoring, case.columns, {}))
        self._photos = self._examples.inputs

    @cached_property
    def _expected(self) -> list[object]:
        return self._task.expected(self._examples, self._case.label_map)

    def _answers(self, side: str) -> list[object]:
        if not (file := self._work / f"{self._case.name} {side}.json").exists():
            self._sides[side].save_answers(self._photos, file)
        return json.loads(file.read_text())

    def is_accurate(self, side: str) -> bool:
        """Score against the labels. With none, the drop is what it lacks of float's detections."""
        task, ours, floats = self._task, self._answers(side), self._answers("float")
        if self._examples.labels:
            metric = task.metrics[0]
            scores = [task.score(own, self._expected)[metric] for own in (ours, floats)]
        else:
            metric, scores = "agreement", [task.agreement(own, floats) for own in (ours, floats)]
        lost = drop(*scores)
        print(
            f"  {side}: {metric} {scores[0].points:.1f} on {len(ours)} photos, a drop of "
            f"{lost.value:.2f} ({lost.low:.2f} to {lost.high:.2f}): "
            f"{verdict(lost.value <= MAX_DROP)}",
            flush=True,
        )
        return lost.value <= MAX_DROP

    def is_fast(self, peers: Sequence[str]) -> bool:
        """Compare with the fastest peer that is accurate enough."""
        trials = {peer: min(self._seconds(peer, [0, 0]) for _ in range(2)) for peer in peers}
        print(
            f"  in a short trial: {', '.join(f'{k} {1000 * v:.4g} ms' for k, v in trials.items())}"
        )
        ranked = sorted(trials, key=trials.get)
        peer = next((own for own in ranked if self.is_accurate(own)), ranked[0])
        sides = "toolkit", "copy", peer
        for side in sides:
            self._seconds(side, [0])
        rounds = {own: partial(self._seconds, own, [*range(_ROUNDS)]) for own in sides}
        times = interleave(rounds, _ROUNDS)
        means = (f"{own} {1000 * sum(times[own]) / _ROUNDS:.4g} ms" for own in ("toolkit", peer))
        print(f"  a photo: {', '.join(means)}")
        print_ratio_of_means("control: against its own copy", times["copy"], times["toolkit"])
        return print_ratio_of_means(
            f"against {peer}", times[peer], times["toolkit"], self._case.at_least
        )

    def _seconds(self, side: str, rounds: list[int]) -> float:
        """Time the next round's photos, and return the seconds for one."""
        if self._case.is_from_files:
            calls = [self._photos]
        else:
            calls = [
                [own] for own in self._photos[rounds.pop() :: _ROUNDS][: self._case.round_photos]
            ]
        return self._sides[side].seconds(calls) / sum(map(len, calls))


def compare(case: VisionCase, work: Path, budget: str) -> bool:
    ours, peers = toolkit_side(tuned(case, work, budget)), peers_of(case, work)
    every = {"toolkit": ours, "copy": ours, "float": toolkit_side(case.source), **peers}
    with ExitStack() as stack:
        log = work / "peers.log"
        sides = {name: stack.enter_context(own.running(log)) for name, own in every.items()}
        comparison = Comparison(case, sides, work)
        return all([comparison.is_accurate("toolkit"), comparison.is_fast([*peers])])


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", help="Default: all.")
    parser.add_argument("--budget", default="15m")
    given = parser.parse_args()
    (work := given.work.resolve()).mkdir(parents=True, exist_ok=True)
    cases = cases_in(given.shared.resolve(), work)
    passed = [compare(cases[name], work, given.budget) for name in given.models or cases]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
