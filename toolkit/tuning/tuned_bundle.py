"""Saving the chosen candidate as a Bundle that carries its settings and its evidence."""

from pathlib import Path
from typing import Literal, cast

from toolkit.bundle import Accuracy, Bundle, Tuning
from toolkit.hardware import default_threads
from toolkit.models.archives import write_output
from toolkit.models.store import record_accuracy, stored_as_it_is
from toolkit.models.tuned import machine_kind
from toolkit.results.records import TuneResult
from toolkit.results.statistics import binomial_upper_bound
from toolkit.tuning.timing import Setting


def save(setting: Setting, result: TuneResult, output: Path | None) -> Path:
    """Write the Bundle to `output`, or else to the store, and return its path."""
    bundle, layout, machine = setting.trial.bundle, setting.layout, result.machine
    assert bundle
    tuning = Tuning(
        goal=cast(Literal["latency", "throughput"], result.goal),
        backend=setting.backend.name,
        threads=layout.threads,
        instances=layout.instances,
        batch=setting.batch,
        machine=machine.summary(),
        machine_kind=machine_kind(machine),
        is_widest=layout.threads == default_threads(machine) and layout.instances == 1,
        max_changed=_audit_bound(result),
        evidence={key: value for key, value in result.to_json().items() if key != "path"},
    )
    accuracy = _accuracy(result)
    info = bundle.info.model_copy(
        update={"tuning": tuning, "accuracy": accuracy or bundle.info.accuracy}
    )
    if accuracy and result.metric != "agreement":
        record_accuracy(bundle, accuracy)
    if output:
        write_output(Bundle(bundle.path, info), output)
        return output
    return stored_as_it_is("tuned", Bundle(bundle.path, info)).path


def _audit_bound(result: TuneResult) -> float | None:
    """Return a cascade's guarantee, or else the 95% bound on the answers that it changed."""
    found = result.chosen.confirmed
    if not (result.chosen.stages and found):
        return None
    if result.guarantee:
        return result.guarantee.max_changed
    return binomial_upper_bound(round(found.changed * found.samples / 100), found.samples)


def _accuracy(result: TuneResult) -> Accuracy | None:
    found = result.chosen.confirmed
    if found is None or result.chosen.variant == "float":
        return None
    return Accuracy.of(result.split.data, result.metric, found)
