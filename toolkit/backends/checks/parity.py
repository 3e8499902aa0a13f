"""A Bundle's reference cases: inputs, and the outputs that a correct run gives for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Session, Tensors
from toolkit.bundle import REFERENCE_FILE


@dataclass(frozen=True)
class Case:
    inputs: Tensors
    outputs: Tensors


def record_cases(session: Session, inputs: Iterable[Tensors]) -> list[Case]:
    return [Case(tensors, session.infer(tensors)) for tensors in inputs]


def write_cases(folder: Path, cases: Sequence[Case]) -> None:
    arrays: dict[str, Any] = {
        f"{index}/{side}/{name}": value.astype(str) if value.dtype == object else value
        for index, case in enumerate(cases)
        for side, tensors in (("in", case.inputs), ("out", case.outputs))
        for name, value in tensors.items()
    }
    np.savez_compressed(folder / REFERENCE_FILE, **arrays)


def read_cases(folder: Path) -> list[Case]:
    sides: dict[str, dict[str, dict[str, NDArray[Any]]]] = {}
    with np.load(folder / REFERENCE_FILE, allow_pickle=False) as arrays:
        for key in arrays.files:
            index, side, name = key.split("/", 2)
            sides.setdefault(index, {"in": {}, "out": {}})[side][name] = arrays[key]
    return [Case(case["in"], case["out"]) for case in sides.values()]


def deviation(expected: Sequence[Case], actual: Sequence[Case]) -> float:
    """Return the RMS error of the worst output, as a share of its standard deviation."""
    worst = 0.0
    for name in expected[0].outputs:
        pairs = [(a.outputs[name], b.outputs[name]) for a, b in zip(expected, actual, strict=True)]
        if any(a.shape != b.shape for a, b in pairs):
            return float("inf")
        if pairs[0][0].dtype.kind in "OU":
            differing = np.concatenate([(a != b).ravel() for a, b in pairs])
            worst = max(worst, float(differing.mean()))
            continue
        want, got = (
            np.concatenate([pair[side].ravel() for pair in pairs]).astype(np.float64)
            for side in (0, 1)
        )
        finite = np.isfinite(want)
        if not np.isfinite(got[finite]).all():
            return float("inf")
        if finite.any():
            want, got = want[finite], got[finite]
            # The floor keeps an output that barely varies from magnifying rounding noise.
            spread = max(want.std(), 0.01 * np.abs(want).mean(), 1e-12)
            worst = max(worst, float(np.sqrt(np.mean((want - got) ** 2)) / spread))
    return worst


def run_parity_check(session: Session, cases: Sequence[Case]) -> float:
    """Run the cases, and return how far the outputs deviate from the recorded ones."""
    return deviation(cases, record_cases(session, (case.inputs for case in cases)))


def require_parity(session: Session, cases: Sequence[Case], tolerance: float) -> None:
    """Raise a ValueError if a rewritten model does not reproduce the cases within `tolerance`."""
    if not (found := run_parity_check(session, cases)) <= tolerance:
        raise ValueError(f"its outputs would be off by {found:.2g} of their spread")
