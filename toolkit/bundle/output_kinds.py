"""An output's kind, which decides how a variant's answers are compared with float's."""

import re
from typing import Literal, Self, get_args

from pydantic import Field

from toolkit.bundle.record import Record
from toolkit.errors import InputError, suggest

Kind = Literal["classes", "scores", "values", "embedding", "ignore"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class OutputKind(Record):
    """The kind of an output, or of some of its channels."""

    output: str
    kind: Kind
    # The axis that holds the classes or the channels.
    axis: int | None = None
    # Whether the user named the kind. Otherwise toolkit worked it out.
    is_given: bool = False
    # The first channel and the one after the last, where the output holds several things.
    channels: tuple[int, int] | None = None
    # What the graph says: the channels that one input of a concatenation brings, the operator that
    # makes them, and whether the model picks and sorts the rows, as non-maximum suppression does.
    joined_channels: tuple[int, int] | None = None
    activation: Literal["sigmoid", "softmax"] | None = None
    is_selected: bool = False
    # Whether the values are logits, which a sigmoid turns into scores.
    is_logit: bool = False
    # Other kinds that fit float's answers too.
    alternatives: tuple[Kind, ...] = ()

    @property
    def name(self) -> str:
        """The output's name, with the slice that selects the channels."""
        if self.channels is None or self.axis is None:
            return self.output
        return f"{self.output}[{':, ' * self.axis}{self.channels[0]}:{self.channels[1]}]"

    def __str__(self) -> str:
        """The kind as `--output-kind` takes it."""
        has_axis = self.kind == "classes" and self.axis is not None
        return f"classes:{self.axis}" if has_axis else self.kind

    @classmethod
    def given(cls, output: str, text: str) -> Self:
        """Read the KIND of `--output-kind NAME=KIND`."""
        name, colon, axis = str(text).strip().partition(":")
        kind = next((own for own in KINDS if own == name.lower()), None)
        if kind is None:
            raise InputError(f"There is no output kind named {name!r}.", suggest(name, KINDS))
        if colon and (kind != "classes" or not re.fullmatch(r"-?[0-9]{1,2}", axis)):
            raise InputError(
                f"{text!r} is not an output kind.",
                "Only classes takes an axis, which is a number, as in classes:1.",
            )
        return cls(output=output, kind=kind, axis=int(axis) if colon else None, is_given=True)


class OutputAgreement(Record):
    """How well an output, or some of its channels, agrees with the baseline's, in points."""

    name: str
    kind: Kind
    axis: int | None = None
    channels: tuple[int, int] | None = None
    # These are None for an output that is ignored.
    agreement: float | None = None
    snr_db: float | None = None
    # The agreement under each other kind that the output could be.
    alternatives: dict[Kind, float] = Field(default={})
    # Why a low agreement would not prove that the model is worse.
    doubt: str | None = None

    @property
    def is_certain(self) -> bool:
        """Whether the figure holds, to a point, whatever the output turns out to be."""
        least = min(self.alternatives.values(), default=100)
        return self.agreement is None or least >= self.agreement - 1

    def is_within(self, max_drop: float) -> bool | None:
        """Whether it loses at most `max_drop` points, or None if that cannot be told."""
        figures = [] if self.agreement is None else [self.agreement, *self.alternatives.values()]
        # Rounding must not fail a drop that equals the limit.
        within = [100 - figure <= max_drop + 1e-9 for figure in figures]
        return True if all(within) else None if any(within) or self.doubt else False

    @property
    def uncertainty(self) -> str | None:
        """Why the figure may mislead, and the option that would settle it."""
        if self.doubt or self.is_certain:
            return self.doubt
        kind, least = min(self.alternatives.items(), key=lambda pair: pair[1])
        return (
            f"If {self.output_kind.name} holds {kind}, its agreement is {least:.1f}. Say which it "
            f"is with --output-kind {self.name}={self.kind} or {self.name}={kind}."
        )

    @property
    def output_kind(self) -> OutputKind:
        return OutputKind(output=self.name, kind=self.kind, axis=self.axis, channels=self.channels)

    def __str__(self) -> str:
        figures = [] if self.agreement is None else [f"agreement {self.agreement:.1f}"]
        figures += [] if self.snr_db is None else [f"{self.snr_db:.0f} dB"]
        return f"{self.output_kind.name} ({', '.join([self.kind, *figures])})"
