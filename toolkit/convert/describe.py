"""What a user says about a model, and saving it in the model's Bundle."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import Bundle, BundleInfo, OutputKind, Pooling, TensorSpec, write_labels
from toolkit.bundle.info import PROCESSOR_FILE
from toolkit.bundle.processing import BOX_FORMATS, POOLING_MODES
from toolkit.data import read_class_names
from toolkit.errors import InputError, flag_for, suggest
from toolkit.processors.own_code import OwnProcessor
from toolkit.processors.preprocess import preprocess_identity, read_preprocess, with_max_length
from toolkit.tasks import task_name, task_of, task_type_of
from toolkit.tasks.common.classifier import check_label_count
from toolkit.tasks.common.pooling import EmbeddingOptions

_BOX_FORMAT_ALIASES = {
    **dict.fromkeys(("yolo11", "yolov11", "yolov9", "yolo12"), "yolov8"),
    **dict.fromkeys(("end2end", "e2e", "yolov10", "yolo26"), "end-to-end"),
}


@dataclass(frozen=True)
class Description:
    """The options that describe a model. Each overrides what the model says of itself."""

    task: str | None = None
    labels: str | Path | None = None
    input_name: str | None = None
    output_name: str | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    preprocess: str | Path | None = None
    max_length: int | None = None
    output_kinds: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    # For an embedding model. False and an empty text are values too.
    pooling: str | None = field(default=None, kw_only=True)
    normalize: bool | None = field(default=None, kw_only=True)
    prompt: str | None = field(default=None, kw_only=True)
    query_prompt: str | None = field(default=None, kw_only=True)
    document_prompt: str | None = field(default=None, kw_only=True)
    dimensions: int | None = field(default=None, kw_only=True)
    box_format: str | None = field(default=None, kw_only=True)
    # The user's own processor, as FILE.py:Class.
    processor: str | None = field(default=None, kw_only=True)
    # Whether the data is ready-made arrays, so that a file's metadata gives the model no task.
    has_array_inputs: bool = field(default=False, kw_only=True)

    @property
    def embedding(self) -> dict[str, Any]:
        """Those options of an embedding that are set, validated."""
        given = {name: getattr(self, name) for name in EmbeddingOptions.model_fields}
        if isinstance((options := EmbeddingOptions.of(given)).pooling, bool):
            raise InputError(
                f"Here, pooling names a mode, and cannot be {self.pooling!r}.",
                f"Use one of {', '.join(POOLING_MODES)}.",
            )
        return options.model_dump(exclude_none=True)

    def identity(self) -> dict[str, Any]:
        """Validate the options, and return those that are set, with files replaced by content."""
        given = {name: value for name, value in vars(self).items() if value} | self.embedding
        if self.task:
            given["task"] = task_name(self.task)
        if self.labels:
            given["labels"] = read_class_names(Path(self.labels))
        if self.preprocess:
            given["preprocess"] = preprocess_identity(self.preprocess)
        if self.processor:
            own = OwnProcessor.named(self.processor)
            given["processor"] = own.name, own.digest
        if self.box_format:
            given["box_format"] = _box_format(self.box_format)
        for name, kind in self.output_kinds.items():
            OutputKind.given(name, kind)
        return given

    def with_implied_task(self) -> Self:
        """Add the task that --processor or --box-format stands for."""
        if not (self.processor or self.box_format):
            return self
        if self.processor and (self.preprocess or self.box_format):
            flag = "--preprocess" if self.preprocess else "--box-format"
            raise InputError(f"--processor does the work of {flag}.", "Leave out one of them.")
        task = OwnProcessor.named(self.processor).task if self.processor else "object-detection"
        if self.task and task_name(self.task) != task:
            flag = "--processor" if self.processor else "--box-format"
            raise InputError(f"{flag} is for {task}, not for {self.task}.", "Leave out --task.")
        return replace(self, task=task)


def _box_format(name: str) -> str:
    name = _BOX_FORMAT_ALIASES.get(name.lower(), name.lower())
    if name not in BOX_FORMATS:
        raise InputError(f"There is no box format named {name!r}.", suggest(name, BOX_FORMATS))
    return name


def apply_description(folder: Path, info: BundleInfo, description: Description) -> BundleInfo:
    """Write the described labels and tokenizer into `folder`, and return the amended `info`."""
    changes: dict[str, Any] = {"inputs": _with_sizes(info, description.shapes)}
    if description.labels:
        write_labels(folder, read_class_names(Path(description.labels)))
    if description.input_name:
        changes["input_name"] = _spec_named(description.input_name, info.inputs, "input").name
    if description.output_name:
        changes["output_name"] = _spec_named(description.output_name, info.outputs, "output").name
    if description.output_kinds:
        changes["output_kinds"] = _with_given_kinds(info, description.output_kinds)
    if description.preprocess:
        changes |= read_preprocess(description.preprocess, info.model_copy(update=changes), folder)
    if description.box_format:
        changes["box_format"] = _box_format(description.box_format)
    if description.processor:
        own = OwnProcessor.named(description.processor)
        shutil.copyfile(own.file, folder / PROCESSOR_FILE)
        changes |= {"processor": own.name, "image": None}
        if own.labels and not description.labels:
            write_labels(folder, own.labels)
    elif description.preprocess and info.processor:
        raise InputError(f"{info.name} has a processor of its own.", "Leave out --preprocess.")
    if description.task:
        changes["task"] = task_name(description.task)
    if info.max_length and (description.max_length or 0) > info.max_length:
        raise InputError(
            f"{info.name} takes at most {info.max_length} tokens.", "Lower --max-length."
        )
    info = with_embedding_options(info.model_copy(update=changes), description)
    return with_max_length(info, description.max_length) if description.max_length else info


def with_embedding_options(info: BundleInfo, description: Description) -> BundleInfo:
    if not (given := description.embedding):
        return info
    if not task_type_of(info).has_pooling:
        raise InputError(
            f"{flag_for(next(iter(given)))} is for embedding models, not for {info.name}.",
            "Leave it out, or add --task feature-extraction.",
        )
    pooling = EmbeddingOptions.of(given).applied_to(info.pooling or Pooling())
    return info.model_copy(update={"pooling": pooling})


def check_description(bundle: Bundle) -> None:
    """Refuse a description that does not fit the model."""
    if bundle.info.task:
        task = task_of(bundle)
        if bundle.info.generation and not task.text_key:
            raise InputError(f"{bundle.info.name} cannot do {task.name}.", "Leave out --task.")
        task.processor.check()
        task.check()
    elif labels := bundle.labels():
        output = read_cases(bundle.path)[0].outputs[bundle.info.main_output.name]
        width = output.shape[-1] if output.ndim else 1
        check_label_count(bundle.info.name, labels, 2 if (width, len(labels)) == (1, 2) else width)


def _with_given_kinds(info: BundleInfo, kinds: Mapping[str, str]) -> tuple[OutputKind, ...]:
    """Return the model's output kinds, with the user's choices in place of the guessed ones."""
    given = {}
    for name, text in kinds.items():
        spec = _spec_named(name, info.outputs, "output")
        given[spec.name] = kind = OutputKind.given(spec.name, text)
        rank, axis = len(spec.shape), kind.axis
        if axis is None or not rank:
            continue
        if not -rank <= axis < rank or axis % rank == spec.batch_axis:
            raise InputError(
                f"The output {spec} has no axis {kind.axis} that could hold classes.",
                "Axes count from 0, and the batch is one of them. Correct --output-kind.",
            )
    return (*(own for own in info.output_kinds if own.output not in given), *given.values())


def _spec_named(name: str, specs: Sequence[TensorSpec], side: str) -> TensorSpec:
    for spec in specs:
        # In TensorFlow, `name` and `name:0` both mean a node's first output.
        if spec.name in (name, name.removesuffix(":0")):
            return spec
    raise InputError(
        f"The model has no {side} named {name!r}.", f"Its {side}s are {', '.join(map(str, specs))}."
    )


def _with_sizes(info: BundleInfo, shapes: Mapping[str, Sequence[int]]) -> tuple[TensorSpec, ...]:
    """Return the inputs with the sizes to measure at. Their free axes stay free."""
    inputs = info.inputs
    given = {}
    for name, shape in shapes.items():
        is_position = name in map(str, range(len(inputs))) and all(name != s.name for s in inputs)
        spec = inputs[int(name)] if is_position else _spec_named(name, inputs, "input")
        if not spec.shape:
            # The model does not say how many axes the input has. Outside ONNX the given sizes
            # become fixed, because the converters need them.
            rest = ["?"] * (len(shape) - 1) if info.format == "onnx" else shape[1:]
            spec = spec.model_copy(update={"shape": ("batch", *rest), "batch_axis": 0})
        if len(shape) != len(spec.shape) or any(
            spec.fixed(axis) not in (None, size) for axis, size in enumerate(shape)
        ):
            raise InputError(
                f"The shape {'x'.join(map(str, shape))} does not fit the input {spec}.",
                "Give --shape a size for every axis, keeping those that are fixed.",
            )
        # A server's configuration writes the batch as -1.
        sizes = tuple(max(size, 1) for size in shape)
        given[spec.name] = spec.model_copy(update={"measured_at": sizes})
    named = {
        name: size
        for spec in given.values()
        for name, size in zip(spec.shape, spec.measured_at, strict=True)
        if name != "?"
    }

    def with_shared_sizes(spec: TensorSpec) -> TensorSpec:
        """Size another input's free axes like the given axes that have the same names."""
        if not spec.free_axes or any(spec.shape[axis] not in named for axis in spec.free_axes):
            return spec
        sizes = tuple(spec.fixed(a) or named.get(name, 1) for a, name in enumerate(spec.shape))
        return spec.model_copy(update={"measured_at": sizes})

    return tuple(given.get(spec.name) or with_shared_sizes(spec) for spec in inputs)
