"""An output's kind, which decides how a variant's answers are compared with float's."""

import re
from typing import Literal, Self, get_args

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
