"""Turning texts into rows of tokens, and rows into padded tensors.

The tokenizer itself never truncates or pads, so threads can share it and every truncation is known.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.backends import Tensors
from toolkit.bundle import TOKENIZER_FILE, Bundle
from toolkit.errors import InputError, first_words
from toolkit.processors.runner import Batch

# The names that models give their inputs, and what fills each.
_ROLES = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "token_type_ids": "types",
    "input_mask": "mask",
    "segment_ids": "types",
}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_PAD_TOKENS = ("[PAD]", "<pad>")


class Row(NamedTuple):
    ids: list[int]
    # None where the model takes none, or all are 0.
    types: list[int] | None = None

    def keeping(self, *spans: range) -> "Row":
        def kept(values: list[int]) -> list[int]:
            return [value for span in spans for value in values[span.start : span.stop]]

        return Row(kept(self.ids), self.types and kept(self.types))


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    # For each of the model's inputs, its role and its type.
    inputs: Mapping[str, tuple[str, str]]
    max_length: int
    pad_id: int
    fixed_length: int | None = None

    def __post_init__(self) -> None:
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    @classmethod
    def of(cls, bundle: Bundle) -> "Encoder":
        info = bundle.info
        if info.text is None:
            raise InputError(
                f"It is not known how to tokenize text for {info.name}.",
                "Give --preprocess the model's tokenizer.json.",
            )
        roles = {**_ROLES, info.input_name or "input_ids": "ids"}
        names = {spec.name for spec in info.inputs}
        if not names <= roles.keys() or "ids" not in map(roles.get, names):
            raise InputError(
                f"A tokenizer fills {', '.join(_ROLES)}, but {info.name} takes "
                f"{', '.join(map(str, info.inputs))}.",
                "Name the input that takes the tokens with --input-name.",
            )
        fixed = info.inputs[0].fixed(1)
        return cls(
            read_tokenizer(bundle.path / TOKENIZER_FILE),
            {spec.name: (roles[spec.name], spec.dtype) for spec in info.inputs},
            min(info.text.max_length, fixed or info.text.max_length),
            info.text.pad_id,
            fixed,
        )

    def takes(self, role: str) -> bool:
        return any(own == role for own, _ in self.inputs.values())

    def encode(
        self,
        texts: Sequence[Any],
        pairs: Sequence[str] | None = None,
        *,
        offsets: bool = False,
        is_pretokenized: bool = False,
        add_special_tokens: bool = True,
    ) -> list[Any]:
        """Return the tokenizer's encodings, untruncated. `offsets` adds each token's characters."""
        encode = self.tokenizer.encode_batch if offsets else self.tokenizer.encode_batch_fast
        how = {"is_pretokenized": is_pretokenized, "add_special_tokens": add_special_tokens}
        items = list(zip(texts, pairs, strict=True) if pairs else texts)
        try:
            return list(encode(items, **how))
        except TypeError:
            return list(encode(list(map(_without_surrogates, items)), **how))

    def whole_rows(self, encodings: Sequence[Any]) -> list[Row]:
        if self.takes("types"):
            return [Row(encoding.ids, encoding.type_ids) for encoding in encodings]
        return [Row(encoding.ids) for encoding in encodings]

    def rows(
        self,
        texts: Sequence[str],
        pairs: Sequence[str] | None = None,
        limit: int | None = None,
        truncation: object = True,
    ) -> tuple[list[Row], list[int]]:
        """Return rows of at most `limit` tokens, and the indices of those that were truncated."""
        limit, encodings = self.limit(limit), self.encode(texts, pairs)
        rows = self.whole_rows(encodings)
        long = [index for index, row in enumerate(rows) if len(row.ids) > limit]
        for index in long:
            rows[index] = _truncate(rows[index], encodings[index], limit, truncation)
        return rows, long

    def limit(self, asked: int | None) -> int:
        return min(asked or self.max_length, self.max_length)

    def tensors(self, rows: Sequence[Row]) -> Tensors:
        lengths = [len(row.ids) for row in rows]
        filled = np.arange(self.fixed_length or max(*lengths, 1)) < np.array(lengths)[:, None]
        tensors = {}
        for name, (role, dtype) in self.inputs.items():
            if role == "mask":
                tensors[name] = filled.astype(dtype)
                continue
            tensors[name] = np.full(filled.shape, self.pad_id if role == "ids" else 0, dtype)
            values = chain.from_iterable(getattr(row, role) for row in rows)
            tensors[name][filled] = np.fromiter(values, dtype, sum(lengths))
        return tensors

    def batches(
        self, rows: Sequence[Row], max_rows: int | None, max_tokens: int, may_pad: bool
    ) -> Iterator[Batch]:
        """Group rows of equal length into batches, or with `may_pad` rows of similar length."""
        lengths = [self.fixed_length or len(row.ids) for row in rows]
        # With no mask, the model would read the padding.
        slack = 0.25 if may_pad and self.takes("mask") else 0
        indices: list[int] = []
        for index in sorted(range(len(rows)), key=lengths.__getitem__):
            if indices and (
                len(indices) == max_rows
                or (len(indices) + 1) * lengths[index] > max_tokens
                or lengths[index] - lengths[indices[0]] > slack * (lengths[indices[0]] + 16)
            ):
                yield indices, self.tensors([rows[own] for own in indices])
                indices = []
            indices.append(index)
        if indices:
            yield indices, self.tensors([rows[own] for own in indices])


def span_of(encoding: Any, sequence: int = 0) -> range:
    """Return where the tokens of the first or the second text are, among the special ones."""
    owners = encoding.sequence_ids
    start = owners.index(sequence) if sequence in owners else len(owners)
    return range(start, start + owners.count(sequence))


def windows(span: range, room: int, overlap: int) -> Iterator[range]:
    for start in range(0, max(len(span) - overlap, 1), room - overlap):
        yield span[start : start + room]


def _truncate(row: Row, encoding: Any, limit: int, truncation: object) -> Row:
    """Truncate as transformers does: the longer text of a pair first, unless one is named."""
    first, second = span_of(encoding), span_of(encoding, 1)
    sizes = [len(first), len(second)]
    room = max(limit - len(row.ids) + sum(sizes), 0)
    shortened = {"only_first": 0, "only_second": 1}.get(str(truncation))
    if shortened is None or sizes[1 - shortened] >= room:
        shortened = int(sizes[0] <= sizes[1])
        sizes[1 - shortened] = min(sizes[1 - shortened], room // 2)
    sizes[shortened] = room - sizes[1 - shortened]
    if not first:
        first = range(0)
    return row.keeping(
        range(first.start + sizes[0]),
        range(first.stop, second.start + sizes[1]),
        range(second.stop, len(row.ids)),
    )


def _without_surrogates(item: Any) -> Any:
    """Replace each lone surrogate, which is not a character, without moving any offsets."""
    if isinstance(item, str):
        return _LONE_SURROGATE.sub("\ufffd", item)
    return type(item)(map(_without_surrogates, item))


def pad_id_of(tokenizer: Any) -> int:
    return int(next(filter(None, map(tokenizer.token_to_id, _PAD_TOKENS)), 0))


def read_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:
        raise InputError(
            f"{path} is not a tokenizer: {first_words(error)}.",
            "Use the tokenizer.json that transformers' save_pretrained writes.",
        ) from None
