"""Reading a repository model's configuration: Triton's config.pbtxt, or AMD's config.toml."""

import math
import re
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError, model_validator

from toolkit.data.text_files import read_text
from toolkit.errors import InputError, first_words
from toolkit.protocol.shapes import FREE, DeclaredShape

MAX_CONFIG_BYTES = 1 << 20
# The threads of each instance in Triton's ONNX Runtime backend, and of all in its OpenVINO backend.
THREADS_OF_EACH, THREADS_OF_ALL = "intra_op_thread_count", "INFERENCE_NUM_THREADS"

# These keys mean something else, or nothing, in AMD's format.
_TRITON_ONLY = {"instance_group", "parameters"}
# This matches a string or a comment, or else the place between a field's name and its list.
_BEFORE_LIST = re.compile(
    r"""("(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?|#.*+)|(?<=\w)(?=(?:\s|#.*+)*+\[)"""
)


class _Reshape(BaseModel):
    shape: list[int] = []


class _Tensor(BaseModel):
    name: str
    dims: list[int] = []
    shape: list[int] = []
    reshape: _Reshape | None = None

    @model_validator(mode="after")
    def _can_be_reshaped(self) -> Self:
        if self.reshape is not None:
            dims, shape = self.dims, self.reshape.shape
            is_valid = all(size > 0 or size == FREE for size in (*dims, *shape))
            if not is_valid or _sizes_between_free(dims) != _sizes_between_free(shape):
                raise ValueError(f"the dims {dims} of {self.name} cannot be reshaped to {shape}")
        return self


class _InstanceGroup(BaseModel):
    count: NonNegativeInt = 1
    kind: str = "KIND_AUTO"


class _Parameter(BaseModel):
    string_value: str = ""


class ModelConfig(BaseModel):
    """What toolkit uses of a configuration. protocol/config_file.proto explains the fields."""

    max_batch_size: NonNegativeInt | None = None
    input: list[_Tensor] = []
    output: list[_Tensor] = []
    inputs: list[_Tensor] = []
    outputs: list[_Tensor] = []
    default_model_filename: str = ""
    instance_group: list[_InstanceGroup] = []
    parameters: dict[str, _Parameter] = {}

    def input_shapes(self) -> dict[str, DeclaredShape]:
        return self._shapes(self.input or self.inputs)

    def output_shapes(self) -> dict[str, DeclaredShape]:
        return self._shapes(self.output or self.outputs)

    def _shapes(self, tensors: list[_Tensor]) -> dict[str, DeclaredShape]:
        has_batch = bool(self.max_batch_size or self.inputs or self.outputs)
        return {
            own.name: DeclaredShape(
                tuple(own.dims or own.shape),
                None if own.reshape is None else tuple(own.reshape.shape),
                has_batch,
            )
            for own in tensors
        }

    @property
    def forbids_batching(self) -> bool:
        """Whether requests must run singly. Triton takes no value as 0 if the inputs are listed."""
        return self.max_batch_size == 0 or (self.max_batch_size is None and bool(self.input))

    @property
    def instances(self) -> int | None:
        """The number of instances that are to run on the CPU, if it is given."""
        groups = (own for own in self.instance_group if own.kind in ("KIND_CPU", "KIND_AUTO"))
        return sum(own.count for own in groups) or None

    @property
    def threads(self) -> int | None:
        """The number of threads of each instance, if it is given."""
        if total := self._count(THREADS_OF_ALL):
            return max(total // (self.instances or 1), 1)
        return self._count(THREADS_OF_EACH)

    def _count(self, key: str) -> int | None:
        text = self.parameters.get(key, _Parameter()).string_value.strip()
        return int(text) or None if re.fullmatch("[0-9]{1,9}", text) else None


def read_config(folder: Path) -> ModelConfig:
    files = {own.name.lower(): own for own in folder.glob("*") if own.is_file()}
    path = files.get("config.toml") or files.get("config.pbtxt")
    # As in Triton, an empty file leaves everything to the model.
    if path is None or (path.stat().st_size <= MAX_CONFIG_BYTES and not path.read_bytes().strip()):
        return ModelConfig()
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES:,} bytes")
        parse = _parse_toml if path.suffix.lower() == ".toml" else _parse_pbtxt
        return ModelConfig.model_validate(parse(read_text(path)))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        cause = f"{place}: {problem['msg'].removeprefix('Value error, ')}"
    except (ValueError, RecursionError) as error:
        cause = first_words(error)
    raise InputError(f"{folder.name}/{path.name} cannot be read: {cause}.", "Fix it, or remove it.")


def _sizes_between_free(shape: list[int]) -> list[int]:
    """Count the values before, between and after the free axes. A reshape must keep each count."""
    ends = [-1, *(axis for axis, size in enumerate(shape) if size == FREE), len(shape)]
    return [math.prod(shape[ends[at] + 1 : ends[at + 1]]) for at in range(len(ends) - 1)]


def _parse_toml(text: str, /) -> Any:
    return {key: value for key, value in tomllib.loads(text).items() if key not in _TRITON_ONLY}


def _parse_pbtxt(text: str, /) -> Any:
    from google.protobuf import json_format, text_format

    from toolkit.protocol.messages import message

    try:
        # The parser can skip an unknown list of messages only if a colon comes before it.
        text = _BEFORE_LIST.sub(lambda found: found[1] or ":", text)
        parsed = text_format.Parse(text, message("ConfigFile")(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ValueError(error) from None
    return json_format.MessageToDict(parsed, preserving_proto_field_name=True)
