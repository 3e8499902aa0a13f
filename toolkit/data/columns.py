"""Choosing the columns of a table that hold the texts and the labels."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from toolkit import progress
from toolkit.data.examples import Examples, with_labels
from toolkit.data.numbers import is_missing, is_number
from toolkit.data.tables import (
    ALL_COLUMNS,
    LABEL_NAMES,
    Table,
    kept_cells,
    kept_positions,
    name_key,
    named_column,
    positions,
    usual_column,
)
from toolkit.data.unused_names import is_option, is_second_text, listed
from toolkit.errors import InputError

_TEXT_NAMES = (
    ("sentence", "text", "sentences", "texts"),
    ("review", "review_text", "content", "comment", "tweet", "message", "phrase", "document"),
    ("sequence", "seq", "tokens", "words"),
)
_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "context"),
    ("question", "sentence"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)

ANSWER_NAMES = (("answers", "answer", "answer_text"),)
TAG_NAMES = (("tags", "ner_tags", "ner"), *LABEL_NAMES[:1])
SCORE_NAMES = (("score", "similarity", "similarity_score", "relatedness_score"), *LABEL_NAMES[:1])
USUAL_NAMES = tuple(
    chain(*_TEXT_NAMES, *_PAIR_NAMES, *LABEL_NAMES, *ANSWER_NAMES, *TAG_NAMES, *SCORE_NAMES)
)

# Groups of usual names, the preferred group first. If it is empty, labels are not looked for.
LabelNames = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Columns:
    """How the user says to read a table. Columns that are not named go by their usual names."""

    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    # The columns to carry into the result of `run`.
    keep: tuple[str, ...] | None = None
    # A spreadsheet's sheet, by its name or its number.
    sheet: str | None = field(default=None, kw_only=True)
    # Whether the first line names the columns. If this is None, the reader decides.
    header: bool | None = field(default=None, kw_only=True)
    skip_bad_rows: bool = field(default=False, kw_only=True)
    # Further usual names of the two columns of a pair, which only some tasks look for.
    pair_names: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    # The same for the column of texts and for that of labels. These come before the usual ones.
    text_names: tuple[str, ...] = field(default=(), kw_only=True)
    label_names: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def names(self) -> list[str]:
        """The names of all the columns that the user named."""
        kept = (name for name in self.keep or () if name != ALL_COLUMNS)
        return [name for name in (self.text, self.text_pair, self.label, *kept) if name]

    def with_pair_names(self, names: tuple[tuple[str, str], ...]) -> "Columns":
        return replace(self, pair_names=names) if names else self


@dataclass(frozen=True)
class ChosenColumns:
    """The positions of the columns that are read."""

    text: int
    pair: int | None
    label: int | None
    keep: tuple[str, ...] | None = None

    def examples_in(self, table: Table) -> Examples:
        label, pair = self.label, self.pair
        problem = (
            "no column with a usual name for labels" if label is None else "an empty label column"
        )
        examples = Examples(
            table.source,
            table.texts(self.text),
            None if pair is None else table.texts(pair),
            kept=kept_cells(table, self.keep),
            why_unlabelled=(
                f"{table.source} has {problem}. {table.listing()}",
                "Name the column of labels with --label-column.",
            ),
        )
        if label is None:
            return examples
        return with_labels(examples, table.labels(label), table.lines, table.unit)


def choose_columns(table: Table, columns: Columns, label_names: LabelNames) -> ChosenColumns:
    """Choose the columns to read, and warn of any other that looks meant for the model."""
    text, pair, label = (
        named_column(table, name, option) if name else None
        for name, option in (
            (columns.text, "--text-column"),
            (columns.text_pair, "--text-pair-column"),
            (columns.label, "--label-column"),
        )
    )
    text, pair = _usual_pair(table, text, pair, label, columns.pair_names)
    if text is None:
        names = (*zip(columns.text_names), *_TEXT_NAMES)
        text = usual_column(table, names, "Choose with --text-column.", (pair, label))
    # A lone column holds the texts, except in a CSV file, where its name may be the first text.
    if text is None and len(table.names) == 1 and table.blank is None:
        text = 0
    if text is None and not table.has_header:
        text = _wordiest_column(table, (pair, label))
    if text is None:
        raise InputError(
            f"{table.source} has no column with a usual name for text. {table.listing()}",
            "Name one with --text-column. If the first line is a row, give --no-header.",
        )
    if label is None:
        usual = (*zip(columns.label_names), *label_names) if label_names else ()
        label = usual_column(table, usual, "Choose with --label-column.", (text, pair))
    if label is None and label_names and not table.has_header and len(table.names) == 2:
        label = None if pair is not None else 1 - text
        if label is not None:
            progress.note(f"Reading column {label} of {table.source} as the labels.")
    _warn_of_unread(table, {text, pair, label, *_named_to_keep(table, columns.keep)})
    return ChosenColumns(text, pair, label, columns.keep)


def is_usual_text(name: str) -> bool:
    return name_key(name) in map(name_key, chain(*_TEXT_NAMES))


def _wordiest_column(table: Table, taken: Container[int | None]) -> int | None:
    """Choose the column with the most text in a table that has no header."""
    sizes = {
        at: sum(len(own) for own in table.labels(at) if not (is_number(own) or is_missing(own)))
        for at in range(len(table.names))
        if at not in taken
    }
    chosen = max(sizes, key=sizes.__getitem__, default=None)
    if sum(map(bool, sizes.values())) != 1 and len(sizes) > 1:
        progress.warn(
            f"Reading column {chosen} of {table.source} as the texts, counting from 0. Choose with "
            "--text-column."
        )
    return chosen


def _named_to_keep(table: Table, keep: Sequence[str] | None) -> list[int]:
    return kept_positions(table, [name for name in keep or () if name != ALL_COLUMNS])


def _warn_of_unread(table: Table, read: Container[int | None]) -> None:
    unread = [name for at, name in enumerate(table.names) if at not in read]
    if texts := list(filter(is_second_text, unread)):
        progress.warn(
            f"{table.source} has {listed(texts)}, which the model does not see. If it should read "
            "a pair of texts, name them with --text-column and --text-pair-column."
        )
    if options := list(filter(is_option, unread)):
        progress.warn(
            f"{table.source} has {listed(options)}, which is not used. Give an option to the "
            "whole call, not in a row."
        )


def _usual_pair(
    table: Table, text: int | None, pair: int | None, label: int | None, more: LabelNames
) -> tuple[int | None, int | None]:
    """Complete `text` and `pair` with two columns that usually go together, if any agree."""
    for names in (*more, *_PAIR_NAMES):
        if not all(positions(table, [name]) for name in names):
            continue
        first = named_column(table, names[0], "--text-column")
        second = named_column(table, names[1], "--text-pair-column")
        if text in (None, first) and pair in (None, second) and label not in (first, second):
            return first, second
    return text, pair
