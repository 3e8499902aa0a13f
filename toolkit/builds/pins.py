"""The versions that a project's lock holds an image's packages to, while that image is built."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_pins: ContextVar[Mapping[str, str] | None] = ContextVar("pins", default=None)


@contextmanager
def pinned(versions: Mapping[str, str]) -> Iterator[None]:
    token = _pins.set(versions)
    try:
        yield
    finally:
        _pins.reset(token)


def pins_beside(wanted: Iterable[str]) -> dict[str, str]:
    """Return the pins by package name. One that contradicts what is `wanted` gives way to that."""
    pins = dict(_pins.get() or {})
    for text in wanted:
        # The path of a wheel is not a requirement.
        with suppress(InvalidRequirement):
            need = Requirement(text)
            name = canonicalize_name(need.name)
            if name in pins and not need.specifier.contains(pins[name], prereleases=True):
                del pins[name]
    return pins
