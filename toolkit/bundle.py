"""A Bundle: a self-contained folder with a model, how to feed it, and `bundle.json`."""

import json
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from toolkit.errors import InputError, suggest
from toolkit.files import file_digest, value_digest, write_atomically

FORMAT_VERSION = 1
INFO_FILE = "bundle.json"
LABELS_FILE = "labels.json"
REFERENCE_FILE = "reference.npz"
TOKENIZER_FILE = "tokenizer.json"
MAX_INFO_BYTES = 1 << 20

VARIANTS = ("float", "bf16", "int8", "pruned", "pruned-int8")
MODEL_FILES = {
    "onnx": "model.onnx",
    "torch": "model.pt2",
    "tensorflow": "model.pb",
    "sklearn": "model.joblib",
}
# The torch format can be asked for in its older form, under this name.
TORCHSCRIPT, TORCHSCRIPT_FILE = "torchscript", "model.pt"
SAVED_MODEL_FILE = "saved_model.pb"
# The dtype of a tensor of texts.
TEXT = "str"

FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")]
_Rgb = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class TensorSpec(Record):
    """An input or output. A dimension that can vary is given by its name."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, {'x'.join(map(str, self.shape)) or 'scalar'})"


class ImageRecipe(Record):
    """Resize, crop the centre, then (pixel * scale - mean) / std."""

    resize: PositiveInt | tuple[PositiveInt, PositiveInt]  # the short side, or height and width
    crop: tuple[PositiveInt, PositiveInt] | None = None
    # "tensorflow" is bilinear without the smoothing that Pillow adds when it shrinks.
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming", "tensorflow"]
    # The share of each side that is kept before resizing.
    central_fraction: float = Field(default=1, gt=0, le=1)
    scale: FiniteFloat
    mean: _Rgb
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @property
    def size(self) -> tuple[int, int]:
        side = self.crop or self.resize
        return (side, side) if isinstance(side, int) else side


class TextRecipe(Record):
    """How to call `tokenizer.json`."""

    max_length: PositiveInt
    pad_id: int = 0


class TableRecipe(Record):
    """How a table's rows become the inputs `X`, for numbers, and `texts`."""

    width: PositiveInt
    # With none, columns count by their order.
    names: tuple[str, ...] | None = None
    text_columns: tuple[int, ...] = ()
    # No step reads these, so they are in neither input.
    unread_columns: tuple[int, ...] = ()
    # The estimator takes no gap in these.
    needed_columns: tuple[int, ...] = ()
    # All that a column may hold, where the estimator takes nothing else.
    categories: dict[int, tuple[str | float, ...]] = {}
    # What the output `label` can be, in the order of `probabilities`.
    classes: tuple[int, ...] | tuple[str, ...] = ()
    # Whether the estimator holds the user's own classes or functions.
    has_own_code: bool = False

    @property
    def number_columns(self) -> list[int]:
        return sorted(set(range(self.width)) - {*self.text_columns, *self.unread_columns})


class Pooling(Record):
    """How tokens' states become a sentence's embedding, as sentence-transformers describes it."""

    modes: tuple[
        Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"], ...
    ] = Field(default=("mean",), min_length=1)
    normalize: bool = False
    max_length: PositiveInt | None = None
    lower_case: bool = False
    # A further step of the model's own, which toolkit cannot take.
    unsupported: str | None = None


class Source(Record):
    name: str
    revision: str | None = None
    license: str | None = None


class Target(Record):
    """The CPU that a recipe was chosen for. It needs one of `any_features`, if there are any."""

    name: str
    any_features: tuple[str, ...] = ()

    def suits(self, features: Collection[str]) -> bool:
        return not self.any_features or any(flag in features for flag in self.any_features)


class Quantization(Record):
    recipe: str
    weight_bits: int | None = None
    calibration: str | None = None
    rows_singly: bool = False


class Pruning(Record):
    """Operations are counted on one input of `shape`, a multiplication and an addition as two."""

    ratio: float
    flops_before: int
    flops_after: int
    parameters_before: int
    parameters_after: int
    shape: tuple[int, ...]
    # What went, in words.
    removed: str
    calibration: str
    # What is left of the pixels or the tokens, if those were pruned.
    positions: str | None = None

    def __str__(self) -> str:
        flops = f"{self.flops_before / 1e9:.3g} to {self.flops_after / 1e9:.3g} GFLOP"
        size = f"{self.parameters_before / 1e6:.3g} to {self.parameters_after / 1e6:.3g} million"
        return f"{self.ratio:.0%} of the compute: {flops}, {size} parameters; {self.removed}"


class Tuning(Record):
    """How `tune` found that a Bundle is best run, on which Machine, and all that it measured."""

    goal: Literal["latency", "throughput"]
    backend: str
    threads: PositiveInt
    instances: PositiveInt
    batch: PositiveInt
    # The Machine in words, and what about it decides the best layout.
    machine: str
    machine_kind: str
    # Whether one instance had as many threads as that Machine could give it.
    is_widest: bool
    evidence: dict[str, JsonValue] = {}

    def __str__(self) -> str:
        return (
            f"for {self.goal}: {self.backend}, {self.instances}x{self.threads} (instances x "
            f"threads), batch {self.batch}, on {self.machine}"
        )


