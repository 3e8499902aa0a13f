"""What int8 loses against float.

    python benchmarks/accuracy.py DATA

DATA holds imagenet/val and sst2/dev.tsv. Neither was used to calibrate or to choose a recipe.
"""

import sys
from pathlib import Path

from harness import heading

import toolkit

CASES = (("resnet50", "imagenet/val", 1.5), ("distilbert-sst2", "sst2/dev.tsv", 1.0))


def main(data: Path) -> bool:
    met = []
    for model, part, limit in CASES:
        heading(f"{model} on {part}")
        result = toolkit.evaluate(model, data / part, variant="float,int8", max_drop=limit)
        before, after = result.rows
        assert after.drop
        print(
            f"  {after.metric} {before.value:.1f} -> {after.value:.1f} on {after.samples} samples, "
            f"agreement {after.agreement:.1f}\n"
            f"  drop {after.drop.value:.2f} ({after.drop.low:.2f} to {after.drop.high:.2f})  "
            f"at most {limit}: {'met' if result.passed else 'MISSED'}"
        )
        met.append(result.passed)
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
