"""Tuned embedders and a tuned reranker against sentence-transformers, fastembed and Infinity.

DATA holds scifact/. WORK keeps the peers' environments and models, the tuned Bundles and each
side's nDCG; what is there is not made again. `tune` gets the training queries, and every side is
scored and timed on the test queries.
"""

import argparse
import json
import random
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from common.processes import measure_command
from common.ratios import interleave, print_heading, print_ratio_of_means, verdict
from common.search_cases import DEPTH, SearchCase
from common.search_sides import Call, Running, peers_of, toolkit_side
from common.sides import THREADS

import toolkit
from toolkit.bundle import Bundle, open_bundle
from toolkit.evaluation.scoring import drop
from toolkit.tasks import SampleScores

MODELS = ("minilm", "e5-small", "ms-marco-minilm")
MAX_DROP = 1.0
_ROUNDS, _ROUND_DOCUMENTS, _CALIBRATION_TEXTS = 10, 32, 300


@dataclass(frozen=True)
class Work:
    title: str
    # The calls of each round, and the batch sizes from which each peer gets its best.
    rounds: Sequence[Sequence[Call]]
    batches: Sequence[int]
    at_least: float


def works_of(case: SearchCase) -> list[Work]:
    if case.reranks:
        calls = [[own] for own in random.Random(0).sample(case.reranking_calls, _ROUNDS)]
        return [Work(f"{DEPTH} documents for a query", calls, (1, 4, 32), 2)]
    texts = random.Random(0).sample([*case.documents.values()], _ROUNDS * _ROUND_DOCUMENTS)
    documents = [[texts[at::_ROUNDS]] for at in range(_ROUNDS)]
    queries = [[[own] for own in case.queries[at::_ROUNDS]] for at in range(_ROUNDS)]
    return [Work("documents", documents, (1, 4, 32), 1.5), Work("one query", queries, (1,), 1.5)]


def tuned(name: str, data: Path, work: Path, budget: str) -> Bundle:
    folder = work / f"{name}-tuned"
    if not folder.exists():
        command = [sys.executable, "-m", "toolkit", "tune", name, "--output", folder]
        command += ["--data", data, "--split", "train", "--max-drop", MAX_DROP, "--budget", budget]
        command += ["--depth", DEPTH] if name == "ms-marco-minilm" else []
        with (work / f"{name}.log").open("w") as log:
            usage = measure_command(command, log=log)
        (folder / "cost.json").write_text(json.dumps([usage.peak_bytes, usage.seconds]))
    bundle, (peak, seconds) = open_bundle(folder), json.loads((folder / "cost.json").read_text())
    print_heading(f"{name}, {THREADS} threads")
    chosen = bundle.info.tuning.evidence["chosen"]
    print(f"  tune: {chosen['name']} on {chosen['backend']}, {seconds:.0f} s, {peak / 1e9:.1f} GB")
    return bundle


@dataclass
class Comparison:
    case: SearchCase
    sides: dict[str, Running]
    peers: Sequence[str]
    work: Path

    def is_accurate(self, side: str, batch: int) -> bool:
        ours, floats = (
            self.case.ndcg(self.sides[own], batch, self.work / f"{self._name} {own}.npy")
            for own in (side, "float")
        )
        lost = drop(SampleScores(ours / 100), SampleScores(floats / 100))
        print(
            f"  {side}: nDCG@10 {ours.mean():.1f} on {len(ours)} queries, a drop of "
            f"{lost.value:.2f} ({lost.low:.2f} to {lost.high:.2f}): "
            f"{verdict(lost.value <= MAX_DROP)}",
            flush=True,
        )
        return lost.value <= MAX_DROP

    def is_fast(self, work: Work) -> bool:
        """Compare with the fastest peer. One that is too fast is scored, and may be passed over."""
        trials = {
            (peer, batch): self._trial_seconds(peer, work, batch)
            for peer in self.peers
            for batch in work.batches
        }
        best = dict[str, int]()
        for peer, batch in sorted(trials, key=trials.get):
            best.setdefault(peer, batch)
        print(f"  {work.title}, in a short trial:")
        for peer, batch in best.items():
            print(f"    {peer}, batch {batch}: {1000 * trials[peer, batch]:.4g} ms", flush=True)
        for peer, batch in best.items():
            if self._beats(peer, batch, work):
                return True
            if self.is_accurate(peer, max(batch, 4)):
                break
        return False

    def _trial_seconds(self, peer: str, work: Work, batch: int) -> float:
        # A third of a call's texts is enough to choose by.
        return self._seconds(peer, [own[: len(own) // 3 + 1] for own in work.rounds[0]], batch)

    def _seconds(self, side: str, calls: Sequence[Call], batch: int) -> float:
        """Time the second of two passes, since OpenVINO is slow on a shape that it has not seen."""
        return float(np.mean(self.sides[side].seconds([*calls, *calls], batch)[len(calls) :]))

    def _beats(self, peer: str, batch: int, work: Work) -> bool:
        def next_round(side: str, left: list[Sequence[Call]]) -> float:
            return self._seconds(side, left.pop(), batch)

        sides = ("toolkit", "copy", peer)
        times = interleave(
            {own: partial(next_round, own, [*work.rounds]) for own in sides}, _ROUNDS
        )
        means = (f"{own} {1000 * np.mean(times[own]):.4g} ms" for own in ("toolkit", peer))
        print(f"  {work.title}, {len(work.rounds[0][0])} texts a call: {', '.join(means)}")
        print_ratio_of_means("control: against its own copy", times["copy"], times["toolkit"])
        return print_ratio_of_means(f"against {peer}", times[peer], times["toolkit"], work.at_least)

    @property
    def _name(self) -> str:
        return self.case.source.info.name


def compare(name: str, data: Path, work: Path, budget: str) -> bool:
    ours = toolkit_side(tuned(name, data, work, budget))
    case = SearchCase(toolkit.get(name, variant="float").bundle, data)
    texts = random.Random(0).sample([*case.documents.values()], _CALIBRATION_TEXTS)
    peers = peers_of(name, case.reranks, work, texts)
    every = {"toolkit": ours, "copy": ours, "float": toolkit_side(case.source), **peers}
    with ExitStack() as stack:
        sides = {
            k: stack.enter_context(own.running(work / "peers.log")) for k, own in every.items()
        }
        for side in sides.values():
            side.seconds([case.queries[:2]], 1)
        comparison = Comparison(case, sides, [*peers], work)
        return all([comparison.is_accurate("toolkit", 1), *map(comparison.is_fast, works_of(case))])


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", help=f"Any of {', '.join(MODELS)}. Default: all.")
    parser.add_argument("--budget", default="15m")
    given = parser.parse_args()
    data, work = given.data.resolve() / "scifact", given.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    passed = [compare(name, data, work, given.budget) for name in given.models or MODELS]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