class Accuracy(Record):
    """What a changed model lost against float, in points, and on which data."""

    data: str
    metric: str
    samples: int
    value: float
    drop: float
    drop_low: float
    drop_high: float

    @classmethod
    def of(cls, data: str, metric: str, found: Any) -> Self:
        """`found` has `samples`, `value`, and a `drop` with its interval."""
        drop = {"drop": found.drop.value, "drop_low": found.drop.low, "drop_high": found.drop.high}
        return cls(data=data, metric=metric, samples=found.samples, value=found.value, **drop)

    def __str__(self) -> str:
        return (
            f"{self.metric} {self.value:.1f}, a drop of {self.drop:.1f} points "
            f"({self.drop_low:.1f} to {self.drop_high:.1f}) on {self.samples:,} samples of "
            f"{self.data}"
        )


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
    activations: dict[str, Literal["sigmoid", "none"]] = {}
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
    files: dict[FileName, str] = {}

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

    @property
    def is_pickled(self) -> bool:
        """Whether loading it can run any code."""
        return self.format in ("torch", "sklearn") and self.model_file != "model.skops"

    @property
    def is_exact(self) -> bool:
        """Whether it computes in float32. In any other type, one flipped rounding sets off more."""
        return self.quantization is None and self.variant != "bf16"

    @property
    def fixed_batch(self) -> int | None:
        """The only batch size that the model takes, if it has one."""
        spec = self.main_input
        return spec.fixed(0) if len(spec.shape) > 1 else spec.fixed(0) and 1


@dataclass(frozen=True)
class Bundle:
    path: Path
    info: BundleInfo

    @property
    def model_path(self) -> Path:
        return self.path / self.info.model_file

    @property
    def checksum(self) -> str:
        """Identifies what the Bundle computes; evidence added later leaves it unchanged."""
        described = self.info.model_dump(
            mode="json", exclude={"accuracy", "tuning"}, exclude_defaults=True
        )
        return value_digest(described)

    @property
    def size_bytes(self) -> int:
        return sum((self.path / name).stat().st_size for name in [INFO_FILE, *self.info.files])

    def at(self, path: Path) -> "Bundle":
        """The same Bundle, as one who sees its folder at `path` knows it."""
        return Bundle(path, self.info)

    def changed_to(self, variant: str) -> BundleInfo:
        """The description of a variant that is made from this one. No evidence carries over."""
        parent = self.info.parent or self.info.files[self.info.model_file]
        changes = {"variant": variant, "parent": parent, "accuracy": None, "tuning": None}
        return self.info.model_copy(update=changes)

    def converted(self, folder: Path, model_format: str, **changes: Any) -> "Bundle":
        """A draft of this model in another format: `folder` gets all but the model's own files."""
        self.copy_files(folder, skip=(self.info.model_file, SAVED_MODEL_FILE))
        changes |= {"format": model_format, "model_file": MODEL_FILES[model_format]}
        changes |= {"accuracy": None, "tuning": None, "savings": ()}
        return Bundle(folder, self.info.model_copy(update=changes))

    def labels(self) -> tuple[str, ...] | None:
        if LABELS_FILE not in self.info.files:
            return None
        return tuple(json.loads((self.path / LABELS_FILE).read_bytes()))

    def copy_files(self, folder: Path, *, skip: tuple[str, ...] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in self.info.files.keys() - set(skip):
            shutil.copyfile(self.path / name, folder / name)


def variant_named(name: str) -> str:
    if name not in VARIANTS:
        raise InputError(f"There is no variant named {name!r}.", suggest(name, VARIANTS))
    return name


def quantized_elsewhere(rows_singly: bool = False) -> Quantization:
    return Quantization(recipe="quantized elsewhere", rows_singly=rows_singly)


def variant_that_is(*, pruned: object, int8: object) -> str:
    """The name of a changed variant. At least one of the two is true."""
    return "-".join(["pruned"] * bool(pruned) + ["int8"] * bool(int8))


def write_labels(folder: Path, labels: tuple[str, ...]) -> None:
    write_atomically(folder / LABELS_FILE, json.dumps(labels, indent=0, ensure_ascii=False))


def write_info(folder: Path, info: BundleInfo) -> None:
    write_atomically(folder / INFO_FILE, info.model_dump_json(indent=2) + "\n")


def seal(folder: Path, info: BundleInfo) -> Bundle:
    """Make a Bundle of `folder` by recording the checksum of every file in it."""
    names = sorted(path.name for path in folder.iterdir() if path.name != INFO_FILE)
    info = info.model_copy(update={"files": {name: file_digest(folder / name) for name in names}})
    write_info(folder, info)
    return Bundle(folder, info)


def open_bundle(folder: Path, shown_as: Path | None = None) -> Bundle:
    """Read a Bundle and verify its files against their checksums."""
    shown_as = shown_as or folder
    info = _read_info(folder / INFO_FILE, shown_as)
    needed = {info.model_file, REFERENCE_FILE, *([TOKENIZER_FILE] if info.text else [])}
    for name in sorted(needed | info.files.keys()):
        if not (folder / name).is_file():
            raise _damaged(shown_as, f"{name} is missing")
        if file_digest(folder / name) != info.files.get(name):
            raise _damaged(shown_as, f"{name} does not match its checksum")
    return Bundle(folder.absolute(), info)


def _read_info(path: Path, folder: Path) -> BundleInfo:
    if not path.is_file():
        raise _damaged(folder, f"{INFO_FILE} is missing")
    if path.stat().st_size > MAX_INFO_BYTES:
        raise _damaged(folder, f"{INFO_FILE} is over the limit of {MAX_INFO_BYTES:,} bytes")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise _damaged(folder, f"{INFO_FILE} is not valid JSON") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"The Bundle {folder} has format version {version}; this toolkit reads up to "
            f"{FORMAT_VERSION}.",
            "Upgrade toolkit.",
        )
    try:
        return BundleInfo.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the document"
        raise _damaged(folder, f"in {INFO_FILE}, {place}: {problem['msg']}") from None


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(
        f"The Bundle {folder} is damaged: {cause}.",
        "Copy it again from its origin, or remake it with `toolkit get model`.",
    )
