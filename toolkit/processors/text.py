"""The processor for texts and pairs of texts."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import TOKENIZER_FILE, BundleInfo, TensorSpec, TextSettings
from toolkit.data import Columns, Examples, Feed, feed_texts, read_texts
from toolkit.data.columns import LabelNames, choose_columns, is_usual_text
from toolkit.data.sources import DATA_SUFFIXES
from toolkit.data.tables import LABEL_NAMES, Table
from toolkit.data.texts import read_text_chunks
from toolkit.data.unused_names import is_option, is_second_text
from toolkit.errors import InputError
from toolkit.files import value_digest
from toolkit.processors.base import FIRST_CHUNK, IN_MEMORY, Processor, is_one_record
from toolkit.processors.raw_outputs import undecoded
from toolkit.processors.runner import BatchRunner, index_ranges
from toolkit.processors.tokenization import Encoder, Row

# Larger batches multiply no faster, and their tensors no longer fit in the cache.
_BATCH_TOKENS = 640
# Calibration texts are joined if there are at least this many, of at most this mean length.
_MIN_TO_JOIN, _SHORT_TEXT = 200, 80

REFERENCE_TEXTS = (
    ["A warm and funny film."],
    [
        "Dull.",
        "The soup was cold, the waiter was rude, and we waited an hour for the bill.",
        "Café prices rose 3% in March; nobody seemed to mind.",
    ],
    ["It starts slowly, but the last act is wonderful and I would gladly see it again. " * 8],
)

# For each row, `{"outputs": ...}` with the outputs that the task does not decode, or `{}`.
OtherOutputs = list[dict[str, Any]]


class TextProcessor(Processor):
    calibration_hint = "a .tsv, .csv or .txt file with some thousands of typical texts"
    # A text brings far fewer rows of activations than an image does.
    max_calibration_samples = 6000
    defines_inputs = tokenizes = True

    # The names under which a table's column of labels is looked for.
    label_names: ClassVar[LabelNames] = LABEL_NAMES
    # The names of a pair's two columns, beside the usual ones.
    pair_names: ClassVar[tuple[tuple[str, str], ...]] = ()
    # Whether the task reads the second text of a pair.
    reads_pairs: ClassVar[bool] = True
    # The other text that the task pairs a made-up text with, if it always runs pairs.
    sample_pair: ClassVar[str | None] = None

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.of(self.bundle)

    @classmethod
    def read_chunks(cls, path: Path, columns: Columns) -> Iterable[Examples]:
        return read_text_chunks(path, columns.with_pair_names(cls.pair_names), cls.label_names)

    def check(self) -> None:
        _ = self.encoder

    @property
    def can_batch(self) -> bool:
        return self.encoder.takes("mask") and super().can_batch

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        return read_texts(path, columns.with_pair_names(cls.pair_names), cls.label_names)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        feeds, columns = [], columns.with_pair_names(cls.pair_names)
        for is_file, group in groupby(arguments, names_a_file):
            if is_file:
                feeds += [_feed_file(path, columns) for path in group]
            else:
                texts = [text.encode(errors="replace").decode() for text in group]
                feeds.append(feed_texts(texts, Columns()))
        # The first chunk of each feed shows whether it has pairs.
        chunks = [iter(feed.chunks) for feed in feeds]
        firsts = list(map(next, chunks))
        if len({first.pairs is None for first in firsts}) > 1:
            raise InputError("A table of pairs cannot be mixed with other inputs.", "Run it alone.")
        whole = (chain([first], rest) for first, rest in zip(firsts, chunks, strict=True))
        return Feed(chain.from_iterable(whole), sum(feed.count or 0 for feed in feeds))

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        first_chunk = min(options.get("batch_size") or FIRST_CHUNK, FIRST_CHUNK)
        return feed_texts(source, columns.with_pair_names(cls.pair_names), (), first_chunk)

    @classmethod
    def is_one_input(cls, given: Any) -> bool:
        return isinstance(given, str) or is_one_record(given)

    def digests(self, examples: Examples) -> list[str]:
        pairs = zip(examples.inputs, examples.pairs or [""] * len(examples), strict=True)
        return [value_digest([a.casefold().split(), b.casefold().split()]) for a, b in pairs]

    def exact_content(self, examples: Examples) -> list[Any]:
        return [examples.inputs, examples.pairs, *sorted(examples.options.items())]

    def for_calibration(self, examples: Examples) -> Examples:
        """Join short texts in twos. Alone, each tends to have a sure answer, which hides errors."""
        texts = examples.shuffled().inputs
        if examples.pairs or len(texts) < _MIN_TO_JOIN or fmean(map(len, texts)) > _SHORT_TEXT:
            return examples
        joined = tuple(" ".join(texts[start : start + 2]) for start in range(0, len(texts), 2))
        return Examples(examples.source, joined, options=examples.options)

    def rows(self, examples: Examples) -> list[Row]:
        """Return the rows of tokens that the model sees: at least one for each example."""
        return self.encoder.rows(examples.inputs, examples.pairs)[0]

    def batch(self, examples: Examples) -> Tensors:
        return self.encoder.tensors(self.rows(examples)[: len(examples)])

    def single_rows(self, examples: Examples) -> Iterator[Tensors]:
        # Tokenize a few at a time, since a caller may want only the first ones.
        for indices in index_ranges(len(examples), 64):
            for row in self.rows(examples.take(indices)):
                yield self.encoder.tensors([row])

    def prepare(self, texts: Sequence[str]) -> Tensors:
        return self.encoder.tensors(self.encoder.rows(texts)[0])

    def run(
        self, runner: BatchRunner, rows: Sequence[Row], example_count: int, *names: str
    ) -> Iterator[tuple[Sequence[int], list[NDArray[Any]], OtherOutputs]]:
        """Yield each batch's row indices, its outputs of these names, and its other outputs.

        Rows are grouped by length, which is faster than any tuned batch size. With no names, the
        main output is meant.
        """
        info, encoder = self.info, self.encoder
        names = names or (info.main_output.name,)
        keeps_others = runner.keeps_outputs and any(s.name not in names for s in info.outputs)
        batches = encoder.batches(
            rows, runner.max_rows, _BATCH_TOKENS, runner.may_pad, runner.has_buckets
        )
        for indices, outputs in runner.run(batches, len(rows), example_count):
            values = [outputs[name] for name in names]
            if any(value.dtype.kind == "f" and np.isnan(value).any() for value in values):
                raise self.nan_error(encoder.tokenizer.decode(rows[indices[0]].ids))
            others: OtherOutputs = [{}] * len(indices)
            if keeps_others:
                padded = max(encoder.width(rows[at], runner.has_buckets) for at in indices)
                for position, index in enumerate(indices):
                    found = undecoded(info, outputs, names, position, len(indices))
                    others[position] = {"outputs": self._unpad(found, padded, rows[index])}
            yield indices, values, runner.with_stages(others, outputs)

    def _unpad(self, outputs: dict[str, Any], padded: int, row: Row) -> dict[str, Any]:
        """Cut the padding off those of one row's outputs that have an entry for each token."""
        for spec in self.info.outputs:
            is_per_token = spec.batch_axis == 0 and spec.fixed(1) == self.encoder.fixed_length
            if is_per_token and np.shape(outputs.get(spec.name, 0))[:1] == (padded,):
                outputs[spec.name] = outputs[spec.name][: len(row.ids)]
        return outputs

    def run_per_token(
        self, runner: BatchRunner, rows: Sequence[Row], example_count: int, *names: str
    ) -> tuple[list[list[NDArray[Any]]], OtherOutputs]:
        """Return each row's outputs of these names without padding, and its other outputs."""
        found: list[list[NDArray[Any]]] = [[]] * len(rows)
        others: OtherOutputs = [{}] * len(rows)
        for indices, values, batch_others in self.run(runner, rows, example_count, *names):
            for position, index in enumerate(indices):
                found[index] = [value[position, : len(rows[index].ids)] for value in values]
                others[index] = batch_others[position]
        return found, others

    def shape_per_token(self, name: str) -> tuple[int, ...] | None:
        """Return the shape that an output has for each token, or None if it is not per token."""
        case = read_cases(self.bundle.path)[0]
        tokens, output = next(iter(case.inputs.values())), case.outputs[name]
        is_per_token = output.shape[:2] == tokens.shape and output.dtype.kind == "f"
        return output.shape[2:] if is_per_token else None

    def reference_inputs(self) -> list[Tensors]:
        return [self.prepare(texts) for texts in REFERENCE_TEXTS]

    def write_sample(self, folder: Path, count: int, length: int | None) -> Path:
        (empty,), _ = self.encoder.rows([""], [self.sample_pair] if self.sample_pair else None)
        room = max(self.encoder.limit(length) - len(empty.ids), 1)
        long = REFERENCE_TEXTS[2][0] * (1 + room // 64)
        (encoding,) = self.encoder.encode([long], offsets=True, add_special_tokens=False)
        text = long[: encoding.offsets[:room][-1][1]]
        path = folder / "sample.jsonl"
        path.write_text(f"{json.dumps(self.sample_record(text))}\n" * count)
        return path

    def sample_record(self, text: str) -> dict[str, str]:
        return {"text": text}

    @classmethod
    def from_checkpoint(cls, checkpoint: Path, folder: Path, model: Any) -> dict[str, Any]:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint, local_files_only=True, trust_remote_code=False
        )
        # Given no vocabulary file, transformers makes a tokenizer of only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("its tokenizer's vocabulary is missing.")
        tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
        names = ["input_ids", "attention_mask"]
        has_types = hasattr(model.config, "type_vocab_size")
        if has_types and "token_type_ids" in tokenizer.model_input_names:
            names.append("token_type_ids")
        settings = TextSettings(
            max_length=min(tokenizer.model_max_length, _max_positions(model)),
            pad_id=tokenizer.pad_token_id or 0,
        )
        specs = (TensorSpec(name=name, dtype="int64", shape=("batch", "length")) for name in names)
        return {"text": settings, "inputs": tuple(specs)}

    @classmethod
    def with_shape(cls, info: BundleInfo, spec: TensorSpec) -> TensorSpec:
        dtype = spec.dtype if "int" in spec.dtype else "int64"
        return TensorSpec(name=spec.name, dtype=dtype, shape=("batch", "length"))

    def example_instance(self) -> Any:
        return "What a lovely day."

    def unused_keys(self, keys: Sequence[str]) -> list[str]:
        read = self.keys_read(keys)
        unread = (key for key in keys if key not in read)
        return [k for k in unread if is_second_text(k) or is_usual_text(k) or is_option(k)]

    def keys_read(self, keys: Sequence[str]) -> list[str]:
        """Return the key of an instance that holds its text, and that of its pair if it has one."""
        table = Table(IN_MEMORY, tuple(keys), lambda _: (), (), "row")
        # The reader's own warnings speak of the command's options, and would go to a server's log.
        with progress.reporting_to(progress.WarningKeeper()):
            choice = choose_columns(table, Columns(pair_names=self.pair_names), ())
        read = (choice.text, choice.pair if self.reads_pairs else None)
        return [keys[index] for index in read if index is not None]


def _max_positions(model: Any) -> int:
    """Return the most tokens that a model takes. RoBERTa's positions start after the padding's."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    total: int = getattr(model.config, "max_position_embeddings", 512)
    return total if padding is None else total - int(padding) - 1


class LiteralText(str):
    """An argument that is a text even if a file has that name, as --text asks."""


def names_a_file(argument: str) -> bool:
    """Whether an argument exists on disk, or else reads as the path of a file that is missing."""
    if isinstance(argument, LiteralText):
        return False
    if os.path.lexists(argument):
        return True
    if any(character.isspace() for character in argument) or "://" in argument:
        return False
    has_suffix = re.search(r"\.[a-z]\w*$", argument) is not None
    return argument.lower().endswith(DATA_SUFFIXES) or ("/" in argument and has_suffix)


def _feed_file(argument: str, columns: Columns) -> Feed:
    try:
        return feed_texts(argument, columns)
    except InputError as error:
        if os.path.lexists(argument) and argument.lower().endswith(DATA_SUFFIXES):
            raise
        hint = f"{error.hint} If {argument!r} is itself the text, give --text."
        raise InputError(error.message, hint) from error
