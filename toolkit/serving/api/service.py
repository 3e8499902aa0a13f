"""The protocol's calls, shared by both ports. They return documents in the form of its JSON."""

import asyncio
import hmac
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import __version__
from toolkit.backends import Tensors
from toolkit.bundle import TensorSpec
from toolkit.errors import InputError
from toolkit.protocol.bodies import Document
from toolkit.protocol.shapes import FREE, DeclaredShape
from toolkit.protocol.tensors import DATATYPES, datatype_of, tensor_error
from toolkit.serving.catalog import Catalog
from toolkit.serving.errors import Forbidden, Unauthorized
from toolkit.serving.served_model import ServedModel

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
)
_PLATFORMS = {
    "onnx": "onnx_onnxv1",
    "torch": "pytorch_torchscript",
    "tensorflow": "tensorflow_graphdef",
    "tflite": "tensorflow_lite",
}


class Service:
    def __init__(self, catalog: Catalog, api_key: str | None, allow_load: bool) -> None:
        self.catalog, self._api_key, self._allow_load = catalog, api_key, allow_load
        self.needs_key = api_key is not None

    def authorize(self, headers: Mapping[str, Any]) -> None:
        if self._api_key is None:
            return
        scheme, _, token = str(headers.get("authorization", "")).partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else str(headers.get("x-api-key", ""))
        if not hmac.compare_digest(given.encode(errors="replace"), self._api_key.encode()):
            raise Unauthorized(
                "The API key is missing or wrong.", "Send `Authorization: Bearer KEY`."
            )

    def metadata(self) -> Document:
        return {"name": "toolkit", "version": __version__, "extensions": list(_EXTENSIONS)}

    def model_metadata(self, name: str, version: str | None = None) -> Document:
        model = self.catalog.find(name, version)
        return {
            "name": name,
            "versions": self.catalog.versions(name),
            "platform": _PLATFORMS.get(model.info.format, model.info.format),
            "inputs": _tensor_metadata(model.inputs, model.plan.input_shapes),
            "outputs": _tensor_metadata(model.outputs, model.plan.output_shapes),
        }

    def config(self, name: str, version: str | None = None) -> Document:
        """Describe a model in the form of Triton's configuration."""
        model, metadata = self.catalog.find(name, version), self.model_metadata(name, version)
        layout = model.plan.layout
        parameters = {
            "variant": model.info.variant,
            "threads": layout.threads,
            "dynamic_batch": model.max_batch,
        }
        return {
            "name": name,
            "platform": metadata["platform"],
            "backend": model.plan.backend.name,
            # This says that `dims` includes the batch axis. A request may have any number of rows.
            "max_batch_size": 0,
            "input": list(map(_tensor_config, metadata["inputs"])),
            "output": list(map(_tensor_config, metadata["outputs"])),
            "instance_group": [{"name": name, "kind": "KIND_CPU", "count": layout.instances}],
            "parameters": {key: {"string_value": str(value)} for key, value in parameters.items()},
        }

    def statistics(self, name: str | None = None, version: str | None = None) -> Document:
        """Report on one version, on every version of one model, or on every model."""
        if name:
            self.catalog.find(name, version)  # This raises if there is no such model.
        rows = [
            {"name": model.name, "version": model.plan.version, **model.statistics.to_json()}
            for model in self.catalog
            if not name or (model.name == name and version in (None, "", model.plan.version))
        ]
        return {"model_stats": rows}

    async def load_or_unload(self, name: str, is_load: bool, parameters: Iterable[str]) -> Document:
        if not self._allow_load:
            raise Forbidden("Loading and unloading are off.", "Start the server with --allow-load.")
        if is_load and any(parameters):
            raise InputError("A model is loaded from the repository alone, with no parameters.")
        # A client that disconnects must not leave the change half made.
        await asyncio.shield(self.catalog.load(name) if is_load else self.catalog.unload(name))
        return {}


