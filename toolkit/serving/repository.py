"""A model repository: a folder of Bundles, or of NAME/VERSION/FILE as AMD and Triton lay it out."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from toolkit.backends import Backend, default_backend
from toolkit.bundle import INFO_FILE, LIBRARY_NAMES, Bundle, TensorSpec
from toolkit.data.text_files import read_text
from toolkit.errors import InputError, first_words
from toolkit.models.prepare import prepare_for
from toolkit.models.recipes import Recipe
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelSpec
from toolkit.serving.errors import Forbidden, NotFound
from toolkit.serving.plans import MODEL_NAME, Plan, Sizing, plan_model

MAX_CONFIG_BYTES = 1 << 20


class _Tensor(BaseModel):
    name: str
    dims: list[int] = []
    shape: list[int] = []


class _Config(BaseModel):
    """A config.toml or config.pbtxt. protocol/config_file.proto explains the fields."""

    max_batch_size: int = 0
    input: list[_Tensor] = []
    output: list[_Tensor] = []
    inputs: list[_Tensor] = []
    outputs: list[_Tensor] = []
    default_model_filename: str = ""

    def input_shapes(self) -> dict[str, list[int]]:
        batch = [1] if self.max_batch_size or self.inputs else []
        return {item.name: batch + (item.dims or item.shape) for item in self.input or self.inputs}

    def output_names(self) -> list[str]:
        return [item.name for item in self.output or self.outputs]


@dataclass(frozen=True)
class Repository:
    folder: Path
    sizing: Sizing
    # What the server was told to trust.
    trust_pickle: bool
    trust_code: bool
    # The backend for the models that it can run. The others run in their own framework.
    backend: Backend | None

    def entries(self) -> dict[str, dict[str, Path]]:
        """Read the folder, and return the path of each version of each model, oldest first."""
        entries = {}
        for path in sorted(self.folder.iterdir()):
            is_archive = path.is_file() and path.suffix == ".zip"
            name = path.stem if is_archive else path.name
            if MODEL_NAME.fullmatch(name) and (is_archive or path.is_dir()):
                entries[name] = _numbered_versions(path) or {"1": path}
        return entries

    def versions(self, name: str) -> dict[str, Path]:
        if (versions := self.entries().get(name)) is None:
            raise NotFound(f"The repository has no model named {name[:200]!r}.")
        return versions

    def plan(self, name: str, version: str, path: Path) -> Plan:
        """Build the Bundle of one version of a model, and plan how to serve it."""
        self._check_inside(self.folder / name if (self.folder / name).is_dir() else path)
        config = _read_config(self.folder / name)
        if config.default_model_filename:
            path /= config.default_model_filename
            self._check_inside(path)
        bundle, backend = self._build_bundle(path, config)
        aliases = _aliases(list(config.input_shapes()), bundle.info.inputs)
        aliases |= _aliases(config.output_names(), bundle.info.outputs)
        return plan_model(name, version, bundle, backend, aliases, self.sizing)

    def _build_bundle(self, path: Path, config: _Config) -> tuple[Bundle, Backend]:
        spec = ModelSpec(model=path, trust_pickle=self.trust_pickle, trust_code=self.trust_code)
        origin = resolve(spec)
        if origin.info:
            backend = origin.backend(None, [])
        else:
            origin = resolve(_with_config(spec, config, origin.native))
            backend = default_backend(origin.native or "onnx")
        if self.backend and self.backend.format in (backend.format, "onnx"):
            backend = self.backend
        return prepare_for(origin, Recipe(), backend), backend

    def _check_inside(self, path: Path) -> None:
        for inner in (path, *(path.rglob("*") if path.is_dir() else ())):
            if not inner.resolve().is_relative_to(self.folder.resolve()):
                raise Forbidden(f"{inner.name} leads out of the repository.", "Put a copy there.")


def _numbered_versions(path: Path) -> dict[str, Path]:
    if not path.is_dir() or (path / INFO_FILE).exists():
        return {}
    folders = [sub for sub in path.iterdir() if re.fullmatch("[0-9]+", sub.name) and sub.is_dir()]
    return {str(int(sub.name)): sub for sub in sorted(folders, key=lambda sub: int(sub.name))}


def _with_config(spec: ModelSpec, config: _Config, model_format: str | None) -> ModelSpec:
    """Add the input shapes and the output name that a configuration gives for a bare model file."""
    # In these cases the configuration's names need not be the model's own.
    by_position = model_format == "torch" or (model_format == "onnx" and config.inputs)
    shapes = {
        str(index) if by_position else name: shape
        for index, (name, shape) in enumerate(config.input_shapes().items())
        if min(shape[1:], default=0) > 0 and model_format not in LIBRARY_NAMES
    }
    outputs = config.output_names()
    output_name = outputs[0] if model_format == "tensorflow" and len(outputs) == 1 else None
    return replace(spec, shapes=shapes, output_name=output_name)


def _aliases(configured: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, str]:
    """Map the model's names to the configuration's by position, if they have none in common."""
    names = [spec.name for spec in specs]
    return dict(zip(names, configured, strict=False)) if set(configured).isdisjoint(names) else {}


def _read_config(folder: Path) -> _Config:
    files = {own.name.lower(): own for own in folder.glob("*") if own.is_file()}
    path = files.get("config.toml") or files.get("config.pbtxt")
    # As in Triton, an empty file leaves everything to the model.
    if path is None or (path.stat().st_size <= MAX_CONFIG_BYTES and not path.read_bytes().strip()):
        return _Config()
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES:,} bytes")
        parse = tomllib.loads if path.suffix.lower() == ".toml" else _parse_pbtxt
        return _Config.model_validate(parse(read_text(path)))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    except (ValueError, RecursionError) as error:
        cause = first_words(error)
    raise InputError(f"{folder.name}/{path.name} cannot be read: {cause}.", "Fix it, or remove it.")


def _parse_pbtxt(text: str, /) -> Any:
    from google.protobuf import json_format, text_format

    from toolkit.protocol.messages import message

    try:
        # The parser can skip an unknown list of messages only if a colon comes before it.
        text = re.sub(r"(?<=\w)(\s*\[)", r":\1", text)
        parsed = text_format.Parse(text, message("ConfigFile")(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ValueError(error) from None
    return json_format.MessageToDict(parsed, preserving_proto_field_name=True)
