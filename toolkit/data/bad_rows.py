"""Setting bad rows aside for --skip-bad-rows, so that they keep their places and are reported."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from toolkit import progress
from toolkit.data.examples import BadRow, Examples
from toolkit.data.tables import Fault
from toolkit.errors import InputError, plural

_REPORTED = 10

Faults = Mapping[int, Fault]


def without_bad_rows(
    chunks: Iterable[tuple[Examples, Faults]], *, reports: bool = True
) -> Iterator[Examples]:
    """Move each chunk's faulty rows to its `skipped`. Every chunk that results has a good row."""
    held: Examples | None = None
    leading: list[BadRow] = []
    count, messages = 0, list[str]()
    for whole, faults in chunks:
        count += len(faults)
        messages += [faults[row].message for row in sorted(faults)[: _REPORTED - len(messages)]]
        chunk = set_aside(whole, faults)
        if len(chunk):
            if held is not None:
                yield held
            held, leading = replace(chunk, skipped=(*leading, *chunk.skipped)), []
        else:
            leading += chunk.skipped
    if held is None:
        if messages:
            raise InputError(f"Every row is bad. {messages[0]}", "Check how the data is read.")
        return
    if count and reports:
        more = f"\n  and {count - len(messages):,} more." if count > len(messages) else ""
        progress.warn("\n  ".join([f"Skipping {plural(count, 'bad row')}:", *messages]) + more)
    trailing = (replace(row, position=len(held)) for row in leading)
    yield replace(held, skipped=(*held.skipped, *trailing))


def set_aside(examples: Examples, faults: Faults) -> Examples:
    """Move the faulty rows to `skipped`, among those that are there already."""
    if not faults:
        return examples
    good = [row for row in range(len(examples)) if row not in faults]
    added = [
        BadRow(row, fault.place, fault.message, examples.kept[row] if examples.kept else None)
        for row, fault in faults.items()
    ]
    ordered = sorted([*examples.skipped, *added], key=lambda row: row.position)
    rest = examples.take(good)
    labels = set(rest.labels or ())
    return replace(
        rest,
        skipped=tuple(replace(row, position=bisect_left(good, row.position)) for row in ordered),
        label_places={key: place for key, place in rest.label_places.items() if key in labels},
    )


def in_source_order(
    results: Sequence[Any], examples: Examples, stand_in: Callable[[BadRow], Any]
) -> list[Any]:
    """Put a stand-in for each skipped row among the results of the good ones."""
    merged = list(results)
    for row in reversed(examples.skipped):
        merged.insert(row.position, stand_in(row))
    return merged
