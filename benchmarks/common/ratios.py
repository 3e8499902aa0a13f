"""Taking measurements in interleaved rounds, and printing their ratios."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import toolkit
from toolkit.results.statistics import paired_ratio

PROGRAMS = Path(__file__).parent.parent / "programs"

Samples = dict[str, list[float]]


def interleave(measures: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Take each measurement once a round, in a new order each time."""
    samples: Samples = {name: [] for name in measures}
    order, shuffle = list(measures), random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            samples[name].append(measures[name]())
    return samples


def print_heading(title: str) -> None:
    print(f"\n{title}  [{toolkit.detect().summary()}]", flush=True)


def print_medians(samples: Samples, unit: str = "ms", scale: float = 1000) -> None:
    """Print each side's median, multiplied by `scale`. By default, seconds are shown as ms."""
    medians = (f"{side} {scale * statistics.median(v):.4g} {unit}" for side, v in samples.items())
    print(f"  {', '.join(medians)}", flush=True)


def verdict(is_within_bounds: bool) -> str:
    return "ok" if is_within_bounds else "OUT OF BOUNDS"


def print_ratio(
    label: str,
    values: Sequence[float],
    references: Sequence[float],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> bool:
    """Print values / references with its 95% interval, and return whether it is within bounds."""
    ratio = paired_ratio(values, references)
    is_within = (at_least or 0) <= ratio.value <= (at_most or ratio.value)
    line = f"  {label:<44}{ratio.value:7.3f} ({ratio.low:.3f} to {ratio.high:.3f})"
    bounds = {"at least": at_least, "at most": at_most}
    if stated := " and ".join(f"{name} {value:.3g}" for name, value in bounds.items() if value):
        line += f"  {stated}: {verdict(is_within)}"
    print(line, flush=True)
    return is_within


def print_ratio_of_means(
    label: str, values: Sequence[float], references: Sequence[float], at_least: float = 0
) -> bool:
    """Print the ratio of two sides' total times. Its interval comes from resampling the rounds."""
    pairs = np.array([values, references])
    draws = np.random.default_rng(0).integers(len(values), size=(2000, len(values)))
    low, high = np.percentile(np.divide(*pairs[:, draws].sum(axis=2)), [2.5, 97.5])
    ratio = sum(values) / sum(references)
    bound = f"  at least {at_least:g}: {verdict(ratio >= at_least)}" if at_least else ""
    print(f"  {label:<44}{ratio:7.3f} ({low:.3f} to {high:.3f}){bound}", flush=True)
    return ratio >= at_least
