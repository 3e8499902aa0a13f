"""The lists that bench and eval take, and the backends and variants that they expand to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.backends import Backend, backend_named
from toolkit.bundle import variant_named
from toolkit.deploy.executors import Executor

Names = str | Sequence[str] | None


def as_list(values: object) -> list[Any]:
    """One value, or several, as a list."""
    if isinstance(values, np.ndarray):
        values = values.tolist()
    return list(values) if isinstance(values, list | tuple | range) else [values]


def variants_named(names: Names) -> list[str]:
    return [variant_named(name) for name in split_names(names)]


def backends_named(names: Names) -> list[Backend]:
    return [backend_named(name) for name in split_names(names)]


def backends_asked(names: Names, runner: Executor) -> list[Backend]:
    """An image has only its own."""
    return backends_named(names or runner.image_backend)


def split_names(names: Names) -> list[str]:
    return names.split(",") if isinstance(names, str) else list(names or ())
