"""The content of `bundle.json`, and the names of a Bundle's files."""

from itertools import chain
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from toolkit.bundle.evidence import Accuracy, Tuning
from toolkit.bundle.output_kinds import OutputKind
from toolkit.bundle.processing import ImageRecipe, Pooling, TableRecipe, TextRecipe
from toolkit.bundle.record import Record
from toolkit.bundle.tensors import TensorSpec
from toolkit.bundle.variants import Pruning, Quantization, Target

FORMAT_VERSION = 1
INFO_FILE = "bundle.json"
LABELS_FILE = "labels.json"
REFERENCE_FILE = "reference.npz"
TOKENIZER_FILE = "tokenizer.json"
MAX_INFO_BYTES = 1 << 20

MODEL_FILES = {
    "onnx": "model.onnx",
    "torch": "model.pt2",
    "tensorflow": "model.pb",
    "sklearn": "model.joblib",
}
# The torch format can be asked for in its older form, under this name.
TORCHSCRIPT, TORCHSCRIPT_FILE = "torchscript", "model.pt"
SAVED_MODEL_FILE = "saved_model.pb"

FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")]


class Source(Record):
    name: str
    revision: str | None = None
    license: str | None = None


class BundleInfo(Record):
    """The content of `bundle.json`."""

    format_version: Literal[1] = 1
    name: str
    variant: str
    format: str
    model_file: FileName
    source: Source
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    task: str | None = None
    input_name: str | None = None
    output_name: str | None = None
    # What turns an output into scores, for those where that is not a softmax.
    activations: dict[str, Literal["sigmoid", "none"]] = Field(default={})
    # How each output, or each part of one, is compared with the float model's.
    output_kinds: tuple[OutputKind, ...] = ()
    image: ImageRecipe | None = None
    text: TextRecipe | None = None
    table: TableRecipe | None = None
    pooling: Pooling | None = None
    # Inputs that the source model takes with channels first, and this one with channels last.
    channels_last: tuple[str, ...] = ()
    convolutional: bool = False
    # Exact rewrites of the source's graph, in words.
    savings: tuple[str, ...] = ()
    quantization: Quantization | None = None
    pruning: Pruning | None = None
    target: Target | None = None
    # The checksum of the float model file that this one was made from.
    parent: str | None = None
    accuracy: Accuracy | None = None
    tuning: Tuning | None = None
    files: dict[FileName, str] = Field(default={})

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.inputs or not self.outputs:
            raise ValueError("a model needs at least one input and one output")
        if self.model_file == "model.skops" and self.format != "sklearn":
            raise ValueError("only the sklearn format has a .skops file")
        if self.format not in MODEL_FILES:
            raise ValueError(f"this toolkit has no format {self.format!r}")
        return self

    @property
    def main_input(self) -> TensorSpec:
        return next((s for s in self.inputs if s.name == self.input_name), self.inputs[0])

    @property
    def main_output(self) -> TensorSpec:
        named = (spec for spec in self.outputs if spec.name == self.output_name)
        scores = (spec for spec in self.outputs if spec.dtype.startswith("float"))
        return next(chain(named, scores, self.outputs))

    def batch_axis(self, name: str) -> int | None:
        """The axis of an input or output that counts samples, or None if it has no such axis."""
        specs = chain(self.inputs, self.outputs)
        return next((spec.batch_axis for spec in specs if spec.name == name), 0)

    @property
    def is_pickled(self) -> bool:
        """Whether loading it can run any code."""
        return self.format in ("torch", "sklearn") and self.model_file != "model.skops"

    @property
    def is_exact(self) -> bool:
        """Whether it computes in float32. In any other type, one flipped rounding sets off more."""
        return self.quantization is None and self.variant != "bf16"

    @property
    def batched_input(self) -> TensorSpec | None:
        """The input whose batch axis gives a call's batch size."""
        specs = (self.main_input, *self.inputs)
        return next((spec for spec in specs if spec.batch_axis is not None), None)

    @property
    def fixed_batch(self) -> int | None:
        """The only batch size that the model takes, if it has one."""
        spec = self.batched_input
        if spec is None:
            return 1
        size = spec.fixed(spec.batch_axis or 0)
        return size if len(spec.shape) > 1 else size and 1

    @property
    def is_batch_first(self) -> bool:
        """Whether samples can be joined, and their results split, along every first axis."""
        return all(spec.batch_axis == 0 for spec in (*self.inputs, *self.outputs))
