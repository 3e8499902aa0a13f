"""What a served model has done, for the protocol's statistics and for Prometheus."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
COMPUTE = ("compute_input", "compute_infer", "compute_output")

_STAGES = ("success", "fail", "queue", *COMPUTE, "cache_hit", "cache_miss")
# Larger batches count as this size, which bounds the table.
_LARGEST_BATCH = 1024


@dataclass
class Total:
    count: int = 0
    ns: int = 0

    def add(self, ns: int, count: int = 1) -> None:
        self.count += count
        self.ns += ns * count


@dataclass
class Statistics:
    stages: dict[str, Total] = field(default_factory=lambda: {name: Total() for name in _STAGES})
    batches: dict[int, Total] = field(default_factory=lambda: defaultdict(Total))
    # Successes by the first of BUCKET_SECONDS that they were within.
    buckets: Counter[int] = field(default_factory=Counter)
    rows: int = 0
    refused: int = 0
    restarts: int = 0
    last_ms: int = 0

    def note_batch(self, rows: int, ns: int) -> None:
        self.batches[min(rows, _LARGEST_BATCH)].add(ns)
        self.last_ms = time.time_ns() // 10**6

    def note_success(self, rows: int, queued: int, away: int, computed: int) -> None:
        """In nanoseconds: in the queue, with the worker in all, and in the model."""
        self.rows += rows
        spent = queued + away, queued, max(away - computed, 0), computed, 0
        for name, ns in zip(("success", "queue", *COMPUTE), spent, strict=True):
            self.stages[name].add(ns)
        self.buckets[bisect_left(BUCKET_SECONDS, (queued + away) / 1e9)] += 1

    @property
    def executions(self) -> int:
        return sum(own.count for own in self.batches.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "last_inference": self.last_ms,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {name: vars(own) for name, own in self.stages.items()},
            "batch_stats": [
                {
                    "batch_size": size,
                    **dict.fromkeys(COMPUTE, vars(Total(own.count))),
                    "compute_infer": vars(own),
                }
                for size, own in sorted(self.batches.items())
            ],
        }
