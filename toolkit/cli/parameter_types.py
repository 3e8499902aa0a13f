"""Parsing and completing the values of options, such as lists, durations and NAME=VALUE pairs."""

import re
from collections.abc import Callable
from typing import Any

import click

from toolkit.durations import seconds_in


class CommaList(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A comma-separated list. With `numbers`, each item is a positive integer or in `words`."""

    name = "list"

    def __init__(self, *, numbers: bool = False, words: tuple[str, ...] = ()) -> None:
        self._numbers, self._words = numbers, words

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items = [item.strip() for item in str(value).split(",") if item.strip()]
        if not items:
            self.fail("the list is empty.", param, ctx)
        if not self._numbers:
            return items
        for item in items:
            if item not in self._words and not re.fullmatch(r"0*[1-9][0-9]{0,6}", item):
                allowed = " or ".join(["a whole number from 1 to 9,999,999", *self._words])
                self.fail(f"{item!r} is not {allowed}.", param, ctx)
        return [item if item in self._words else int(item) for item in items]


class Duration(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A time with a unit, such as `30s`, which is converted to seconds."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (seconds := seconds_in(str(value))):
            self.fail(f"{value!r} is not a duration with a unit, such as 30s or 2m.", param, ctx)
        return seconds


def parse_shapes(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    shapes = {}
    for value in filter(None, ",".join(values).split(",")):
        name, _equals, sizes = value.rpartition("=")
        if not name or not re.fullmatch(r"[1-9][0-9]{0,6}(x[1-9][0-9]{0,6})*", sizes):
            raise click.BadParameter(f"{value!r} is not of the form NAME=1x3x224x224.")
        shapes[name] = tuple(map(int, sizes.split("x")))
    return shapes


def parse_output_kinds(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for value in values:
        name, _equals, kind = value.rpartition("=")
        if not name or not kind:
            raise click.BadParameter(f"{value!r} is not of the form NAME=KIND, as in out=scores.")
        if kinds.setdefault(name, kind) != kind:
            raise click.BadParameter(f"{name} is given two kinds, {kinds[name]} and {kind}.")
    return kinds


def parse_prices(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> dict[str, float]:
    try:
        pairs = (pair.rsplit("=", 1) for pair in ",".join(values).split(",") if pair)
        return {node_type: float(dollars.lstrip("$")) for node_type, dollars in pairs}
    except ValueError:
        raise click.BadParameter(
            "a price has the form TYPE=DOLLARS, as in m7a.large=0.116."
        ) from None


def parse_task_options(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> dict[str, Any]:
    import json

    options: dict[str, Any] = {}
    for value in values:
        name, equals, text = value.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"{value!r} is not of the form NAME=VALUE, as in stride=64.")
        try:
            options[name] = json.loads(text) if text.startswith("[") else text
        except (ValueError, RecursionError):
            options[name] = text
    return options


def list_completer(names: Callable[[], list[str]]) -> Callable[..., list[str]]:
    """Return a shell completer for the last item of a comma-separated list."""

    def complete(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
        start, comma, last = typed.rpartition(",")
        return [start + comma + name for name in names() if name.startswith(last)]

    return complete


def complete_model(_: click.Context, __: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from toolkit.models.sources.manifests import entries

    names = [name for name in entries() if name.startswith(typed)]
    return names or [CompletionItem(typed, "file")]
