"""The content of `bundle.json`, and the names of a Bundle's files."""

from itertools import chain
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StringConstraints, model_validator

from toolkit.bundle.cascade import Cascade, Rescoring
from toolkit.bundle.evidence import Accuracy, Tuning
from toolkit.bundle.generation import AudioSettings, Generation
from toolkit.bundle.output_kinds import OutputKind
from toolkit.bundle.processing import BoxFormat, ImageSettings, Pooling, TableSettings, TextSettings
from toolkit.bundle.record import Record
from toolkit.bundle.tensors import TensorSpec
from toolkit.bundle.variants import Pruning, Quantization, Target
from toolkit.files import value_digest

FORMAT_VERSION = 2
INFO_FILE = "bundle.json"
LABELS_FILE = "labels.json"
PROCESSOR_FILE = "processor.py"
REFERENCE_FILE = "reference.npz"
TOKENIZER_FILE = "tokenizer.json"
MAX_INFO_BYTES = 1 << 20

MODEL_FILES = {
    "onnx": "model.onnx",
    "torch": "model.pt2",
    "tensorflow": "model.pb",
    "tflite": "model.tflite",
    "sklearn": "model.joblib",
}
# The formats of estimators, each of which is named after the backend that runs it.
LIBRARY_NAMES = {
    "sklearn": "scikit-learn",
    "xgboost": "XGBoost",
    "lightgbm": "LightGBM",
    "catboost": "CatBoost",
    "boosters": "several boosting libraries",
}
# The libraries' own model files, which run no code. XGBoost's may hold JSON or UBJSON.
BOOSTER_FILES = {"xgboost": "model.xgb", "lightgbm": "model.txt", "catboost": "model.cbm"}
# The torch format can be asked for in its older form, under this name.
TORCHSCRIPT, TORCHSCRIPT_FILE = "torchscript", "model.pt"
SAVED_MODEL_FILE = "saved_model.pb"
# A graph that is too large for one file has its weights beside it, under its name and this suffix.
WEIGHTS_SUFFIX = ".data"
# The name of the component that the top level of `bundle.json` describes.
MAIN_COMPONENT = "model"

_NAME = "[A-Za-z0-9_][A-Za-z0-9_.-]*"
# No part of a path starts with a dot, so a path cannot lead out of the Bundle.
PATH_PATTERN = f"^{_NAME}(/{_NAME}){{0,7}}$"
FileName = Annotated[str, StringConstraints(pattern=f"^{_NAME}$")]
Release = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,4}(\.[0-9]{1,4}){1,2}$")]
PackageName = Annotated[str, StringConstraints(pattern="^[a-z0-9]+(-[a-z0-9]+)*$")]
PackageVersion = Annotated[
    str, StringConstraints(pattern=r"^([0-9]+!)?[0-9]+(\.[0-9]+)*((a|b|rc|\.post|\.dev)[0-9]+)*$")
]
RelativePath = Annotated[str, StringConstraints(pattern=PATH_PATTERN)]


class Source(Record):
    name: str
    revision: str | None = None
    license: str | None = None


class Component(Record):
    """A further graph, or an engine's own folder, in the sub-folder that has its name."""

    format: str
    model_file: FileName
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variant: str = "float"
    quantization: Quantization | None = None
    target: Target | None = None


