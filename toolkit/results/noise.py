"""What disturbed a timing run, and the differences in speed that it can explain."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from toolkit.hardware.contention import Contention, worst_contention
from toolkit.results.statistics import Estimate

if TYPE_CHECKING:
    from toolkit.results.records import BenchRow

# An identical copy that surely differs by this factor gets a warning, even with no load in sight.
_UNSTEADY = 1.1

_Ratio = Annotated[float, Field(ge=1e-15, le=1e15)]


@dataclass(frozen=True)
class Control:
    """The speed-up of an identical copy over the reference, with its 95% interval."""

    value: _Ratio
    low: _Ratio
    high: _Ratio

    @property
    def deviation(self) -> float:
        """The factor between the copy and the reference, whichever was faster."""
        return max(self.value, 1 / self.value)

    @property
    def largest_deviation(self) -> float:
        """The largest such factor within the interval."""
        return max(self.high, 1 / self.low)

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f}-{self.high:.2f})"


@dataclass(frozen=True)
class Noise:
    """The load and the control of one run. Either is None if it was not measured."""

    contention: Contention | None = None
    control: Control | None = None

    @property
    def is_busy(self) -> bool:
        return self.contention is not None and self.contention.is_busy

    @property
    def deviation(self) -> float:
        return self.control.deviation if self.control else 1.0

    def possible_slowdown(self, threads: int = 1) -> float:
        return self.contention.possible_slowdown(threads) if self.contention else 1.0

    def warning(self) -> str | None:
        """Say why the timings should not be trusted, or return None if they can be."""
        copy = f"An identical copy of the reference ran at {self.control} its speed."
        if self.is_busy:
            sentences = [f"The machine was busy during the timing: {self.contention}."]
            if self.control:
                sentences.append(copy)
            return " ".join([*sentences, "The timings are unreliable; measure again when idle."])
        if self.control and max(self.control.low, 1 / self.control.high) > _UNSTEADY:
            return f"The timings are noisy. {copy} Differences of that size mean nothing."
        return None


def worst_noise(found: Iterable[Noise]) -> Noise:
    """Return the heaviest load and the most deviant control among several runs."""
    runs = list(found)
    controls = (own.control for own in runs if own.control)
    return Noise(
        worst_contention(own.contention for own in runs),
        max(controls, key=lambda own: own.deviation, default=None),
    )


def widen_across_runs(ratio: Estimate, above: "BenchRow", below: "BenchRow") -> Estimate:
    """Widen the ratio of two rows' speeds by the noise in each, as they were not interleaved."""
    deviation = max(above.noise.deviation, below.noise.deviation)
    return Estimate(
        ratio.value,
        ratio.low / deviation / below.noise.possible_slowdown(below.threads or 1),
        ratio.high * deviation * above.noise.possible_slowdown(above.threads or 1),
    )
