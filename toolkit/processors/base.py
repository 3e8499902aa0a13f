"""The Processor interface: what toolkit may ask about one kind of input."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, BundleInfo, TensorSpec
from toolkit.data import Columns, Examples, Feed
from toolkit.data.bad_rows import Faults, without_bad_rows
from toolkit.data.tables import CHUNK_ROWS
from toolkit.data.unused_names import is_option
from toolkit.errors import InputError
from toolkit.files import value_digest
from toolkit.processors.runner import index_ranges

# What messages call inputs that a Python caller passed in memory.
IN_MEMORY = Path("The input")
# A pipeline reads this many inputs of an iterator first, so that its first results come soon.
FIRST_CHUNK = 32
# Comparing names is slow, and a server does it in the thread that answers every request.
MAX_COMPARED_KEYS = 200
_MAX_CHUNKS = 32


class Processor(ABC):
    """Reads and prepares the inputs of one model. Its class methods need no model."""

    # What a user should give as `--calibration`. More samples than the limit would gain little.
    calibration_hint: ClassVar[str] = "typical inputs"
    max_calibration_samples: ClassVar[int] = 1000
    # The batch sizes that `tune` tries.
    batch_sizes: ClassVar[tuple[int, ...]] = (1, 2, 4, 8, 16, 32, 64)
    # Whether `run` gives each core its own batch, rather than all cores to one batch.
    runs_batches_in_parallel: bool = True
    # Whether the processor decides the layout of the tensors, and can make up inputs in it.
    defines_inputs: ClassVar[bool] = False
    # Whether the time of a call depends on the values, so that `varied_batches` must be timed.
    varies_timed_inputs: ClassVar[bool] = False
    # Whether every sample has the same shape.
    has_one_size: bool = False
    # Whether an input of whole numbers is a sequence of tokens, whose length `--seq-len` sets.
    takes_sequences: ClassVar[bool] = True
    # Whether it tokenizes texts. Its rows are then padded, and a mask marks the real tokens.
    tokenizes: ClassVar[bool] = False
    # Whether a server takes each input as the content of a file.
    takes_files: ClassVar[bool] = False

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.info = bundle, bundle.info

    def check(self) -> None:  # noqa: B027
        """Refuse a model whose inputs this processor cannot fill."""

    @property
    def can_batch(self) -> bool:
        """Whether any examples can share a batch of any size."""
        return self.info.fixed_batch is None

    # Reading inputs.

    @classmethod
    @abstractmethod
    def read(cls, path: Path, columns: Columns) -> Examples:
        """Read a data set, with its labels if it has any."""

    @classmethod
    def read_chunks(cls, path: Path, columns: Columns) -> Iterable[Examples]:
        """Read what `read` does in chunks, for `eval`. Override it if the data can be streamed."""
        whole = cls.read(path, columns)
        # Each chunk would search the whole gallery, or open a large file of arrays, again.
        size = len(whole) if whole.gallery else max(CHUNK_ROWS, len(whole) // _MAX_CHUNKS)
        return map(whole.take, index_ranges(len(whole), size)) if len(whole) > size else [whole]

    @classmethod
    @abstractmethod
    def from_arguments(cls, arguments: Sequence[str], columns: Columns) -> Feed:
        """Read the inputs of `toolkit run`."""

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        """Read the inputs of a pipeline's call."""
        return Feed.of(Examples(IN_MEMORY, tuple(source)))

    @classmethod
    def is_one_input(cls, given: Any) -> bool:
        """Whether a pipeline's argument is one input, rather than a collection of them."""
        return isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable)

    def faults(self, examples: Examples) -> Faults:
        """Return the examples that could be read but that this model cannot take, by index."""
        return {}

    def without_bad_rows(self, chunks: Iterable[Examples]) -> Iterator[Examples]:
        """Set those examples aside and report them, for --skip-bad-rows."""
        return without_bad_rows((chunk, self.faults(chunk)) for chunk in chunks)

    def display_inputs(self, examples: Examples) -> Sequence[Any]:
        """Return what `run` shows for each example beside its prediction."""
        return examples.inputs

    def digests(self, examples: Examples) -> list[str]:
        """Return a digest for each example, which is equal for copies and near copies."""
        return list(map(value_digest, examples.inputs))

    def exact_content(self, examples: Examples) -> list[Any] | None:
        """Return the examples' content for a cache key, where `digests` ignores some of it."""
        return None

    def with_paths(self, examples: Examples, convert: Callable[[Path], Path]) -> Examples:
        """Convert the path of each file that the examples name, as for a container."""
        return examples

    def for_calibration(self, examples: Examples) -> Examples:
        """Return the examples in the form that calibrates a model best."""
        return examples

    # Making tensors.

    @abstractmethod
    def batch(self, examples: Examples) -> Tensors:
        """Return one batch, with a row for each example."""

    def single_rows(self, examples: Examples) -> Iterator[Tensors]:
        """Yield each row that the model would see, as a batch of its own."""
        return (self.batch(examples.take([row])) for row in range(len(examples)))

    # Workloads for checks and benchmarks.

    def reference_inputs(self) -> list[Tensors]:
        """Return made-up inputs of several shapes. The first is one row without padding."""
        return [case.inputs for case in read_cases(self.bundle.path)]

    def varied_batches(self, batch: int) -> list[Tensors]:
        """Return different made-up batches to time the model on, for `varies_timed_inputs`."""
        raise NotImplementedError

    def write_sample(self, folder: Path, count: int, length: int | None) -> Path:
        """Write a data set of `count` made-up inputs, each of about `length` tokens."""
        raise unknown_task(self.info.name)

    # Importing and exporting models.

    @classmethod
    def from_checkpoint(cls, checkpoint: Path, folder: Path, model: Any) -> dict[str, Any]:
        """Return the BundleInfo fields that say how to feed a transformers model.

        This runs in the torch build. It may write files, such as a tokenizer, into `folder`.
        """
        raise NotImplementedError(f"{cls.__name__} cannot read a Hugging Face checkpoint")

    @classmethod
    def with_shape(cls, info: BundleInfo, spec: TensorSpec) -> TensorSpec | None:
        """Give a shape to an input for which the model states none, if the processor knows it."""
        return None

    # Serving.

    def example_instance(self) -> Any:
        """Return a short input for the example request in the server's API page, or None."""
        return None

    def unused_keys(self, keys: Sequence[str]) -> list[str]:
        """Return those keys of a request's instances that are not read, but look meant to be."""
        return list(filter(is_option, keys[:MAX_COMPARED_KEYS]))

    def nan_error(self, near: object) -> InputError:
        info = self.info
        return InputError(
            f"{info.name} ({info.variant}) answered NaN on or near {str(near)[:200]!r}.",
            "Check the model's weights and its --preprocess.",
        )


def is_one_record(given: Any) -> bool:
    """Whether `given` is a mapping of single values, rather than a mapping of columns."""
    return isinstance(given, Mapping) and all(
        isinstance(value, str) or not isinstance(value, Iterable) for value in given.values()
    )


def unknown_task(name: str = "this model") -> InputError:
    return InputError(
        f"It is not known how to prepare data for {name}.",
        "Give --task and --preprocess (and --labels for the names of its classes), or ready-made "
        "inputs in an .npz file.",
    )
