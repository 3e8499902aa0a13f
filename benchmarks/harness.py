"""What the benchmarks share: interleaved rounds, and printing a ratio against its target."""

import random
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import toolkit
from toolkit.results.statistics import paired_ratio


def interleave(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Take each measure once a round, in a new order each time."""
    samples: dict[str, list[float]] = {name: [] for name in measures}
    order, shuffle = list(measures), random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            samples[name].append(measures[name]())
    return samples


def python_with(folder: Path, *packages: str) -> Path:
    """A peer's own environment, made once."""
    python = folder / "bin" / "python"
    if not (folder / "done").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "done").touch()
    return python


def heading(title: str) -> None:
    print(f"\n{title}  [{toolkit.detect().summary()}]", flush=True)


def report(
    label: str,
    values: Sequence[float],
    references: Sequence[float],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> bool:
    """Print values / references with its 95% interval. Returns whether the target is met."""
    ratio = paired_ratio(values, references)
    met = (at_least or 0) <= ratio.value <= (at_most or ratio.value)
    bounds = {"at least": at_least, "at most": at_most}
    target = " and ".join(f"{name} {value:.3g}" for name, value in bounds.items() if value)
    verdict = f"  {target}: {'met' if met else 'MISSED'}" if target else ""
    print(
        f"  {label:<44}{ratio.value:7.3f} ({ratio.low:.3f} to {ratio.high:.3f}){verdict}",
        flush=True,
    )
    return met
