"""The speed of `tune`'s choice against ONNX Runtime's quantizer, Olive and NNCF.

DATA holds imagenet/, sst2/, mnli/ and ntrex/. WORK keeps the peers' environment, their models and
the tuned Bundles; what is there is not made again. `tune` gets a seeded half of dev.tsv or val,
and every side is scored and timed on the other half, one input at a time.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from common.ratios import print_heading, print_ratio_of_means, verdict
from common.sides import THREADS, time_in_slices
from common.tuned_cases import Case

import toolkit
from toolkit.bundle import Bundle
from toolkit.bundle.cascade import LAST_STAGE

MAX_DROP = 1.0
_ROUNDS = 20
_OTHER_TEXTS = 1000


@dataclass(frozen=True)
class Run:
    model: str
    calibration: str
    at_least: float
    options: tuple[str, ...] = ()


RUNS = {
    "distilbert-sst2": Run("distilbert-sst2", "sst2/unlabelled.txt", 3.5),
    "no-cascade": Run("distilbert-sst2", "sst2/unlabelled.txt", 2.2, ("--no-cascade",)),
    "5000-texts": Run("distilbert-sst2", "sst2/train.tsv", 2.5),
    "resnet50": Run("resnet50", "imagenet/calib", 1.7),
    "vit-base": Run("vit-base", "imagenet/calib", 2.2),
    "bart-mnli": Run("bart-mnli", "sst2/unlabelled.txt", 3),
}


def against_peer(case: Case, bundle: Bundle, at_least: float) -> bool:
    peer, ours = case.fastest_peer(MAX_DROP), case.side(bundle)
    print_heading(f"{case.name}, tuned, against {peer}, {THREADS} threads")
    sides = {"toolkit": ours, "copy": ours, peer: case.peers[peer]}
    times, answers = time_in_slices(sides, case.inputs, _ROUNDS)
    is_accurate = case.print_score("toolkit", answers["toolkit"]).drop.value <= MAX_DROP
    print(f"  a drop of at most {MAX_DROP:g}: {verdict(is_accurate)}")
    for name in ("toolkit", peer):
        each = 1000 * np.concatenate(times[name])
        p50, p99 = np.percentile(each, [50, 99])
        print(f"  {name}: mean {each.mean():.3g} ms, p50 {p50:.3g}, p99 {p99:.3g}")
    sums = {name: list(map(sum, rounds)) for name, rounds in times.items()}
    print_ratio_of_means("control: against its own copy", sums["copy"], sums["toolkit"])
    is_fast = print_ratio_of_means(f"against {peer}", sums[peer], sums["toolkit"], at_least)
    return is_fast and is_accurate


def on_other_texts(case: Case, bundle: Bundle) -> None:
    """Print how a cascade that was tuned on film reviews answers texts of other kinds."""
    print_heading(f"{case.name}, tuned on SST-2, on other texts")
    kinds = {"SST-2, unseen": list(case.unseen.inputs)}
    for name, file, key in (
        ("MultiNLI's premises", "mnli/dev_matched.jsonl", "premise"),
        ("NTREX's news", "ntrex/en-de.jsonl", "en"),
    ):
        rows = map(json.loads, (case.data / file).read_text().splitlines())
        kinds[name] = list(dict.fromkeys(row[key] for row in rows))[:_OTHER_TEXTS]
    with toolkit.pipeline(model=bundle.path) as tuned, toolkit.pipeline(model=case.name) as source:
        for name, texts in kinds.items():
            ours, theirs = tuned(texts), source(texts)
            is_early = np.array([own["stage"] != LAST_STAGE for own in ours])
            is_changed = np.array(
                [a["label"] != b["label"] for a, b in zip(ours, theirs, strict=True)]
            )
            print(
                f"  {name:<22}{len(texts):>6,} texts, {is_early.mean():.1%} answered early, "
                f"{is_changed.mean():.1%} changed, {(is_changed & is_early).mean():.1%} by early "
                "stages",
                flush=True,
            )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="*", help=f"Any of {', '.join(RUNS)}. Default: all.")
    parser.add_argument("--budget", default="30m")
    given = parser.parse_args()
    data, work, passed = given.data.resolve(), given.work.resolve(), []
    work.mkdir(parents=True, exist_ok=True)
    case_of = cache(lambda model: Case(model, data, work))
    for label in given.runs or RUNS:
        run = RUNS[label]
        case, limits = case_of(run.model), ["--max-drop", MAX_DROP, "--budget", given.budget]
        options = ["--calibration", data / run.calibration, *limits, *run.options]
        bundle, fits = case.tune(label, options)
        passed += [fits, against_peer(case, bundle, run.at_least)]
        if label == "distilbert-sst2" and bundle.info.cascade:
            on_other_texts(case, bundle)
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
