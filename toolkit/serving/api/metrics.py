"""Prometheus metrics for each model, read from its statistics when they are asked for."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from toolkit.serving.catalog import Catalog
from toolkit.serving.served import Served
from toolkit.serving.statistics import BUCKET_SECONDS

_LABELS = ("model", "version")
_Reading = tuple[str, Callable[[Served], float]]
_COUNTERS: dict[str, _Reading] = {
    "inferences": ("Rows answered.", lambda own: own.statistics.rows),
    "batches": ("Calls of the model.", lambda own: own.statistics.executions),
    "queue_seconds": (
        "Time that requests waited.",
        lambda own: own.statistics.stages["queue"].ns / 1e9,
    ),
    "worker_restarts": ("Workers that died or hung.", lambda own: own.statistics.restarts),
}
_GAUGES: dict[str, _Reading] = {
    "queue_length": ("Requests that are waiting.", lambda own: own.queued),
    "workers": ("Workers that are up.", lambda own: own.workers),
}


class Metrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._registry = catalog, CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        models = {(own.plan.name, own.plan.version): own for own in self._catalog}
        for kind, readings in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (meaning, read) in readings.items():
                family = kind(f"toolkit_{name}", meaning, labels=_LABELS)
                for labels, served in models.items():
                    family.add_metric(labels, read(served))
                yield family
        requests = CounterMetricFamily(
            "toolkit_requests", "By outcome.", labels=(*_LABELS, "outcome")
        )
        times = HistogramMetricFamily(
            "toolkit_request_seconds", "From the queue to the answer.", labels=_LABELS
        )
        bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
        for labels, served in models.items():
            own = served.statistics
            counts = {name: own.stages[name].count for name in ("success", "fail")}
            for outcome, count in (counts | {"refused": own.refused}).items():
                requests.add_metric((*labels, outcome), count)
            within = accumulate(own.buckets[at] for at in range(len(bounds)))
            times.add_metric(
                labels, list(zip(bounds, within, strict=True)), own.stages["success"].ns / 1e9
            )
        yield from (requests, times)
