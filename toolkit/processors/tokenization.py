"""Turning texts into rows of tokens, and rows into padded tensors.

The tokenizer itself never truncates or pads, so threads can share it and every truncation is known.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.backends import Tensors
from toolkit.bundle import TOKENIZER_FILE, Bundle, BundleInfo
from toolkit.errors import InputError, first_words
from toolkit.processors.long_texts import TextCutter, longest_uncut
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
# Wider buckets waste more on padding than they save, and longer rows gain little from a batch.
_BUCKET_STEP, _MAX_BUCKET = 4, 48
_PAD_TOKENS = ("[PAD]", "<pad>")


def ids_input(info: BundleInfo) -> str:
    """Return the name of the input that takes the tokens."""
    return info.input_name or "input_ids"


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
        roles = {**_ROLES, ids_input(info): "ids"}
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
        limit = self.limit(limit)
        firsts, seconds = self.starts(texts, limit), pairs and self.starts(pairs, limit)
        encodings = self.encode(firsts, seconds)
        rows = self.whole_rows(encodings)
        long = [index for index, row in enumerate(rows) if len(row.ids) > limit]
        for index in long:
            spans = span_of(encodings[index]), span_of(encodings[index], 1)
            is_first_longer = len(spans[0]) > len(spans[1])
            if pairs and seconds and min(map(len, spans)) > limit:
                both = texts[index], pairs[index]
                if both != (firsts[index], seconds[index]):
                    is_first_longer = self._cutter.has_more_tokens(*both, limit)
            rows[index] = _truncate(rows[index], spans, limit, truncation, is_first_longer)
        return rows, long

    def starts(self, texts: Sequence[str], limit: int) -> Sequence[str]:
        """Shorten each very long text to a start that has the same first `limit` tokens."""
        if max(map(len, texts), default=0) <= longest_uncut(limit):
            return texts
        # A text is repeated for each of its candidate labels.
        return list(map(cache(lambda text: self._cutter.cut(text, limit)), texts))

    @cached_property
    def _cutter(self) -> TextCutter:
        return TextCutter(
            self.tokenizer,
            lambda text: self.encode([text], offsets=True, add_special_tokens=False)[0],
        )

    def limit(self, asked: int | None) -> int:
        return min(asked or self.max_length, self.max_length)

    def tensors(self, rows: Sequence[Row], width: int = 1) -> Tensors:
        """Pad the rows to the longest of them, and at least to `width`."""
        lengths = [len(row.ids) for row in rows]
        filled = np.arange(self.fixed_length or max(*lengths, width)) < np.array(lengths)[:, None]
        tensors = {}
        for name, (role, dtype) in self.inputs.items():
            if role == "mask":
                tensors[name] = filled.astype(dtype)
                continue
            tensors[name] = np.full(filled.shape, self.pad_id if role == "ids" else 0, dtype)
            values = chain.from_iterable(getattr(row, role) for row in rows)
            tensors[name][filled] = np.fromiter(values, dtype, sum(lengths))
        return tensors

    def width(self, row: Row, has_buckets: bool) -> int:
        """Return the length that a row has in a batch of its own."""
        length = self.fixed_length or max(len(row.ids), 1)
        if has_buckets and length < _MAX_BUCKET and self.takes("mask"):
            return min(length + -length % _BUCKET_STEP, max(self.max_length, length))
        return length

    def batches(
        self,
        rows: Sequence[Row],
        max_rows: int | None,
        max_tokens: int,
        may_pad: bool,
        has_buckets: bool = False,
    ) -> Iterator[Batch]:
        """Group rows of equal length into batches, or with `may_pad` rows of similar length.

        With `has_buckets`, a short row is padded to a length that depends on its own alone. It can
        then share a batch, and the model computes just what it would for that row by itself.
        """
        lengths = [self.width(row, has_buckets) for row in rows]
        # With no mask, the model would read the padding.
        slack = 0.25 if may_pad and self.takes("mask") else 0
        indices: list[int] = []
        for index in sorted(range(len(rows)), key=lengths.__getitem__):
            if indices and (
                len(indices) == max_rows
                or (len(indices) + 1) * lengths[index] > max_tokens
                or lengths[index] - lengths[indices[0]] > slack * (lengths[indices[0]] + 16)
            ):
                yield indices, self.tensors([rows[own] for own in indices], lengths[indices[-1]])
                indices = []
            indices.append(index)
        if indices:
            yield indices, self.tensors([rows[own] for own in indices], lengths[indices[-1]])


def span_of(encoding: Any, sequence: int = 0) -> range:
    """Return where the tokens of the first or the second text are, among the special ones."""
    owners = encoding.sequence_ids
    start = owners.index(sequence) if sequence in owners else len(owners)
    return range(start, start + owners.count(sequence))


def windows(span: range, room: int, overlap: int) -> Iterator[range]:
    for start in range(0, max(len(span) - overlap, 1), room - overlap):
        yield span[start : start + room]


def _truncate(
    row: Row, spans: tuple[range, range], limit: int, truncation: object, is_first_longer: bool
) -> Row:
    """Truncate as transformers does: the longer text of a pair first, unless one is named."""
    first, second = spans
    sizes = [len(first), len(second)]
    room = max(limit - len(row.ids) + sum(sizes), 0)
    shortened = {"only_first": 0, "only_second": 1}.get(str(truncation))
    if shortened is None or sizes[1 - shortened] >= room:
        shortened = 0 if is_first_longer else 1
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
