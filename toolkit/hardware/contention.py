"""Measuring the CPU time that a timing lost to other processes, the hypervisor or a quota."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from toolkit.hardware.counters import Counters

# A machine counts as busy from this percentage of the timed CPUs' time.
BUSY_PERCENT = 10.0
# The kernel counts in ticks of 10 ms. This is about three standard errors of one CPU's reading.
_READING_ERROR_SECONDS = 0.015
_MAX_LOST_SHARE = 0.95


@dataclass(frozen=True)
class Contention:
    """Percentages of the time of the CPUs that a candidate was timed on."""

    other_processes_percent: float
    stolen_percent: float
    throttled_percent: float
    # Whether they add up to enough to distort a timing.
    is_busy: bool

    @property
    def lost_percent(self) -> float:
        return self.other_processes_percent + self.stolen_percent + self.throttled_percent

    def possible_slowdown(self, threads: int = 1) -> float:
        """Return the factor by which this load may have slowed a model, or 1 on a quiet machine.

        Threads wait for the slowest among them, so a model with several is assumed to lose double.
        """
        lost = self.lost_percent / 100 * min(threads, 2) if self.is_busy else 0.0
        return 1 / (1 - min(max(lost, 0.0), _MAX_LOST_SHARE))

    def __str__(self) -> str:
        causes = (
            ("other processes took {:.0f}% of the CPU time", self.other_processes_percent),
            ("the hypervisor took {:.0f}% of the CPU time (stolen time)", self.stolen_percent),
            ("a CPU quota throttled it for {:.0f}% of the time", self.throttled_percent),
        )
        return " and ".join(text.format(percent) for text, percent in causes if percent >= 1)


@dataclass
class ContentionMeter:
    """Adds up one candidate's turns. All amounts are CPU-seconds."""

    available: float = 0.0
    others: float = 0.0
    stolen: float = 0.0
    throttled: float = 0.0
    readings: int = 0

    @classmethod
    def total(cls, meters: Iterable["ContentionMeter"]) -> "ContentionMeter":
        """Return one meter that holds the turns of all `meters`."""
        return cls(*map(sum, zip(*map(astuple, meters), strict=True)))

    def add(
        self,
        before: Sequence[Counters],
        after: Sequence[Counters],
        parent_seconds: float,
        unpinned_threads: int | None = None,
    ) -> None:
        """Add one turn, from each instance's readings of the same CPUs.

        `parent_seconds` is the CPU time of the process that runs the benchmark. Unpinned threads
        move to free CPUs, so other processes count against them only beyond the spare CPUs.
        """
        pairs = list(zip(before, after, strict=True))
        start = {own.cpu: own for own in before[0].cpus}
        cpus = [(start[own.cpu], own) for own in after[0].cpus if own.cpu in start]
        if not cpus:
            return
        seconds = after[0].clock - before[0].clock
        used = min(unpinned_threads or len(cpus), len(cpus))
        ours = parent_seconds + sum(end.own - begin.own for begin, end in pairs)
        others = sum(end.busy - begin.busy for begin, end in cpus) - ours
        if used < len(cpus):
            others = max(others - (len(cpus) - used) * seconds, 0.0)
        self.available += used * seconds
        self.others += others
        self.stolen += sum(end.stolen - begin.stolen for begin, end in cpus)
        # Instances may share a cgroup, whose throttled time must count once.
        self.throttled += max(end.throttled - begin.throttled for begin, end in pairs)
        self.readings += len(cpus)

    def result(self) -> Contention | None:
        """Return the contention so far, or None where the system has no counters to read."""
        if self.available <= 0:
            return None
        lost = [max(own, 0.0) for own in (self.others, self.stolen, self.throttled)]
        others, stolen, throttled = (round(min(100 * own / self.available, 100), 1) for own in lost)
        is_measurable = sum(lost) > _READING_ERROR_SECONDS * math.sqrt(self.readings)
        is_busy = is_measurable and others + stolen + throttled >= BUSY_PERCENT
        return Contention(others, stolen, throttled, is_busy)


def worst_contention(found: Iterable[Contention | None]) -> Contention | None:
    return max(filter(None, found), key=lambda own: (own.is_busy, own.lost_percent), default=None)
