"""The processor for the rows of a table, which estimators and boosted trees take."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.formats.estimators import underscored
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, Feed, rows
from toolkit.data.bad_rows import Faults
from toolkit.data.examples import with_own_label_places
from toolkit.data.tables import Fault, position_names
from toolkit.errors import InputError, plural, suggest
from toolkit.processors.base import Processor, is_one_record
from toolkit.processors.runner import BatchRunner, index_ranges

_BATCH = 1024
_TIMED_ROWS = 4096
_MAX_EXAMPLE_WIDTH = 50


def _with_whole_numbers(examples: Examples, places: Sequence[int]) -> Examples:
    """Make 3.0 the category "3". An array has only floats, and CatBoost is fitted on none."""
    if not any(isinstance(row[at], float) for row in examples.inputs for at in places):
        return examples
    cells = [list(row) for row in examples.inputs]
    for row, at in product(cells, places):
        if isinstance(row[at], float) and row[at].is_integer():
            row[at] = int(row[at])
    return replace(examples, inputs=tuple(map(tuple, cells)))


class TableProcessor(Processor):
    """Fills the input `X` with a table's numbers, and the input `texts` with its texts."""

    batch_sizes = (1, 16, 128, 1024, 8192)
    runs_batches_in_parallel = takes_sequences = False
    varies_timed_inputs = True

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        info = bundle.info
        if info.table is None:
            raise InputError(
                f"{info.task} is for scikit-learn estimators, and {info.name} is none.",
                "Leave out --task, and give its inputs in an .npz file.",
            )
        self.table = info.table

    @property
    def can_batch(self) -> bool:
        return True

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return rows.read_rows(path, columns)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        feeds = [rows.feed_rows(path, columns) for path in arguments]
        chunks = (chunk for feed in feeds for chunk in feed.chunks)
        return Feed(chunks, sum(feed.count or 0 for feed in feeds))

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        return rows.feed_rows(source, columns)

    @classmethod
    def read_chunks(cls, path: Path, columns: Columns) -> Iterable[Examples]:
        return rows.read_row_chunks(path, columns)

    @classmethod
    def is_one_input(cls, given: Any) -> bool:
        return is_one_record(given)

    def faults(self, examples: Examples) -> Faults:
        if examples.names:
            # If the table lacks a column, no row is to blame.
            self._positions(examples)
        faults, suspects = {}, [range(len(examples))]
        while suspects:
            part = suspects.pop()
            try:
                self.batch(examples.take(part))
            except InputError as error:
                if len(part) == 1:
                    faults[part[0]] = Fault(rows.place_of(examples, part[0]), error.message)
                else:
                    suspects += [part[: len(part) // 2], part[len(part) // 2 :]]
        return faults

    def display_inputs(self, examples: Examples) -> Sequence[Any]:
        return [rows.place_of(examples, index) for index in range(len(examples))]

    def with_usual_labels(self, chunks: Iterable[Examples]) -> Iterator[Examples]:
        """Take the labels from a spare column with a usual name, and check all the other cells."""

        def labelled(chunk: Examples) -> Examples:
            position = None if chunk.labels else self._label_position(chunk)
            # The label of a row that is skipped must not stay among those of other chunks.
            chunk = with_own_label_places(chunk)
            return chunk if position is None else rows.labelled_by(chunk, position)

        for skips, group in groupby(map(labelled, chunks), lambda chunk: chunk.skip_bad_rows):
            for chunk in self.without_bad_rows(group) if skips else group:
                self.batch(chunk)
                yield chunk

    def _label_position(self, examples: Examples) -> int | None:
        has_spare = len(examples.names or ()) > self.table.width or self.table.names
        return rows.usual_label(examples, self.table.names or ()) if has_spare else None

    def _goes_by_position(self, examples: Examples) -> bool:
        """Whether the data has no header, and just as many columns as the model has names for."""
        names, width = set(examples.names or ()), self.table.width
        # One more column may have held the labels.
        is_unnamed = names <= set(position_names(width + 1)) - set(self.table.names or ())
        return is_unnamed and len(names) == width

    def _positions(self, examples: Examples) -> dict[int, int]:
        """Return where each of the model's columns stands in a row of the data."""
        table, name = self.table, self.info.name
        if table.names and examples.names and not self._goes_by_position(examples):
            read = {c: n for c, n in enumerate(table.names) if c not in table.unread_columns}
            found = rows.columns_called(examples, table.names)
            if table.boosted_trees and len(found) < len(table.names):
                respelt = replace(examples, names=tuple(map(underscored, examples.names)))
                found = rows.columns_called(respelt, table.names) | found
            if missing := [column for column in read.values() if column not in found]:
                raise InputError(
                    f"{examples.source} has no column {missing[0]!r}, which {name} needs.",
                    f"Its columns are {', '.join(examples.names[:20])}.",
                )
            return {index: found[column] for index, column in read.items()}
        label = self._label_position(examples)
        for index, row in enumerate(examples.inputs):
            if len(row) - (label is not None) != table.width:
                raise InputError(
                    f"{rows.place_of(examples, index)}, has {plural(len(row), 'column')}, and "
                    f"{name} takes {table.width}.",
                    "Give just those, in order. Name a column of labels with --label-column.",
                )
        return dict(enumerate(at for at in range(len(examples.inputs[0])) if at != label))

    def batch(self, examples: Examples) -> Tensors:
        positions, table = self._positions(examples), self.table
        tensors: dict[str, NDArray[Any]] = {}
        if table.number_columns:
            numbers = rows.numbers_in(examples, [positions[c] for c in table.number_columns])
            tensors["X"] = numbers.astype(self.info.inputs[0].dtype, copy=False)
        if table.text_columns:
            places = [positions[c] for c in table.text_columns]
            given = _with_whole_numbers(examples, places) if table.boosted_trees else examples
            tensors["texts"] = rows.texts_in(given, places)
        for name, cells in tensors.items():
            columns = table.text_columns if name == "texts" else table.number_columns
            self._check_cells(examples, cells, columns, positions)
        return tensors

    def _check_cells(
        self,
        examples: Examples,
        cells: NDArray[Any],
        columns: Sequence[int],
        positions: dict[int, int],
    ) -> None:
        """Refuse the cells that the estimator would. `cells` holds these columns of the model."""
        gaps = cells == "" if cells.dtype.kind == "U" else ~np.isfinite(cells)
        wrong = gaps & np.isin(columns, self.table.needed_columns) if gaps.any() else gaps.copy()
        for column, known in self.table.categories.items():
            if column in columns:
                index = columns.index(column)
                wrong[:, index] |= ~(gaps[:, index] | np.isin(cells[:, index], known))
        if not wrong.any():
            return
        row, index = np.argwhere(wrong)[0].tolist()
        cell, name = rows.cell_of(examples, row, positions[columns[index]]), self.info.name
        if gaps[row, index]:
            raise InputError(
                f"{cell}, and {name} needs a value there.",
                "Fill it in, or fit the estimator with an imputer.",
            )
        raise InputError(
            f"{cell}, a category that {name} was not fitted on.",
            suggest(str(cells[row, index]), map(str, self.table.categories[columns[index]])),
        )

    def run(self, runner: BatchRunner, examples: Examples) -> Tensors:
        """Return the model's outputs for all the rows."""
        count, size = len(examples), max(runner.max_rows or runner.tuned_batch or 0, _BATCH)
        batches = ((part, self.batch(examples.take(part))) for part in index_ranges(count, size))
        found = [outputs for _, outputs in runner.run(batches, count, count)]
        return {name: np.concatenate([outputs[name] for outputs in found]) for name in found[0]}

    def varied_batches(self, batch: int) -> list[Tensors]:
        """A tree's time depends on its rows, and the CPU would learn a repeated row's branches."""
        random = np.random.default_rng(0)
        return [self._made_up_rows(batch, random) for _ in range(max(_TIMED_ROWS // batch, 2))]

    def _made_up_rows(self, count: int, random: np.random.Generator) -> Tensors:
        """Return new rows, each of whose cells is drawn from its column of the reference inputs."""
        return {
            name: np.take_along_axis(
                pool, random.integers(len(pool), size=(count, pool.shape[1])), 0
            )
            for name, pool in self._reference_rows.items()
        }

    @cached_property
    def _reference_rows(self) -> Tensors:
        return self.reference_inputs()[-1]

    def write_sample(self, folder: Path, count: int, length: int | None) -> Path:
        table, drawn = self.table, self._made_up_rows(count, np.random.default_rng(0))
        cells = np.zeros((count, table.width), object)
        for name, columns in (("X", table.number_columns), ("texts", table.text_columns)):
            if columns:
                cells[:, columns] = drawn[name]
        with (path := folder / "made-up.csv").open("w", newline="", encoding="utf-8") as stream:
            header = table.names or [f"x{index}" for index in range(table.width)]
            csv.writer(stream).writerows([header, *cells.tolist()])
        return path

    def example_instance(self) -> Any:
        table = self.table
        if table.width > _MAX_EXAMPLE_WIDTH or table.unread_columns:
            return None
        inputs = self.reference_inputs()[0]
        numbers = [float(f"{cell:.3g}") for cell in inputs.get("X", [[]])[0]]
        row: dict[int, Any] = dict(zip(table.number_columns, numbers, strict=True))
        row |= zip(table.text_columns, map(str, inputs.get("texts", [[]])[0]), strict=True)
        return [row[column] for column in sorted(row)]

    def unused_keys(self, keys: Sequence[str]) -> list[str]:
        columns = {name.casefold() for name in self.table.names or keys}
        return super().unused_keys([key for key in keys if key.casefold() not in columns])
