"""A table's rows in; classes or values out."""

import csv
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle
from toolkit.bundle.output_kinds import Kind
from toolkit.data import Columns, Examples, Feed, class_indices, rows
from toolkit.data.labels import given_labels
from toolkit.errors import InputError, plural, suggest
from toolkit.tasks.base import Answer, LabelMap, Marks, Options, Prediction, Task
from toolkit.tasks.classify import RankOptions, check_label_count, ranked
from toolkit.tasks.engine import Engine

_BATCH = 1024
# Values agree within this share of their size and of their spread. float32 has seven digits.
_NEAR = 1e-5


class Tabular(Task):
    can_batch = True
    options: ClassVar[type[Options]] = Options

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        if bundle.info.table is None:
            raise InputError(
                f"{self.name} is for scikit-learn estimators, and {bundle.info.name} is none.",
                "Leave out --task, and give its inputs in an .npz file.",
            )
        self.table = bundle.info.table

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return rows.read_rows(path, columns)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        feeds = [rows.feed_rows(path, columns.keep) for path in arguments]
        chunks = (rows.with_kept_cells(own, columns.keep) for feed in feeds for own in feed.chunks)
        return Feed(chunks, sum(feed.count or 0 for feed in feeds))

    def check(self) -> None:
        pass

    def shown(self, examples: Examples) -> Sequence[Any]:
        return [rows.place_of(examples, index) for index in range(len(examples))]

    def posed(self, examples: Examples, label_map: LabelMap) -> Examples:
        at = None if examples.labels else self._label_position(examples)
        examples = examples if at is None else rows.labelled_by(examples, at)
        self.together(examples)
        return examples

    def _label_position(self, examples: Examples) -> int | None:
        has_spare = len(examples.names or ()) > self.table.width or self.table.names
        return rows.usual_label(examples, self.table.names or ()) if has_spare else None

    def _positions(self, examples: Examples) -> dict[int, int]:
        """Where each of the model's columns stands in a row."""
        table, name = self.table, self.info.name
        if table.names and examples.names:
            read = {c: n for c, n in enumerate(table.names) if c not in table.unread_columns}
            found = rows.columns_called(examples, table.names)
            if missing := [own for own in read.values() if own not in found]:
                raise InputError(
                    f"{examples.source} has no column {missing[0]!r}, which {name} needs.",
                    f"Its columns are {', '.join(examples.names[:20])}.",
                )
            return {column: found[own] for column, own in read.items()}
        label = self._label_position(examples)
        for index, row in enumerate(examples.inputs):
            if len(row) - (label is not None) != table.width:
                raise InputError(
                    f"{rows.place_of(examples, index)}, has {plural(len(row), 'column')}, and "
                    f"{name} takes {table.width}.",
                    "Give just those, in order. Name a column of labels with --label-column.",
                )
        return dict(enumerate(at for at in range(len(examples.inputs[0])) if at != label))

    def together(self, examples: Examples) -> Tensors:
        at, table = self._positions(examples), self.table
        tensors: dict[str, NDArray[Any]] = {}
        if table.number_columns:
            numbers = rows.numbers_in(examples, [at[own] for own in table.number_columns])
            tensors["X"] = numbers.astype(self.info.inputs[0].dtype, copy=False)
        if table.text_columns:
            tensors["texts"] = rows.texts_in(examples, [at[own] for own in table.text_columns])
        for name, cells in tensors.items():
            held = table.text_columns if name == "texts" else table.number_columns
            self._check_cells(examples, cells, held, at)
        return tensors

    def _check_cells(
        self, examples: Examples, cells: NDArray[Any], held: Sequence[int], at: dict[int, int]
    ) -> None:
        """Refuse what the estimator would. `held` are the model's columns that are in `cells`."""
        gaps = cells == "" if cells.dtype.kind == "U" else ~np.isfinite(cells)
        wrong = gaps & np.isin(held, self.table.needed_columns) if gaps.any() else gaps.copy()
        for column, known in self.table.categories.items():
            if column in held:
                own = held.index(column)
                wrong[:, own] |= ~(gaps[:, own] | np.isin(cells[:, own], known))
        if not wrong.any():
            return
        row, own = np.argwhere(wrong)[0].tolist()
        cell, name = rows.cell_of(examples, row, at[held[own]]), self.info.name
        if gaps[row, own]:
            raise InputError(
                f"{cell}, and {name} needs a value there.",
                "Fill it in, or fit the estimator with an imputer.",
            )
        raise InputError(
            f"{cell}, a category that {name} was not fitted on.",
            suggest(str(cells[row, own]), map(str, self.table.categories[held[own]])),
        )

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        return (self.together(examples.take([at])) for at in range(len(examples)))

    def reference_inputs(self) -> list[Tensors]:
        return [case.inputs for case in read_cases(self.bundle.path)]

    def made_up(self, count: int, random: np.random.Generator) -> Tensors:
        """New rows, each of whose cells is drawn from that column of the reference inputs."""
        return {
            name: np.take_along_axis(
                pool, random.integers(len(pool), size=(count, pool.shape[1])), 0
            )
            for name, pool in self._pools.items()
        }

    @cached_property
    def _pools(self) -> Tensors:
        return self.reference_inputs()[-1]

    def write_sample(
        self, folder: Path, count: int, length: int | None
    ) -> tuple[Path, dict[str, Any]]:
        table, drawn = self.table, self.made_up(count, np.random.default_rng(0))
        cells = np.zeros((count, table.width), object)
        for name, own in (("X", table.number_columns), ("texts", table.text_columns)):
            if own:
                cells[:, own] = drawn[name]
        with (path := folder / "made-up.csv").open("w", newline="", encoding="utf-8") as stream:
            header = table.names or [f"x{at}" for at in range(table.width)]
            csv.writer(stream).writerows([header, *cells.tolist()])
        return path, {}

    def decoded_outputs(self) -> dict[str, Kind]:
        return {s.name: "values" if s.name == "values" else "classes" for s in self.info.outputs}

    def _outputs(self, engine: Engine, examples: Examples) -> Tensors:
        places, size = range(len(examples)), max(engine.most_rows or 0, _BATCH)
        parts = (places[start : start + size] for start in places[::size])
        batches = ((own, self.together(examples.take(own))) for own in parts)
        found = [outputs for _, outputs in engine.outputs(batches, len(places), len(places))]
        return {name: np.concatenate([own[name] for own in found]) for name in found[0]}


