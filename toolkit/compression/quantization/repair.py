"""Making an int8 Bundle that is compared with float, and mended where it is too far off."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from toolkit import progress
from toolkit.agreement.comparison import Compared
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import Bundle, Repair, SelfCheck, Target
from toolkit.compression.calibration.context import Subject
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.fitted import Change, fitted
from toolkit.compression.quantization.check import Fault, Reference, saved_kinds, split
from toolkit.compression.quantization.equalize import equalize
from toolkit.compression.quantization.quantize import calibrated, derive, weight_bits
from toolkit.compression.quantization.sensitivity import Sensitivity, int8_layers
from toolkit.graph.index import copy_of
from toolkit.graph.marks import LayerMarks, set_marks

_MAX_REPAIRS = 4
# Pruning loses accuracy on purpose, so int8 is suspected only at this many times the limits.
_PRUNED_SLACK = 5
# int8 is at fault in a pruned model if it causes this much error by itself (13 dB).
_PRUNED_ERROR = 0.05


@dataclass(frozen=True)
class _Attempt:
    model: onnx.ModelProto
    changes: dict[str, Any]
    outputs: list[Compared]
    faults: list[Fault]
    marks: LayerMarks
    repairs: tuple[Repair, ...] = ()

    @property
    def closeness(self) -> float:
        return self.faults[0].allowed_share if self.faults else 1.0


def checked_int8(
    bundle: Bundle,
    folder: Path,
    calibration: Calibration,
    target: Target,
    change: Change | None,
    max_drop: float | None,
) -> Bundle:
    """The job. With no `change`, the recipe is plain. The Bundle records a check that failed."""
    with blaming_the_model(f"fit {bundle.info.name} to {calibration}"):
        subject = Subject(bundle, calibration)
        parts = split(calibration, subject.flops)
        subject.calibration = parts.calibration
        if change and bundle.info.convolutional:
            equalize(subject)
        layers = int8_layers(bundle, subject.graph, subject.shapes)
        reference = Reference(bundle, subject.model, parts.checking, None)
        maker = _Maker(subject, target, change, reference, max_drop)
        best = _mended(maker, layers)
    check = SelfCheck(
        samples=reference.samples,
        held_back=min(parts.held_back, reference.samples),
        outputs=tuple(own.summary() for own in best.outputs),
        repairs=best.repairs,
        int8_share=_int8_share(layers, best.marks),
        failure=best.faults[0].words if best.faults else None,
    )
    changes = best.changes | {
        "quantization": best.changes["quantization"].model_copy(update={"check": check}),
        "output_kinds": saved_kinds(bundle, reference.recording.kinds),
    }
    return derive(bundle, folder, best.model, **changes)


@dataclass(frozen=True)
class _Maker:
    subject: Subject
    target: Target
    change: Change | None
    reference: Reference
    max_drop: float | None

    @property
    def is_pruned(self) -> bool:
        return bool(self.change and self.change.cuts)

    def attempt(self, marks: LayerMarks, repairs: tuple[Repair, ...] = ()) -> _Attempt:
        subject, model = self.subject, copy_of(self.subject.model)
        set_marks(model, marks)
        if self.change:
            model, changes = fitted(subject, model, self.change)
        else:
            changes = calibrated(subject.bundle, model, self.target, subject.calibration)
        with progress.step("Comparing int8 with float"):
            outputs = self.reference.compare(model)
        slack = _PRUNED_SLACK if self.is_pruned else 1
        faults = self.reference.faults(outputs, self.max_drop, slack=slack)
        return _Attempt(model, changes, outputs, faults, marks, repairs)


def _mended(maker: _Maker, layers: Mapping[str, int]) -> _Attempt:
    """The first attempt that passes, or else the closest."""
    best = last = maker.attempt({})
    earlier: tuple[Repair, ...] = ()
    if last.faults and maker.change and maker.change.static_products and not maker.is_pruned:
        maker = replace(maker, change=replace(maker.change, static_products=False))
        earlier = (Repair(layers=(), remedy="per-row", output=last.faults[0].compared.kind.name),)
        best = last = maker.attempt({}, earlier)
    if not last.faults:
        return last
    subject, kinds = maker.subject, maker.reference.recording.kinds
    sensitivity = Sensitivity(
        subject.bundle, subject.model, layers, subject.calibration, kinds, weight_bits(maker.target)
    )
    for _ in range(_MAX_REPAIRS):
        faults = last.faults
        if maker.is_pruned:
            faults = [own for own in faults if sensitivity.error_in(own) > _PRUNED_ERROR]
        if not faults:
            break
        progress.note(f"In int8, {faults[0].words}. Looking for the cause.")
        if not sensitivity.mend(faults) or sensitivity.marks() == last.marks:
            break
        last = maker.attempt(sensitivity.marks(), (*earlier, *sensitivity.repairs()))
        best = last if last.closeness > best.closeness else best
    return best


def _int8_share(layers: Mapping[str, int], marks: LayerMarks) -> float:
    held = sum(flops for name, flops in layers.items() if marks.get(name) != "float")
    return round(held / max(sum(layers.values()), 1), 3)
