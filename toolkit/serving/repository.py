"""A folder of models: NAME/ or NAME.zip as a Bundle, or AMD's and Triton's NAME/VERSION/FILE."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from toolkit.backends import Backend, backend_named, default_backend
from toolkit.bundle import INFO_FILE, Bundle, TensorSpec
from toolkit.data.text_files import read_text
from toolkit.errors import InputError, first_words
from toolkit.models.resolve import ModelOptions, resolve
from toolkit.models.variants import VariantOptions
from toolkit.serving.plans import NAME
from toolkit.serving.refusals import Forbidden, NotFound

MAX_CONFIG_BYTES = 1 << 20


class _Port(BaseModel):
    name: str
    dims: list[int] = []
    shape: list[int] = []


class _Config(BaseModel):
    """Triton writes `input` and `dims`; AMD writes `inputs` and `shape`, and never a batch axis."""

    max_batch_size: int = 0
    input: list[_Port] = []
    output: list[_Port] = []
    inputs: list[_Port] = []
    outputs: list[_Port] = []
    default_model_filename: str = ""

    def shapes(self) -> dict[str, list[int]]:
        batch = [1] * bool(self.max_batch_size or self.inputs)
        return {own.name: batch + (own.dims or own.shape) for own in self.input or self.inputs}


@dataclass(frozen=True)
class Repository:
    folder: Path
    trust_pickle: bool = False
    # For the models that it can run. The others run in their own framework.
    backend: str | None = None

    def entries(self) -> dict[str, dict[str, Path]]:
        """Each name's versions, oldest first, as they are now."""
        found = {}
        for path in sorted(self.folder.iterdir()):
            name = path.stem if path.is_file() and path.suffix == ".zip" else path.name
            if not NAME.fullmatch(name) or not (path.is_dir() or name != path.name):
                continue
            inner = path.iterdir() if path.is_dir() and not (path / INFO_FILE).exists() else ()
            numbered = [
                own for own in inner if own.name.isascii() and own.name.isdecimal() and own.is_dir()
            ]
            numbered.sort(key=lambda own: int(own.name))
            found[name] = {str(int(own.name)): own for own in numbered} or {"1": path}
        return found

    def versions(self, name: str) -> dict[str, Path]:
        if (versions := self.entries().get(name)) is None:
            raise NotFound(f"The repository has no model named {name[:200]!r}.")
        return versions

    def prepared(self, name: str, path: Path) -> tuple[Bundle, Backend, dict[str, str]]:
        """With the names that its configuration gives its inputs and outputs."""
        self._check_inside(self.folder / name if (self.folder / name).is_dir() else path)
        config = _read_config(self.folder / name)
        if config.default_model_filename:
            self._check_inside(path := path / config.default_model_filename)
        options = ModelOptions(trust_pickle=self.trust_pickle)
        origin = resolve(path, options)
        inputs, outputs = (
            [own.name for own in a or b]
            for a, b in ((config.input, config.inputs), (config.output, config.outputs))
        )
        if not origin.info:
            # There, the configuration's names need not be the model's own.
            by_position = origin.native == "torch" or (origin.native == "onnx" and config.inputs)
            shapes = {
                str(at) if by_position else own: shape
                for at, (own, shape) in enumerate(config.shapes().items())
                if min(shape[1:], default=0) > 0 and origin.native != "sklearn"
            }
            end = outputs[0] if origin.native == "tensorflow" and len(outputs) == 1 else None
            origin = resolve(path, replace(options, shapes=shapes, output_name=end))
        backend = (
            origin.backend(None, []) if origin.info else default_backend(origin.native or "onnx")
        )
        if self.backend and (named := backend_named(self.backend)).format in (
            backend.format,
            "onnx",
        ):
            backend = named
        bundle = origin.on(backend, None, VariantOptions())
        return (
            bundle,
            backend,
            _aliases(inputs, bundle.info.inputs) | _aliases(outputs, bundle.info.outputs),
        )

    def _check_inside(self, path: Path) -> None:
        for own in (path, *(path.rglob("*") if path.is_dir() else ())):
            if not own.resolve().is_relative_to(self.folder.resolve()):
                raise Forbidden(f"{own.name} leads out of the repository.", "Put a copy there.")


def _aliases(names: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, str]:
    """From the model's names to the configuration's, by position, if they have none in common."""
    own = [spec.name for spec in specs]
    return dict(zip(own, names, strict=False)) if set(names).isdisjoint(own) else {}


def _read_config(folder: Path) -> _Config:
    path = next((p for p in (folder / "config.toml", folder / "config.pbtxt") if p.is_file()), None)
    if path is None:
        return _Config()
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES:,} bytes")
        text = read_text(path)
        return _Config.model_validate(
            tomllib.loads(text) if path.suffix == ".toml" else _from_pbtxt(text)
        )
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    except (ValueError, RecursionError) as error:
        cause = first_words(error)
    raise InputError(
        f"{folder.name}/{path.name} cannot be read: {cause}.", "Mend it, or remove it."
    )


def _from_pbtxt(text: str) -> Any:
    from google.protobuf import json_format, text_format

    from toolkit.protocol.messages import message

    try:
        # The parser can skip a list of messages that it does not know only after a colon.
        text = re.sub(r"(?<=\w)(\s*\[)", r":\1", text)
        parsed = text_format.Parse(text, message("ConfigFile")(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ValueError(error) from None
    return json_format.MessageToDict(parsed, preserving_proto_field_name=True)
