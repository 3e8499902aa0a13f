"""Prometheus metrics, which are read from each model's statistics when they are scraped."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, core, generate_latest
from prometheus_client.registry import Collector

from toolkit.hardware import detect
from toolkit.models.tuned import tuned_cpu
from toolkit.serving.catalog import Catalog
from toolkit.serving.served_model import ServedModel
from toolkit.serving.statistics import BUCKET_SECONDS, StageStatistics

_LABELS = ("model", "version")
# Each metric's help text, and the function that reads it from a model.
_Readers = dict[str, tuple[str, Callable[[ServedModel], float]]]
_COUNTERS: _Readers = {
    "inferences": ("Rows answered.", lambda m: m.statistics.rows),
    "batches": ("Calls of the model.", lambda m: m.statistics.executions),
    "queue_seconds": (
        "Time that requests waited.",
        lambda m: m.statistics.stages["queue"].ns / 1e9,
    ),
    "worker_restarts": ("Workers that died or hung.", lambda m: m.statistics.restarts),
}
_GAUGES: _Readers = {
    "queue_length": ("Requests that are waiting.", lambda m: m.queued),
    "workers": ("Workers that are up.", lambda m: m.worker_count),
}


class Metrics(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._registry = catalog, CollectorRegistry()
        self._cpu = detect().name
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[core.Metric]:
        models = {(model.name, model.plan.version): model for model in self._catalog}
        for kind, readers in (
            (core.CounterMetricFamily, _COUNTERS),
            (core.GaugeMetricFamily, _GAUGES),
        ):
            for name, (help_text, read) in readers.items():
                family = kind(f"toolkit_{name}", help_text, labels=_LABELS)
                for labels, model in models.items():
                    family.add_metric(labels, read(model))
                yield family
        requests = core.CounterMetricFamily(
            "toolkit_requests", "Requests, by outcome.", labels=(*_LABELS, "outcome")
        )
        latencies = core.HistogramMetricFamily(
            "toolkit_request_seconds", "Time from entering the queue to the answer.", labels=_LABELS
        )
        bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
        for labels, model in models.items():
            statistics = model.statistics
            for outcome in ("success", "fail"):
                requests.add_metric((*labels, outcome), statistics.stages[outcome].count)
            requests.add_metric((*labels, "refused"), statistics.refused)
            counts = accumulate(statistics.buckets[index] for index in range(len(bounds)))
            buckets = list(zip(bounds, counts, strict=True))
            latencies.add_metric(labels, buckets, statistics.stages["success"].ns / 1e9)
        yield from (requests, latencies, _descriptions(models, self._cpu))
        if cascades := {labels: model.stages for labels, model in models.items() if model.stages}:
            yield from _cascade_metrics(cascades)


def _descriptions(models: Mapping[tuple[str, str], ServedModel], cpu: str) -> core.Metric:
    names = ("variant", "backend", "target", "cpu", "bundle", "instances", "threads")
    family = core.GaugeMetricFamily(
        "toolkit_model_info", "What each model runs as.", labels=(*_LABELS, *names)
    )
    for labels, model in models.items():
        plan, info = model.plan, model.info
        made_for = tuned_cpu(info) or info.target
        values = (info.variant, plan.backend.name, made_for.name if made_for else "", cpu)
        layout = map(str, plan.layout.shape)
        family.add_metric((*labels, *values, plan.bundle.checksum[:16], *layout), 1)
    return family


def _cascade_metrics(cascades: Mapping[tuple[str, str], StageStatistics]) -> list[core.Metric]:
    by_stage = (*_LABELS, "stage")
    answers, shares, audited, disagreements = families = (
        core.CounterMetricFamily("toolkit_stage_answers", "Rows, by stage.", labels=by_stage),
        core.GaugeMetricFamily("toolkit_stage_share", "Each stage's share.", labels=by_stage),
        core.CounterMetricFamily("toolkit_audited", "Early answers checked.", labels=_LABELS),
        core.CounterMetricFamily(
            "toolkit_audit_disagreements", "Those that the last stage disputed.", labels=_LABELS
        ),
    )
    for labels, own in cascades.items():
        for stage, count in own.answers.items():
            answers.add_metric((*labels, stage), count)
            shares.add_metric((*labels, stage), count / max(sum(own.answers.values()), 1))
        audited.add_metric(labels, own.audited)
        disagreements.add_metric(labels, own.disagreements)
    return list(families)
