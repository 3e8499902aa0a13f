"""The records of how a variant was made."""

from collections.abc import Collection
from typing import Literal

from toolkit.bundle.output_kinds import OutputAgreement
from toolkit.bundle.record import Record
from toolkit.errors import plural


class Target(Record):
    """The CPU that a recipe was chosen for. It needs one of `any_features`, if there are any."""

    name: str
    any_features: tuple[str, ...] = ()

    def suits(self, features: Collection[str]) -> bool:
        return not self.any_features or any(flag in features for flag in self.any_features)


class Repair(Record):
    """Layers that the self-check found at fault, and what was done about them."""

    layers: tuple[str, ...]
    remedy: Literal["float", "unclipped", "per-row"]
    # The output that they changed most, and its SNR when they alone were int8.
    output: str
    snr_db: float | None = None

    def __str__(self) -> str:
        names = _short(self.layers[0]) if self.layers else "The matrix products"
        if len(self.layers) > 1:
            names = f"{len(self.layers)} layers from {names} to {_short(self.layers[-1])}"
        done = {
            "float": "kept in float",
            "unclipped": "given wider ranges",
            "per-row": "given a scale for each row",
        }
        if self.snr_db is None:
            return f"{names}: {done[self.remedy]}, as fixed scales changed {self.output} too much"
        cause = f"int8 here alone left {self.output} at {self.snr_db:.0f} dB"
        return f"{names}: {done[self.remedy]}, as {cause}"


def _short(layer: str) -> str:
    """Shorten a name. TensorFlow's converters join the names of fused layers with semicolons."""
    return layer.partition(";")[0]


class SelfCheck(Record):
    """How int8 compared with float on calibration samples, when it was made."""

    samples: int
    # How many of them took no part in calibrating.
    held_back: int
    outputs: tuple[OutputAgreement, ...]
    repairs: tuple[Repair, ...] = ()
    # The share of the layers' operations that are int8, among those that could be.
    int8_share: float = 1.0
    # The output that is still too far from float's, with the figure and the limit.
    failure: str | None = None

    def __str__(self) -> str:
        count = plural(self.samples, "calibration sample")
        unseen = "held back" if self.held_back == self.samples else f"{self.held_back} held back"
        return f"{'failed' if self.failure else 'passed'} against float on {count} ({unseen})"


class Quantization(Record):
    recipe: str
    weight_bits: int | None = None
    calibration: str | None = None
    rows_singly: bool = False
    check: SelfCheck | None = None


class Pruning(Record):
    """Operations are counted on one input of `shape`, a multiplication and an addition as two."""

    ratio: float
    flops_before: int
    flops_after: int
    parameters_before: int
    parameters_after: int
    shape: tuple[int, ...]
    # What was removed, in words.
    removed: str
    calibration: str
    # What is left of the pixels or the tokens, if those were pruned.
    positions: str | None = None

    def __str__(self) -> str:
        flops = f"{self.flops_before / 1e9:.3g} to {self.flops_after / 1e9:.3g} GFLOP"
        size = f"{self.parameters_before / 1e6:.3g} to {self.parameters_after / 1e6:.3g} million"
        return f"{self.ratio:.0%} of the compute: {flops}, {size} parameters; {self.removed}"


def quantized_elsewhere(rows_singly: bool = False) -> Quantization:
    return Quantization(recipe="quantized elsewhere", rows_singly=rows_singly)
