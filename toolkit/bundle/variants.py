"""The variants of a model, and the records of how one was made."""

from collections.abc import Collection

from toolkit.bundle.record import Record
from toolkit.errors import InputError, suggest

VARIANTS = ("float", "bf16", "int8", "pruned", "pruned-int8")


class Target(Record):
    """The CPU that a recipe was chosen for. It needs one of `any_features`, if there are any."""

    name: str
    any_features: tuple[str, ...] = ()

    def suits(self, features: Collection[str]) -> bool:
        return not self.any_features or any(flag in features for flag in self.any_features)


class Quantization(Record):
    recipe: str
    weight_bits: int | None = None
    calibration: str | None = None
    rows_singly: bool = False


class Pruning(Record):
    """Operations are counted on one input of `shape`, a multiplication and an addition as two."""

    ratio: float
    flops_before: int
    flops_after: int
    parameters_before: int
    parameters_after: int
    shape: tuple[int, ...]
    # What went, in words.
    removed: str
    calibration: str
    # What is left of the pixels or the tokens, if those were pruned.
    positions: str | None = None

    def __str__(self) -> str:
        flops = f"{self.flops_before / 1e9:.3g} to {self.flops_after / 1e9:.3g} GFLOP"
        size = f"{self.parameters_before / 1e6:.3g} to {self.parameters_after / 1e6:.3g} million"
        return f"{self.ratio:.0%} of the compute: {flops}, {size} parameters; {self.removed}"


def variant_named(name: str) -> str:
    if name not in VARIANTS:
        raise InputError(f"There is no variant named {name!r}.", suggest(name, VARIANTS))
    return name


def quantized_elsewhere(rows_singly: bool = False) -> Quantization:
    return Quantization(recipe="quantized elsewhere", rows_singly=rows_singly)


def variant_that_is(*, pruned: object, int8: object) -> str:
    """The name of a changed variant. At least one of the two is true."""
    return "-".join(["pruned"] * bool(pruned) + ["int8"] * bool(int8))
