"""Reading the options of bench and eval that take one value or a list of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.backends import Backend, backend_named
from toolkit.errors import InputError, flag_for
from toolkit.techniques import variant_named

Names = str | Sequence[str] | None


def as_list(values: object) -> list[Any]:
    """Return one value, or several, as a list."""
    if isinstance(values, np.ndarray):
        values = values.tolist()
    return list(values) if isinstance(values, list | tuple | range) else [values]


def split_names(names: Names) -> list[str]:
    return names.split(",") if isinstance(names, str) else list(names or ())


def variants_named(names: Names) -> list[str]:
    return [variant_named(name) for name in split_names(names)]


def backends_named(names: Names) -> list[Backend]:
    return [backend_named(name) for name in split_names(names)]


def refuse_given(options: Mapping[str, Any], cause: str, hint: str) -> None:
    """Refuse the first of these options that has a value. `cause` follows its flag."""
    for name, value in options.items():
        # A switch that is off was not given, unless it has a third state.
        is_off = value is False and name != "normalize"
        if not is_off and as_list(value) not in ([], [None], [""], [{}]):
            raise InputError(f"{flag_for(name)} {cause}", hint)