async def infer(model: ServedModel, inputs: Tensors, requested: Mapping[str, int]) -> Tensors:
    """Run a model on tensors that have the names that clients use.

    `requested` names the outputs to return, or is empty for all of them. Each maps to the number of
    top classes to return in its place, or to 0 for the tensor itself.
    """
    _check_request(model, inputs, requested)
    reshaped = _reshaping(model.plan.input_shapes)
    inputs = {
        n: reshaped[n].to_model(n, own) if n in reshaped else own for n, own in inputs.items()
    }
    # AMD's clients send one sample with no batch axis.
    is_unbatched = all(
        inputs[name].ndim == len(spec.shape) - 1 > 0 and spec.fixed(0) in (None, 1)
        for name, spec in model.inputs.items()
    )
    if is_unbatched:
        inputs = {name: value[None] for name, value in inputs.items()}
    outputs = await model.infer({spec.name: inputs[name] for name, spec in model.inputs.items()})
    results, reshaped = {}, _reshaping(model.plan.output_shapes)
    for name in requested or model.outputs:
        value = outputs[model.outputs[name].name]
        if name in reshaped:
            value = reshaped[name].to_client(name, value)
        elif is_unbatched and value.shape[:1] == (1,):
            value = value[0, ...]
        count = requested.get(name)
        results[name] = _top_classes(model, name, value, count) if count else value
    return results


def raw_input(model: ServedModel, body: bytes) -> Tensors:
    """Decode Triton's raw binary request, whose whole body is the model's only input."""
    if len(model.inputs) != 1:
        raise InputError(
            f"A raw binary request holds one input, and {model.name} has {len(model.inputs)}.",
            "Send the tensors with a JSON header.",
        )
    ((name, spec),) = model.inputs.items()
    declared = model.plan.input_shapes.get(name)
    if not (declared and declared.dims):
        shape = _shape_of(spec)
        # The body's length can give only one size, so beside another free axis the batch is 1.
        has_batch = spec.batch_axis == 0 and shape[:1] == (FREE,) and FREE in shape[1:]
        declared = DeclaredShape(shape[1:], has_batch=True) if has_batch else DeclaredShape(shape)
    return {name: declared.read_raw(name, DATATYPES[spec.dtype], body)}


def _reshaping(shapes: Mapping[str, DeclaredShape]) -> dict[str, DeclaredShape]:
    return {name: own for name, own in shapes.items() if own.reshape is not None}


def _shape_of(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(spec.fixed(axis) or FREE for axis in range(len(spec.shape)))


def _check_request(model: ServedModel, inputs: Tensors, requested: Iterable[str]) -> None:
    for side, names, known in ("input", inputs, model.inputs), ("output", requested, model.outputs):
        if unknown := [name for name in names if name not in known]:
            raise InputError(
                f"{model.name} has no {side} {unknown[0][:100]!r}.", f"It has {', '.join(known)}."
            )
    if missing := [name for name in model.inputs if name not in inputs]:
        raise InputError(f"The request lacks the input {', '.join(missing)}.")
    for name, spec in model.inputs.items():
        given, expected = datatype_of(inputs[name]), DATATYPES[spec.dtype]
        if given != expected:
            raise tensor_error(name, f"is {given}, and {model.name} takes {expected}")


def _top_classes(model: ServedModel, name: str, scores: NDArray[Any], count: int) -> NDArray[Any]:
    """Return the highest scores along the last axis in Triton's form, SCORE:INDEX:LABEL."""
    if scores.dtype.kind not in "fiu" or not scores.size or not scores.ndim or count < 0:
        raise tensor_error(name, "has no classes to rank")
    has_labels = len(model.labels) == scores.shape[-1]
    texts = [
        f"{row[index]:f}:{index}" + (f":{model.labels[index]}" if has_labels else "")
        for row in scores.reshape(-1, scores.shape[-1]).astype(np.float64)
        for index in np.argsort(-row, kind="stable")[:count]
    ]
    return np.array(texts).reshape(*scores.shape[:-1], -1)


def _tensor_metadata(
    specs: Mapping[str, TensorSpec], declared: Mapping[str, DeclaredShape]
) -> list[Document]:
    reshaped = _reshaping(declared)
    return [
        {
            "name": name,
            "datatype": DATATYPES[spec.dtype],
            "shape": list(reshaped[name].for_clients if name in reshaped else _shape_of(spec)),
        }
        for name, spec in specs.items()
    ]


def _tensor_config(metadata: Document) -> Document:
    data_type = f"TYPE_{metadata['datatype'].replace('BYTES', 'STRING')}"
    return {"name": metadata["name"], "data_type": data_type, "dims": metadata["shape"]}