class TabularClassification(Tabular):
    name = "tabular-classification"
    metrics = ("accuracy",)
    options: ClassVar[type[Options]] = RankOptions

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return self.bundle.labels() or tuple(map(str, self.table.classes))

    def check(self) -> None:
        check_label_count(self.info.name, self.labels, len(self.table.classes))

    def scale(self) -> object:
        return self.name, self.table.classes

    def _indices(self, outputs: Tensors) -> list[int]:
        known: dict[object, int] = {own: at for at, own in enumerate(self.table.classes)}
        return [known[own] for own in outputs["label"].ravel().tolist()]

    def predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        outputs = self._outputs(engine, examples)
        best = [{"index": at, "label": self.labels[at]} for at in self._indices(outputs)]
        if (chances := outputs.get("probabilities")) is None:
            return list(best)
        tops = ranked(chances, self.labels, RankOptions.of(examples.options).top_k)
        return [
            {**own, "score": float(row[own["index"]]), "top": top["top"]}
            for own, row, top in zip(best, chances, tops, strict=True)
        ]

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        return class_indices(examples, self.labels, len(self.labels), label_map)

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        return self._indices(self._outputs(engine, examples))

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        return {"accuracy": Marks(np.array(answers) == np.array(expected))}


class TabularRegression(Tabular):
    """Also for an estimator that only transforms."""

    name = "tabular-regression"
    metrics = ("r2",)

    def predict(self, engine: Engine, examples: Examples) -> list[Prediction]:
        found = self._outputs(engine, examples)["values"]
        return [{"value": float(own[0])} if len(own) == 1 else {"values": own} for own in found]

    def expected(self, examples: Examples, label_map: LabelMap) -> list[Answer]:
        if self.info.main_output.fixed(1) != 1:
            raise InputError(
                f"{self.info.name} gives several values a row, and one column cannot score them.",
                "Remove the column of labels, to compare with scikit-learn alone.",
            )
        cells = tuple((label,) for label in given_labels(examples))
        column = Examples(examples.source, cells, names=("label",), lines=examples.lines)
        return list(rows.numbers_in(column, [0])[:, 0].tolist())

    def answers(self, engine: Engine, examples: Examples) -> list[Answer]:
        found = self._outputs(engine, examples)["values"]
        return list((found[:, 0] if found.shape[1] == 1 else found).tolist())

    @classmethod
    def marks(cls, answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Marks]:
        return {"r2": Marks(np.array([answers, expected]).T, _explained)}

    @classmethod
    def agreement(cls, answers: Sequence[Answer], others: Sequence[Answer]) -> Marks:
        return Marks(alike(np.array(answers), np.array(others)))


def alike(ours: NDArray[Any], theirs: NDArray[Any], near: float = _NEAR) -> NDArray[np.bool_]:
    """For each row, whether it is the same but for rounding."""
    ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
    if ours.shape != theirs.shape:
        return np.zeros(len(theirs), bool)
    if theirs.dtype.kind != "f":
        return np.asarray((ours == theirs).all(1))
    spread = np.where(np.isfinite(theirs), theirs, 0).std(0)
    return np.asarray(np.isclose(ours, theirs, near, near * spread + 1e-12, equal_nan=True).all(1))


def _explained(pairs: NDArray[Any]) -> float:
    found, wanted = pairs.T
    return float(1 - np.mean((found - wanted) ** 2) / (wanted.var() or 1))
