"""Sentences, or pairs of them, in; classes out."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.bundle import TOKENIZER_FILE, Bundle
from toolkit.data import Columns, Examples, read_texts
from toolkit.errors import InputError, first_words

# A model's input, and the part of an encoding that fills it.
_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
    "input_mask": "attention_mask",
    "segment_ids": "type_ids",
}
# Rows are sorted by length within a window, which saves padding and keeps memory flat.
_WINDOW = 1024
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

REFERENCE_TEXTS = (
    ["A warm and funny film."],
    [
        "Dull.",
        "The soup was cold, the waiter was rude, and we waited an hour for the bill.",
        "Café prices rose 3% in March; nobody seemed to mind.",
    ],
    ["It starts slowly, but the last act is wonderful and I would gladly see it again. " * 8],
)


class TextClassification:
    metrics: ClassVar[dict[str, int]] = {"accuracy": 1}

    def __init__(self, bundle: Bundle) -> None:
        info = bundle.info
        if info.text is None:
            raise InputError(
                f"It is not known how to tokenize text for {info.name}.",
                "Give --preprocess the model's tokenizer.json.",
            )
        names = {spec.name for spec in info.inputs}
        self._fields = {**_FIELDS, info.input_name or "input_ids": "ids"}
        if not names <= self._fields.keys() or "ids" not in map(self._fields.get, names):
            raise InputError(
                f"A tokenizer fills {', '.join(_FIELDS)}, but {info.name} takes "
                f"{', '.join(map(str, info.inputs))}.",
                "Name the input that takes the tokens with --input-name.",
            )
        self._inputs, self._pad_id = info.inputs, info.text.pad_id
        self._fixed_length = info.inputs[0].fixed(1)
        self._max_length = min(info.text.max_length, self._fixed_length or info.text.max_length)
        # With no mask, the model would read the padding.
        self._can_pad = "attention_mask" in map(self._fields.get, names)
        self.can_batch = self._can_pad and info.fixed_batch is None
        self._tokenizer = read_tokenizer(bundle.path / TOKENIZER_FILE)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._max_length)

    @staticmethod
    def read(path: Path, columns: Columns) -> Examples:
        return read_texts(path, columns)

    @staticmethod
    def from_arguments(arguments: Sequence[str], columns: Columns) -> Examples:
        parts = [
            read_texts(Path(argument), columns)
            if _names_a_file(argument)
            else Examples(Path(), (argument.encode(errors="replace").decode(),))
            for argument in arguments
        ]
        if len(parts) == 1:
            return parts[0]
        if any(part.pairs for part in parts):
            raise InputError("A table of pairs cannot be mixed with other inputs.", "Run it alone.")
        return Examples(Path(), tuple(text for part in parts for text in part.inputs))

    def prepare(self, texts: Sequence[str]) -> Tensors:
        return self._pad(self._tokenizer.encode_batch(list(texts)))

    def batches(self, examples: Examples, size: int) -> Iterator[tuple[Sequence[int], Tensors]]:
        size, cut = size if self._can_pad else 1, 0
        for first in range(0, len(examples), _WINDOW):
            texts: list[Any] = list(examples.inputs[first : first + _WINDOW])
            if examples.pairs:
                texts = list(zip(texts, examples.pairs[first : first + _WINDOW], strict=True))
            encodings = self._tokenizer.encode_batch(texts)
            cut += sum(bool(encoding.overflowing) for encoding in encodings)
            order = sorted(range(len(texts)), key=lambda row: len(encodings[row]))
            for start in range(0, len(order), size):
                rows = order[start : start + size]
                yield [first + row for row in rows], self._pad([encodings[row] for row in rows])
        if cut:
            progress.warn(
                f"{cut:,} of {len(examples):,} texts were cut to {self._max_length} tokens."
            )

    def singly(self, examples: Examples) -> Iterator[Tensors]:
        return (self._pad([encoding]) for encoding in self._encoded(examples))

    def together(self, examples: Examples) -> Tensors:
        return self._pad(list(self._encoded(examples)))

    def _encoded(self, examples: Examples) -> Iterator[Any]:
        return starmap(self._tokenizer.encode, zip_longest(examples.inputs, examples.pairs or ()))

    def reference_inputs(self) -> list[Tensors]:
        return [self.prepare(texts) for texts in REFERENCE_TEXTS]

    def _pad(self, encodings: Sequence[Any]) -> Tensors:
        length = self._fixed_length or max(map(len, encodings))
        tensors = {}
        for spec in self._inputs:
            field = self._fields[spec.name]
            filler = self._pad_id if field == "ids" else 0
            tensors[spec.name] = table = np.full((len(encodings), length), filler, spec.dtype)
            for row, encoding in zip(table, encodings, strict=True):
                row[: len(encoding)] = getattr(encoding, field)
        return tensors


def read_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:
        raise InputError(
            f"{path} is not a tokenizer: {first_words(error)}.",
            "Use the tokenizer.json that transformers' save_pretrained writes.",
        ) from None


def _names_a_file(argument: str) -> bool:
    """A word that happens to be a file's name stays a word, unless it reads as a path."""
    exists = os.path.exists(argument)  # noqa: PTH110  (Path.exists raises on a long sentence)
    is_one_word = not any(character.isspace() for character in argument)
    if argument.lower().endswith(_TABLE_SUFFIXES):
        return exists or is_one_word
    has_suffix = re.search(r"\.[a-z]\w*$", argument) is not None and "://" not in argument
    return "/" in argument and argument != "/" and (exists or (is_one_word and has_suffix))
