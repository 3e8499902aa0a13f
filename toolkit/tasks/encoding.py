"""Texts to rows of tokens, and rows to padded tensors.

The tokenizer itself never cuts or pads. So threads can share it, and every cut is known.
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
from toolkit.tasks.engine import Batch

# A model's input, and what fills it.
_ROLES = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "token_type_ids": "types",
    "input_mask": "mask",
    "segment_ids": "types",
}
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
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
        self, texts: Sequence[Any], pairs: Sequence[str] | None = None, **how: bool
    ) -> list[Any]:
        """The tokenizer's encodings, whole. With `offsets`, they know where each token stands."""
        encode = self.tokenizer.encode_batch
        if not how.pop("offsets", False):
            encode = self.tokenizer.encode_batch_fast
        items = list(zip(texts, pairs, strict=True) if pairs else texts)
        try:
            return list(encode(items, **how))
        except TypeError:
            return list(encode(list(map(_without_surrogates, items)), **how))

    def whole(self, encodings: Sequence[Any]) -> list[Row]:
        if self.takes("types"):
            return [Row(encoding.ids, encoding.type_ids) for encoding in encodings]
        return [Row(encoding.ids) for encoding in encodings]

    def rows(
        self,
        texts: Sequence[str],
        pairs: Sequence[str] | None = None,
        limit: int | None = None,
        cutting: object = True,
    ) -> tuple[list[Row], list[int]]:
        """Rows of at most `limit` tokens, and the places of those that were cut."""
        limit, encodings = self.limit(limit), self.encode(texts, pairs)
        rows = self.whole(encodings)
        long = [place for place, row in enumerate(rows) if len(row.ids) > limit]
        for place in long:
            rows[place] = _cut(rows[place], encodings[place], limit, cutting)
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
            tensors[name] = np.full(filled.shape, self.pad_id * (role == "ids"), dtype)
            values = chain.from_iterable(getattr(row, role) for row in rows)
            tensors[name][filled] = np.fromiter(values, dtype, sum(lengths))
        return tensors

    def batches(
        self, rows: Sequence[Row], most_rows: int | None, most_tokens: int, may_pad: bool
    ) -> Iterator[Batch]:
        """Rows of one length go together, or with `may_pad` rows of nearly one."""
        lengths = [self.fixed_length or len(row.ids) for row in rows]
        # With no mask, the model would read the padding.
        slack = 0.25 * (may_pad and self.takes("mask"))
        places: list[int] = []
        for place in sorted(range(len(rows)), key=lengths.__getitem__):
            if places and (
                len(places) == most_rows
                or (len(places) + 1) * lengths[place] > most_tokens
                or lengths[place] - lengths[places[0]] > slack * (lengths[places[0]] + 16)
            ):
                yield places, self.tensors([rows[own] for own in places])
                places = []
            places.append(place)
        if places:
            yield places, self.tensors([rows[own] for own in places])


def span_of(encoding: Any, sequence: int = 0) -> range:
    """Where the first or the second text's tokens are, among the special ones."""
    owners = encoding.sequence_ids
    start = owners.index(sequence) if sequence in owners else len(owners)
    return range(start, start + owners.count(sequence))


def windows(span: range, room: int, overlap: int) -> Iterator[range]:
    for start in range(0, max(len(span) - overlap, 1), room - overlap):
        yield span[start : start + room]


def _cut(row: Row, encoding: Any, limit: int, cutting: object) -> Row:
    """As transformers does: the longer of a pair loses first, unless one is named to."""
    first, second = span_of(encoding), span_of(encoding, 1)
    sizes = [len(first), len(second)]
    room = max(limit - len(row.ids) + sum(sizes), 0)
    loser = {"only_first": 0, "only_second": 1}.get(str(cutting))
    if loser is None or sizes[1 - loser] >= room:
        loser = int(sizes[0] <= sizes[1])
        sizes[1 - loser] = min(sizes[1 - loser], room // 2)
    sizes[loser] = room - sizes[1 - loser]
    if not first:
        first = range(0)
    return row.keeping(
        range(first.start + sizes[0]),
        range(first.stop, second.start + sizes[1]),
        range(second.stop, len(row.ids)),
    )


def _without_surrogates(item: Any) -> Any:
    """Half of a surrogate pair is no character. Its stand-in keeps the offsets as they are."""
    if isinstance(item, str):
        return _HALF_A_PAIR.sub("\ufffd", item)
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
