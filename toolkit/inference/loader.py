"""`toolkit.batches`: texts from any source, as model-ready batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.bundle import Bundle
from toolkit.data import Columns, Examples, feed_texts
from toolkit.data.columns import ANSWER_NAMES, SCORE_NAMES, TAG_NAMES
from toolkit.data.tables import LABEL_NAMES, in_chunks
from toolkit.errors import InputError
from toolkit.files import using_home
from toolkit.inference.reporting import bar, warning_the_caller
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelSpec
from toolkit.processors.tokenization import Encoder, Row, pad_id_of, read_tokenizer
from toolkit.processors.vocabulary import Vocabulary, whitespace_tokenizer
from toolkit.progress import warn

_LABEL_NAMES = (*LABEL_NAMES, ANSWER_NAMES[0], TAG_NAMES[0], SCORE_NAMES[0])
_INPUTS = {"input_ids": ("ids", "int64"), "attention_mask": ("mask", "int64")}
_NO_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class Batch(Mapping[str, NDArray[Any]]):
    """A mapping of a model's inputs, which `Model.infer` takes as it is."""

    inputs: Tensors
    # The numbers of its rows in the source, counting from 0.
    rows: NDArray[np.int64]
    # The rows' labels as they are written, or None if the source has none.
    labels: tuple[str, ...] | None

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.inputs)

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class Batches:
    """An iterable of batches. Each pass reads the source again, a chunk at a time."""

    _source: object
    _columns: Columns
    _encoder: Encoder
    _size: int
    _is_grouped: bool
    _may_pad: bool
    _shows_progress: bool

    def __iter__(self) -> Iterator[Batch]:
        return self._batches(lambda _: None)

    def _batches(self, on_skipped: Callable[[int], None]) -> Iterator[Batch]:
        has_warned, encoder = False, self._encoder
        with bar(self._shows_progress) as shown:
            with warning_the_caller():
                feed = feed_texts(self._source, self._columns, _LABEL_NAMES)
                chunks = iter(feed.chunks)
                first = list(islice(chunks, 1))
            if shown is not None:
                shown.reset(feed.count)
            for piece, numbers in _numbered_pieces(chain(first, chunks), on_skipped):
                rows, cut = encoder.rows(piece.inputs, piece.pairs)
                if cut and not has_warned:
                    has_warned = True
                    with warning_the_caller():
                        warn(
                            f"Texts are cut to {encoder.max_length} tokens; the first is row "
                            f"{numbers[cut[0]]:,}."
                        )
                for indices, inputs in self._grouped(rows):
                    labels = piece.labels and tuple(piece.labels[index] for index in indices)
                    yield Batch(inputs, numbers[list(indices)], labels)
                    if shown is not None:
                        shown.update(len(indices))

    def _grouped(self, rows: list[Row]) -> Iterator[tuple[Sequence[int], Tensors]]:
        if self._is_grouped and not self._may_pad:
            yield from self._encoder.batches(rows, self._size, _NO_LIMIT, False)
            return
        order = list(range(len(rows)))
        if self._is_grouped:
            order.sort(key=[len(row.ids) for row in rows].__getitem__)
        for indices in in_chunks(order, self._size if self._may_pad else 1):
            yield indices, self._encoder.tensors([rows[index] for index in indices])

    def map(self, function: Callable[[Batch], Sequence[Any]]) -> Iterator[Any]:
        """Yield `function`'s result for each row of each batch, in the source's order.

        A row that `skip_bad_rows` skipped gives None.
        """
        waiting: dict[int, Any] = {}
        due = 0
        for batch in self._batches(lambda row: waiting.setdefault(row, None)):
            results = function(batch)
            if len(results) != len(batch.rows) or isinstance(results, Mapping):
                raise InputError(
                    f"The function gave no list of results for a batch's {len(batch.rows)} rows.",
                    "Return one for each row, such as model.infer(batch)['logits'].",
                )
            waiting.update(zip(batch.rows.tolist(), results, strict=True))
            while due in waiting:
                yield waiting.pop(due)
                due += 1


def _numbered_pieces(
    chunks: Iterable[Examples], on_skipped: Callable[[int], None]
) -> Iterator[tuple[Examples, NDArray[np.int64]]]:
    """Yield each piece with the numbers of its rows in the source, where bad rows count too."""
    done = 0
    for chunk in chunks:
        bad = [row.position + earlier for earlier, row in enumerate(chunk.skipped)]
        for row in bad:
            on_skipped(done + row)
        numbers = np.delete(np.arange(len(chunk) + len(bad)), bad) + done
        done += len(chunk) + len(bad)
        for piece in chunk.pieces():
            yield piece, numbers[: len(piece)]
            numbers = numbers[len(piece) :]


@using_home()
def batches(
    source: Iterable[Any] | str | os.PathLike[str],
    model: Any = None,
    *,
    tokenizer: Any = None,
    vocabulary: Vocabulary | None = None,
    batch_size: int = 32,
    max_length: int | None = None,
    group_by_length: bool = True,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    sheet: str | None = None,
    header: bool | None = None,
    skip_bad_rows: bool = False,
    progress: bool = False,
) -> Batches:
    """Tokenize `source` for a `model`, or with a `tokenizer`, or with a `vocabulary` of words.

    `model` is any MODEL, or what `load` or `pipeline` returned.
    """
    for name, value in {"batch_size": batch_size, "max_length": max_length or 1}.items():
        if not (isinstance(value, int) and value >= 1):
            raise InputError(f"{name} cannot be {value!r}.", "Use a whole number from 1 up.")
    if sum(given is not None for given in (model, tokenizer, vocabulary)) != 1:
        raise InputError(
            "batches needs to know how to tokenize.", "Give one of model, tokenizer and vocabulary."
        )
    may_pad = True
    if model is None:
        own = _copy_of(tokenizer) if vocabulary is None else whitespace_tokenizer(vocabulary)
        encoder = Encoder(own, _INPUTS, max_length or _NO_LIMIT, pad_id_of(own))
    else:
        bundle = getattr(model, "bundle", None)
        bundle = bundle if isinstance(bundle, Bundle) else resolve(ModelSpec(model=model)).bundle()
        encoder = Encoder.of(bundle)
        encoder = replace(encoder, max_length=encoder.limit(max_length))
        info = bundle.info
        may_pad = encoder.takes("mask") and (info.is_exact or not group_by_length)
        batch_size = 1 if info.quantization and info.quantization.rows_singly else batch_size
        batch_size = min(batch_size, info.fixed_batch or batch_size)
    columns = Columns(
        text_column,
        text_pair_column,
        label_column,
        sheet=sheet,
        header=header,
        skip_bad_rows=skip_bad_rows,
    )
    return Batches(source, columns, encoder, batch_size, group_by_length, may_pad, progress)


def _copy_of(tokenizer: Any) -> Any:
    """Read or copy a tokenizer, so that the caller's own keeps its padding and truncation."""
    if isinstance(tokenizer, str | os.PathLike):
        path = Path(tokenizer)
        return read_tokenizer(path / "tokenizer.json" if path.is_dir() else path)
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(inner, "encode_batch_fast"):
        raise InputError(
            f"A {type(tokenizer).__name__} is not a tokenizer that batches can use.",
            "Give a tokenizer.json, a tokenizers.Tokenizer, or one of transformers' fast ones.",
        )
    return type(inner).from_str(inner.to_str())
