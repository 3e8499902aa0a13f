"""The accuracy that int8 loses against float.

    python benchmarks/accuracy.py DATA [MODEL...]

DATA holds the data sets in CASES. None of them was used to calibrate or to choose a recipe.
"""

import sys
from pathlib import Path

from common.ratios import print_heading, verdict

import toolkit

SENTIMENTS = {"0": "negative", "1": "positive"}
# Each case has the model, the data, the points that it may lose, and the options of `evaluate`.
CASES = (
    ("resnet50", "imagenet/val", 1.5, {}),
    ("distilbert-sst2", "sst2/dev.tsv", 1.0, {}),
    ("distilbert-squad", "squad/dev.json", 1.0, {}),
    ("bert-ner", "wikigold/wikigold.conll.txt", 1.0, {}),
    ("minilm", "stsb/dev.tsv", 1.0, {}),
    ("bart-mnli", "mnli/dev_matched.jsonl", 1.0, {"limit": 1000}),
    ("bart-mnli", "sst2/dev.tsv", 1.0, {"limit": 500, "label_map": SENTIMENTS}),
)


def main(data: Path, names: list[str]) -> bool:
    passed = []
    for model, part, limit, options in (case for case in CASES if case[0] in names or not names):
        print_heading(f"{model} on {part}")
        result = toolkit.evaluate(
            model, data / part, variant="float,int8", max_drop=limit, **options
        )
        before, after = result.rows
        assert after.drop
        print(
            f"  {after.metric} {before.value:.1f} -> {after.value:.1f} on {after.samples} samples, "
            f"agreement {after.agreement:.1f}\n"
            f"  drop {after.drop.value:.2f} ({after.drop.low:.2f} to {after.drop.high:.2f})  "
            f"at most {limit}: {verdict(result.passed)}"
        )
        for name in list(after.metrics)[1:]:
            print(f"  {name} {before.metrics[name].value:.1f} -> {after.metrics[name].value:.1f}")
        passed.append(result.passed)
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2:]))
