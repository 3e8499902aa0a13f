"""Accuracy-aware quantization: make an int8 model, compare it with float, and repair it.

A repair gives the layers at fault wider ranges or finer scales, or leaves them in float.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from toolkit import progress
from toolkit.agreement.comparison import Compared
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.bundle import Bundle, BundleInfo, Repair, SelfCheck
from toolkit.compression.calibration.context import CalibrationContext
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.fitted import compress_and_refit
from toolkit.compression.jobs import QuantizeSettings
from toolkit.compression.pruning.plan import Cut
from toolkit.compression.quantization.check import Fault, Reference, saved_kinds, split
from toolkit.compression.quantization.equalize import equalize
from toolkit.compression.quantization.marks import LayerMarks, marked_clone
from toolkit.compression.quantization.matmuls import keep_minor_matmuls_in_float
from toolkit.compression.quantization.plain import calibrate, quantize_plain
from toolkit.compression.quantization.sensitivity import SensitivityAnalysis, int8_layers
from toolkit.compression.saving import save_variant
from toolkit.graph.storage import release_weights

_MAX_REPAIRS = 4
# Pruning loses accuracy on purpose, so a pruned model's outputs may lose this many times as much.
_PRUNED_SLACK = 5
# A pruned model is repaired only if int8 alone gives this noise-to-signal power ratio (13 dB SNR).
_PRUNED_ERROR = 0.05


@dataclass(frozen=True)
class _Attempt:
    """An int8 model, and how it compared with float."""

    model: ir.Model
    info: BundleInfo
    outputs: list[Compared]
    # The outputs that lose more than they may, the worst first.
    faults: list[Fault]
    # The layers that were left in float or given wider ranges.
    marks: LayerMarks
    repairs: tuple[Repair, ...]

    @property
    def closeness(self) -> float:
        """The worst output's allowed error over its actual error, or 1 if the model passes."""
        return self.faults[0].allowed_share if self.faults else 1.0


@dataclass(frozen=True)
class _Quantizer:
    """What all the attempts at one model have in common."""

    context: CalibrationContext
    settings: QuantizeSettings
    # The pruning plan, which is empty if the model is only quantized.
    cuts: Mapping[str, Cut]
    reference: Reference

    def attempt(self, marks: LayerMarks, repairs: tuple[Repair, ...] = ()) -> _Attempt:
        context, settings, source = self.context, self.settings, self.context.bundle
        model = marked_clone(context.model, marks)
        if self.cuts or settings.method != "plain":
            info = compress_and_refit(context, model, self.cuts, settings)
        else:
            needs_ranges = source.info.convolutional
            ranges = calibrate(source, model, context.calibration) if needs_ranges else None
            info = quantize_plain(source.info, model, settings, ranges)
        with progress.step("Comparing int8 with float"):
            outputs = self.reference.compare(model)
        slack = _PRUNED_SLACK if self.cuts else 1
        faults = self.reference.faults(outputs, settings.max_drop, slack=slack)
        return _Attempt(model, info, outputs, faults, marks, repairs)


def quantize_and_check(
    source: Bundle,
    folder: Path,
    settings: QuantizeSettings,
    calibration: Calibration,
    cuts: Mapping[str, Cut],
) -> Bundle:
    """Make an int8 Bundle, and save its self-check in it even if that failed.

    `cuts` is the pruning plan, and may be empty.
    """
    with blaming_the_model(f"fit {source.info.name} to {calibration}"):
        context = CalibrationContext(source, calibration)
        samples = split(calibration, context.flops)
        context.calibration = samples.calibration
        if source.info.convolutional:
            keep_minor_matmuls_in_float(context)
        if source.info.convolutional and (cuts or settings.method != "plain"):
            equalize(context)
        layer_flops = int8_layers(context)
        reference = Reference(source, context.model, samples.checking, kinds=None)
        best = _best_attempt(_Quantizer(context, settings, cuts, reference), layer_flops)
    release_weights(context.model)
    in_int8 = sum(flops for name, flops in layer_flops.items() if best.marks.get(name) != "float")
    check = SelfCheck(
        samples=reference.samples,
        held_back=min(samples.held_back, reference.samples),
        outputs=tuple(output.summary() for output in best.outputs),
        repairs=best.repairs,
        int8_share=round(in_int8 / max(sum(layer_flops.values()), 1), 3),
        failure=best.faults[0].message if best.faults else None,
    )
    assert best.info.quantization
    changes = {
        "quantization": best.info.quantization.model_copy(update={"check": check}),
        "output_kinds": saved_kinds(source, reference.recording.kinds),
    }
    return save_variant(source, folder, best.model, best.info.model_copy(update=changes))


def _best_attempt(quantizer: _Quantizer, layer_flops: Mapping[str, int]) -> _Attempt:
    """Return the first attempt that passes, or else the closest."""
    best = last = quantizer.attempt({})
    earlier: tuple[Repair, ...] = ()
    if last.faults and quantizer.settings.method == "static" and not quantizer.cuts:
        # The `fitted` method differs from `static` only in scaling each matmul's rows separately.
        quantizer = replace(quantizer, settings=replace(quantizer.settings, method="fitted"))
        earlier = (Repair(layers=(), remedy="per-row", output=last.faults[0].compared.kind.name),)
        release_weights(last.model)
        best = last = quantizer.attempt({}, earlier)
    if not last.faults:
        return last
    kinds, bits = quantizer.reference.recording.kinds, quantizer.settings.weight_bits
    analysis = SensitivityAnalysis(quantizer.context, layer_flops, kinds, bits)
    for _ in range(_MAX_REPAIRS):
        faults = last.faults
        if quantizer.cuts:
            faults = [fault for fault in faults if analysis.error_in(fault) > _PRUNED_ERROR]
        if not faults:
            break
        progress.note(f"In int8, {faults[0].message}. Looking for the cause.")
        if not analysis.choose_remedies(faults) or analysis.marks() == last.marks:
            break
        last = quantizer.attempt(analysis.marks(), (*earlier, *analysis.repairs()))
        best, worse = (last, best) if last.closeness > best.closeness else (best, last)
        release_weights(worse.model)
    return best
