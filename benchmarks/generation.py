"""Tuned Whisper, T5 and SmolLM2 against their fields' own tools and against transformers.

DATA holds librispeech/, wikitext/ and ntrex/. WORK keeps the tuned Bundles, which are not made
again. `tune` sees none of the data that is scored and timed.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from common.generation_cases import CASES, GenerationCase
from common.generation_sides import GenerationSide, timed
from common.processes import peak_bytes
from common.ratios import interleave, print_heading, print_ratio_of_means, verdict
from common.sides import THREADS

import toolkit
from toolkit.evaluation.scoring import drop
from toolkit.results.statistics import Estimate
from toolkit.tasks import task_of

AGAINST_TRANSFORMERS = 3
# The windows of 512 tokens on which toolkit's perplexity is measured, and each of the peer's.
_WINDOWS, _PEER_WINDOWS = 40, 12


@cache
def rise_of_perplexity(model: Path, text: Path, windows: int) -> Estimate:
    """Score a Bundle or a GGUF file through its own engine, against the float model."""
    result = toolkit.evaluate(model, text, baseline="smollm2-135m", limit=windows, max_drop=100)
    return result.rows[0].drop


def print_drop(label: str, lost: Estimate, limit: float) -> bool:
    line = f"  {label}: a drop of {lost.value:.2f} ({lost.low:.2f} to {lost.high:.2f})"
    print(f"{line}, at most {limit:g}: {verdict(lost.value <= limit)}", flush=True)
    return lost.value <= limit


def best_peer(case: GenerationCase, work: Path) -> str:
    """Return the peer's fastest settings. For a language model, they must be within the loss."""
    seconds = {}
    for name, side in case.peers.items():
        with side.running(work) as started:
            if case.text:
                seconds[name] = min(timed(started, own, work)[0] for own in case.rounds[:3])
            else:
                timed(started, case.rounds[0][1:3], work)
                seconds[name] = timed(started, case.rounds[0], work)[0]
    print(f"  in a short trial: {', '.join(f'{k} {v:.3g} s' for k, v in seconds.items())}")
    for name in sorted(seconds, key=seconds.get):
        if not case.text:
            return name
        lost = rise_of_perplexity(Path(case.peers[name].settings["file"]), case.text, _PEER_WINDOWS)
        if print_drop(name, lost, case.max_drop):
            return name
    raise SystemExit("None of the peer's settings is within the loss.")


def compare(title: str, case: GenerationCase, work: Path) -> bool:
    print_heading(f"{title}: {case.tuned.info.name}, {THREADS} threads")
    chosen = case.tuned.info.tuning.evidence["chosen"]
    print(f"  tune chose {chosen['name']} on {chosen['backend']}")
    peer, ours = best_peer(case, work), GenerationSide("toolkit", case.tuned.path)
    sides = {"toolkit": ours, "copy": ours, peer: case.peers[peer], **case.others}
    answers: dict[str, list[str]] = defaultdict(list)
    with ExitStack() as stack:
        everyone = {**sides, "transformers": case.transformers}
        started = {name: stack.enter_context(own.running(work)) for name, own in everyone.items()}

        def seconds(name: str, rounds: Iterator[list[str]]) -> float:
            taken, found = timed(started[name], next(rounds), work)
            answers[name] += found
            return taken

        def run(names: list[str]) -> dict[str, list[float]]:
            measures = {own: partial(seconds, own, iter(case.rounds)) for own in names}
            return interleave(measures, len(case.rounds))

        # Loading ends with the first call. transformers is slow, so it gets at most one short input
        # for that, and is timed in one pass only.
        for name in sides:
            timed(started[name], case.rounds[-1], work)
        timed(started["transformers"], case.rounds[-1][: len(case.rounds) > 1], work)
        times = run(list(everyone))
        for _ in range(case.passes - 1):
            times |= {name: times[name] + own for name, own in run(list(sides)).items()}
        for name, own in started.items():
            each = sum(times[name]) / len(times[name])
            peak = peak_bytes(own.process.pid) / 1e6
            print(f"  {name}: {each:.3g} s a round, and a peak of {peak:,.0f} MB")
    return all([is_accurate(case, answers, peer), is_fast(case, times, peer)])


def is_accurate(case: GenerationCase, answers: dict[str, list[str]], peer: str) -> bool:
    if case.text:
        pairs = zip(answers["toolkit"], case.rounds, strict=True)
        quoted = [share_quoted(answer, prompt) for answer, (prompt,) in pairs]
        print(
            f"  {sum(quoted) / len(quoted):.0%} of the answers' runs of words are in their prompts"
        )
        lost = rise_of_perplexity(case.tuned.path, case.text, _WINDOWS)
        return print_drop("toolkit's perplexity", lost, case.max_drop)
    task, count = task_of(case.tuned), len(case.expected)
    scores = {
        name: task.score(answers[name][:count], case.expected)[task.metrics[0]]
        for name in ("transformers", peer, "toolkit")
    }
    passed = {
        name: print_drop(
            f"{name}, {task.metrics[0]} {scores[name].points:.2f}",
            drop(scores[name], scores["transformers"]),
            case.max_drop,
        )
        for name in (peer, "toolkit")
    }
    return passed["toolkit"]


def share_quoted(answer: str, prompt: str) -> float:
    words, known = answer.split(), " ".join(prompt.split())
    runs = [" ".join(words[at : at + 4]) for at in range(len(words) - 3)]
    return sum(own in known for own in runs) / max(len(runs), 1)


def is_fast(case: GenerationCase, times: dict[str, list[float]], peer: str) -> bool:
    ours, slow = times["toolkit"], times["transformers"]
    print_ratio_of_means("control: against its own copy", times["copy"], ours)
    for name in case.others:
        print_ratio_of_means(f"{name}, against the peer", times[peer], times[name])
    passed = print_ratio_of_means(f"against {peer}", times[peer], ours, case.at_least)
    label = "against transformers"
    return print_ratio_of_means(label, slow, ours[: len(slow)], AGAINST_TRANSFORMERS) and passed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", help=f"Any of {', '.join(CASES)}. Default: all.")
    given = parser.parse_args()
    (work := given.work.resolve()).mkdir(parents=True, exist_ok=True)
    data = given.data.resolve()
    passed = [compare(name, CASES[name](data, work), work) for name in given.cases or CASES]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