class BundleInfo(Record):
    """The content of `bundle.json`. Its top level describes the main component."""

    format_version: Literal[1, 2] = 2
    name: str
    variant: str
    format: str
    # A file, or a folder that an engine loads by itself.
    model_file: FileName
    source: Source
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    components: dict[FileName, Component] = Field(default={})
    # The Steps that made this variant from the float model. Format 1 did not record them.
    recipe: tuple[dict[str, JsonValue], ...] = ()
    task: str | None = None
    input_name: str | None = None
    output_name: str | None = None
    # What turns an output into scores, for those where that is not a softmax.
    # "identity" leaves a logit as it is, and "none" is for an output that is a score already.
    activations: dict[str, Literal["sigmoid", "none", "identity"]] = Field(default={})
    # How each output, or each part of one, is compared with the float model's.
    output_kinds: tuple[OutputKind, ...] = ()
    image: ImageSettings | None = None
    text: TextSettings | None = None
    table: TableSettings | None = None
    audio: AudioSettings | None = None
    pooling: Pooling | None = None
    # This is set for a model that an engine runs.
    generation: Generation | None = None
    # A detector's layout, if it was stated. Otherwise its outputs show it.
    box_format: BoxFormat | None = None
    # The name of the user's own class in PROCESSOR_FILE, which prepares inputs and decodes outputs.
    processor: str | None = None
    # Inputs that the source model takes with channels first, and this one with channels last.
    channels_last: tuple[str, ...] = ()
    convolutional: bool = False
    # The graph optimizations that were applied, in words. None of them changes an output.
    savings: tuple[str, ...] = ()
    quantization: Quantization | None = None
    pruning: Pruning | None = None
    target: Target | None = None
    cascade: Cascade | None = None
    rescoring: Rescoring | None = None
    # The checksum of the float model file, or of the checkpoint, that this one was made from.
    parent: str | None = None
    accuracy: Accuracy | None = None
    tuning: Tuning | None = None
    # The highest opset of its ONNX graphs, and the oldest release that loads them all, under the
    # name of the runtime's package. Both follow from the files, and older Bundles have neither.
    opset: int | None = None
    oldest_runtime: dict[str, Release] = Field(default={})
    # For an estimator: the packages that its parts come from, with the versions that saved it.
    libraries: dict[PackageName, PackageVersion] = Field(default={})
    files: dict[RelativePath, str] = Field(default={})

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.inputs or not self.outputs:
            raise ValueError("a model needs at least one input and one output")
        if self.model_file == "model.skops" and self.format != "sklearn":
            raise ValueError("only the sklearn format has a .skops file")
        if MAIN_COMPONENT in self.components:
            raise ValueError(f"only the main component may be named {MAIN_COMPONENT!r}")
        if self.cascade and not self.components.keys() >= set(self.cascade.components):
            raise ValueError("each stage of a cascade needs a component")
        return self

    def files_of(self, name: str) -> dict[str, str]:
        """Return the checksums of a file with its external weights, or of a folder's files."""
        return {
            path: digest
            for path, digest in self.files.items()
            if path in (name, name + WEIGHTS_SUFFIX) or path.startswith(f"{name}/")
        }

    @property
    def onnx_files(self) -> list[str]:
        """The paths of the ONNX graphs of all its components."""
        parts = self.components.items()
        others = [f"{name}/{own.model_file}" for name, own in parts if own.format == "onnx"]
        return [self.model_file, *others] if self.format == "onnx" else others

    def needing(self, release: str | None, opset: int | None) -> Self:
        """Return the description with this oldest release of ONNX Runtime, and this opset."""
        oldest = {"onnxruntime": release} if release else {}
        return self.model_copy(update={"oldest_runtime": oldest, "opset": opset})

    @property
    def model_digest(self) -> str:
        """The checksum of the main component's graph and weights."""
        files = self.files_of(self.model_file)
        return files[self.model_file] if files.keys() == {self.model_file} else value_digest(files)

    @property
    def max_length(self) -> int | None:
        """The most tokens that the model takes, if it has a limit that is known."""
        return self.text.max_length if self.text else None

    @property
    def processor_settings(self) -> tuple[Record | None, ...]:
        return self.image, self.text, self.table, self.audio

    @property
    def main_input(self) -> TensorSpec:
        return next((s for s in self.inputs if s.name == self.input_name), self.inputs[0])

    @property
    def mask_input(self) -> str | None:
        """The input that marks a text's real tokens, if there is one."""
        masks = (s.name for s in self.inputs if s.name in ("attention_mask", "input_mask"))
        return next(masks, None) if self.text else None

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
        parts: list[BundleInfo | Component] = [self, *self.components.values()]
        return any(
            part.format in ("torch", *LIBRARY_NAMES)
            and part.model_file not in ("model.skops", BOOSTER_FILES.get(part.format))
            for part in parts
        )

    @property
    def is_exact(self) -> bool:
        """Whether it computes in float32. In other types, rounding errors build on each other."""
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
