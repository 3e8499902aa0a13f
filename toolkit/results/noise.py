"""What disturbed a race, and the differences in speed that it can explain."""

from collections.abc import Iterable
from dataclasses import dataclass

from toolkit.hardware.contention import Contention, worst_contention

# An identical copy that surely differs by this factor gets a warning, even with no load in sight.
_UNSTEADY = 1.1


@dataclass(frozen=True)
class Control:
    """The speed-up of an identical copy over the reference, with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def deviation(self) -> float:
        """The factor between the two, whichever was faster."""
        return max(self.value, 1 / self.value)

    @property
    def largest_deviation(self) -> float:
        """The largest such factor within the interval."""
        return max(self.high, 1 / self.low)

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f}-{self.high:.2f})"


@dataclass(frozen=True)
class Noise:
    """Either part is None if it was not measured."""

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
        """Why the timings should not be trusted, if they should not."""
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
    """The heaviest load and the most deviant control among several races."""
    races = list(found)
    controls = (own.control for own in races if own.control)
    return Noise(
        worst_contention(own.contention for own in races),
        max(controls, key=lambda own: own.deviation, default=None),
    )
