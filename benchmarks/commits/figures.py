"""A figure of two commits, and whether it got worse."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolkit.results.statistics import Estimate, paired_ratio

HEADER = f"{'':<66}{'base':>8}{'new':>9}{'':8}{'new / base':<25}{'control / base':<25}"


@dataclass(frozen=True)
class Quantity:
    name: str
    unit: str
    higher_is_better: bool = False


@dataclass(frozen=True)
class Figure:
    benchmark: str
    quantity: Quantity
    base: float
    new: float
    # The new value over the base's, with its 95% interval.
    ratio: Estimate
    # The same ratio for a second copy of the base. Figures that are not timed have none.
    control: Estimate | None
    note: str

    def verdict(self, percent: float) -> str:
        """Say whether the whole interval is within the tolerance, beyond it, or neither."""
        sign = -1 if self.quantity.higher_is_better else 1
        losses = [100 * sign * (end - 1) for end in (self.ratio.low, self.ratio.high)]
        if max(losses) <= percent:
            return "ok"
        # A loss that the control's own distance from 1 would explain proves nothing.
        noise = 100 * abs(self.control.value - 1) if self.control else 0
        return "WORSE" if min(losses) > percent + noise else "unclear"

    def line(self, percent: float) -> str:
        return (
            f"{f'{self.benchmark}: {self.quantity.name}':<66}{self.base:8.4g}{self.new:9.4g} "
            f"{self.quantity.unit:<7}{_interval(self.ratio):<25}{_interval(self.control):<25}"
            f"{self.verdict(percent):<9}{self.note}"
        )


def paired_figure(
    benchmark: str, quantity: Quantity, samples: Mapping[str, Sequence[float]], note: str
) -> Figure:
    """Make a figure from the paired samples of `base`, `new` and, if there is one, `control`."""
    base, new = samples["base"], samples["new"]
    control = paired_ratio(samples["control"], base) if "control" in samples else None
    medians = statistics.median(base), statistics.median(new)
    return Figure(benchmark, quantity, *medians, paired_ratio(new, base), control, note)


def _interval(ratio: Estimate | None) -> str:
    return f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})" if ratio else ""
