"""A model repository: a folder of Bundles, or of NAME/VERSION/FILE as AMD and Triton lay it out."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit import progress
from toolkit.backends import Backend, default_backend
from toolkit.bundle import INFO_FILE, LIBRARY_NAMES, Bundle, TensorSpec
from toolkit.errors import InputError
from toolkit.hardware import detect
from toolkit.models.prepare import prepare_for
from toolkit.models.recipes import Recipe
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelSpec
from toolkit.protocol.shapes import FREE, DeclaredShape
from toolkit.serving.errors import Forbidden, NotFound
from toolkit.serving.model_config import ModelConfig, read_config
from toolkit.serving.plans import MODEL_NAME, Plan, Sizing, plan_model

# A size that most models take for an image's side, or for the length of a sequence.
_USUAL_SIZE = 224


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
        config = read_config(self.folder / name)
        # A Bundle says itself which of its files is the model.
        if config.default_model_filename and not (path / INFO_FILE).is_file():
            path /= config.default_model_filename
            self._check_inside(path)
        try:
            bundle, backend = self._build_bundle(path, config, sizes_free_axes=False)
        except InputError:
            # Reference outputs need a size for every axis, and a repository has no --shape.
            if not any(FREE in own.for_model[1:] for own in config.input_shapes().values()):
                raise
            bundle, backend = self._build_bundle(path, config, sizes_free_axes=True)
        info, inputs, outputs = bundle.info, config.input_shapes(), config.output_shapes()
        aliases = _aliases(list(inputs), info.inputs) | _aliases(list(outputs), info.outputs)
        sizing = _with_settings(self.sizing, config, name)
        return replace(
            plan_model(name, version, bundle, backend, aliases, sizing),
            input_shapes=_with_scalars(inputs, info.inputs, aliases),
            output_shapes=_with_scalars(outputs, info.outputs, aliases),
        )

    def _build_bundle(
        self, path: Path, config: ModelConfig, *, sizes_free_axes: bool
    ) -> tuple[Bundle, Backend]:
        spec = ModelSpec(model=path, trust_pickle=self.trust_pickle, trust_code=self.trust_code)
        origin = resolve(spec)
        if origin.info:
            backend = origin.backend(None, [])
        else:
            origin = resolve(_with_config(spec, config, origin.native, sizes_free_axes))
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


def _with_config(
    spec: ModelSpec, config: ModelConfig, model_format: str | None, sizes_free_axes: bool
) -> ModelSpec:
    """Add the input shapes and the output name that a configuration gives for a bare model file."""
    # In these cases the configuration's names need not be the model's own.
    by_position = model_format == "torch" or (model_format == "onnx" and config.inputs)
    declared, shapes = config.input_shapes(), {}
    for index, name in _positions(list(declared)).items():
        shape = declared[name].for_model
        if sizes_free_axes:
            shape = (*shape[:1], *(_USUAL_SIZE if size == FREE else size for size in shape[1:]))
        # An ONNX file has its own shapes, and one axis may be a scalar's or that of one sample.
        has_use = len(shape) > (1 if model_format == "onnx" else 0)
        if has_use and min(shape[1:], default=1) > 0 and model_format not in LIBRARY_NAMES:
            shapes[str(index) if by_position else name] = [max(shape[0], 1), *shape[1:]]
    outputs = list(config.output_shapes())
    output_name = outputs[0] if model_format == "tensorflow" and len(outputs) == 1 else None
    return replace(spec, shapes=shapes, output_name=output_name)


def _with_settings(sizing: Sizing, config: ModelConfig, name: str) -> Sizing:
    """Take from a configuration the batch size and the layout that the options leave open."""
    batch = 1 if config.forbids_batching else sizing.max_batch or config.max_batch_size
    sizing = replace(sizing, max_batch=batch)
    if sizing.threads or sizing.instances or not (config.threads or config.instances):
        return sizing
    cpus = detect().usable_cpus or 1
    threads = config.threads and min(config.threads, cpus)
    instances = min(config.instances or 1, cpus // (threads or 1))
    if (threads, instances) != (config.threads, config.instances or 1):
        progress.warn(
            f"The configuration of {name} asks for more than the {cpus} CPUs that are usable here, "
            "so it gets fewer instances or threads."
        )
    return replace(sizing, threads=threads, instances=instances)


def _with_scalars(
    shapes: Mapping[str, DeclaredShape], specs: Sequence[TensorSpec], aliases: Mapping[str, str]
) -> dict[str, DeclaredShape]:
    """Triton has no empty dims, so a scalar of the model is declared as one value."""
    scalars = {aliases.get(spec.name, spec.name) for spec in specs if not spec.shape}
    return {
        name: replace(own, reshape=()) if name in scalars and own == DeclaredShape((1,)) else own
        for name, own in shapes.items()
    }


def _positions(configured: Sequence[str]) -> dict[int, str]:
    """Number the tensors as they are listed, unless each is named as Triton's NAME__INDEX."""
    numbered = (re.fullmatch(r".*__([0-9]{1,4})", name) for name in configured)
    positions = {int(found[1]): found[0] for found in numbered if found}
    is_numbered = len(positions) == len(configured)
    return dict(sorted(positions.items()) if is_numbered else enumerate(configured))


def _aliases(configured: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, str]:
    """Map the model's names to the configuration's by position, if they have none in common."""
    names = [spec.name for spec in specs]
    if not set(configured).isdisjoint(names):
        return {}
    return {names[at]: name for at, name in _positions(configured).items() if at < len(names)}
