"""What was measured of a Bundle. It is not part of the Bundle's checksum."""

from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt

from toolkit.bundle.output_kinds import OutputAgreement
from toolkit.bundle.record import Record
from toolkit.errors import plural

# The metrics in which a loss is a rise, with the unit of their drops.
RISING_METRICS = {"wer": "points", "perplexity": "percent"}


def drop_unit(metric: str) -> str:
    return RISING_METRICS.get(metric, "points")


class Tuning(Record):
    """How `tune` found that a Bundle is best run, on which Machine, and all that it measured."""

    goal: Literal["latency", "throughput"]
    backend: str
    threads: PositiveInt
    instances: PositiveInt
    batch: PositiveInt
    # The Machine in words, and what about it decides the best layout.
    machine: str
    machine_kind: str
    # Whether one instance had as many threads as that Machine could give it.
    is_widest: bool
    # For a cascade: the percentage of answers that early stages may change before an audit warns.
    max_changed: float | None = None
    evidence: dict[str, JsonValue] = Field(default={})

    def __str__(self) -> str:
        return (
            f"for {self.goal}: {self.backend}, {self.instances}x{self.threads} (instances x "
            f"threads), batch {self.batch}, on {self.machine}"
        )


class Accuracy(Record):
    """What a changed model lost against float, in points, and on which data."""

    data: str
    metric: str
    samples: int
    value: float
    drop: float
    drop_low: float
    drop_high: float
    # Empty where only the main output was compared, as classes.
    outputs: tuple[OutputAgreement, ...] = ()

    @classmethod
    def of(cls, data: str, metric: str, found: Any) -> Self:
        """`found` has `samples`, `value`, `outputs`, and a `drop` with its interval."""
        drop = {"drop": found.drop.value, "drop_low": found.drop.low, "drop_high": found.drop.high}
        own = {name: getattr(found, name) for name in ("samples", "value", "outputs")}
        return cls(data=data, metric=metric, **own, **drop)

    def __str__(self) -> str:
        return (
            f"{self.metric} {self.value:.1f}, a drop of {self.drop:.1f} {drop_unit(self.metric)} "
            f"({self.drop_low:.1f} to {self.drop_high:.1f}) on {plural(self.samples, 'sample')} "
            f"of {self.data}"
        )
