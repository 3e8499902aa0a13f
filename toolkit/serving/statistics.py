"""The counts and times of a served model, for the protocol's statistics and for Prometheus."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from toolkit import progress
from toolkit.bundle import BundleInfo
from toolkit.results.cascades import Audit

BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

# inference.proto explains each stage.
_COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")
_STAGES = ("success", "fail", "queue", *_COMPUTE_STAGES, "cache_hit", "cache_miss")
# Larger batches count as this size, so that the table of batch sizes is bounded.
_LARGEST_BATCH = 1024
# Audits are judged in runs of this many, so that a long good past cannot hide a change in traffic.
_AUDIT_WINDOW = 2000


@dataclass
class Total:
    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


@dataclass
class Statistics:
    stages: dict[str, Total] = field(default_factory=lambda: {name: Total() for name in _STAGES})
    batches: dict[int, Total] = field(default_factory=lambda: defaultdict(Total))
    # The latency histogram of successful requests, by index into BUCKET_SECONDS.
    buckets: Counter[int] = field(default_factory=Counter)
    rows: int = 0
    refused: int = 0
    restarts: int = 0
    last_batch_ms: int = 0

    def add_batch(self, rows: int, ns: int) -> None:
        self.batches[min(rows, _LARGEST_BATCH)].add(ns)
        self.last_batch_ms = time.time_ns() // 10**6

    def add_success(self, rows: int, queue_ns: int, worker_ns: int, compute_ns: int) -> None:
        """Count a request. `worker_ns` is its round trip to the worker, including `compute_ns`."""
        self.rows += rows
        self.stages["success"].add(queue_ns + worker_ns)
        self.stages["queue"].add(queue_ns)
        self.stages["compute_input"].add(max(worker_ns - compute_ns, 0))
        self.stages["compute_infer"].add(compute_ns)
        self.stages["compute_output"].add(0)
        self.buckets[bisect_left(BUCKET_SECONDS, (queue_ns + worker_ns) / 1e9)] += 1

    @property
    def executions(self) -> int:
        return sum(total.count for total in self.batches.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "last_inference": self.last_batch_ms,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {name: vars(total) for name, total in self.stages.items()},
            "batch_stats": [
                {
                    "batch_size": size,
                    **dict.fromkeys(_COMPUTE_STAGES, vars(Total(total.count))),
                    "compute_infer": vars(total),
                }
                for size, total in sorted(self.batches.items())
            ],
        }


class StageStatistics:
    """What each stage of a served cascade has answered, and what the audits have found."""

    def __init__(self, name: str, info: BundleInfo) -> None:
        assert info.cascade
        self._name, self._info = name, info
        self.answers = dict.fromkeys(info.cascade.stage_names, 0)
        self.audited = self.disagreements = 0
        self._start_window()

    def _start_window(self) -> None:
        self._window, self._has_warned = Counter[str](), False

    def add_answers(self, counts: Sequence[int]) -> None:
        for name, count in zip(self.answers, counts, strict=True):
            self.answers[name] += count
        self._window.update(answers=sum(counts), early=sum(counts[:-1]))

    def add_audit(self, has_disagreed: bool) -> None:
        self.audited, self.disagreements = self.audited + 1, self.disagreements + has_disagreed
        window = self._window
        window.update(audited=1, disagreements=int(has_disagreed))
        early_share = window["early"] / max(window["answers"], 1)
        audit = Audit.of(self._info, early_share, window["audited"], window["disagreements"])
        if audit.is_past_bound and not self._has_warned:
            self._has_warned = True
            progress.warn(audit.warning(self._name))
        if window["audited"] >= _AUDIT_WINDOW:
            self._start_window()
