"""The protocol's calls, whichever port they came by. Answers have the form of its JSON."""

import hmac
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit import __version__
from toolkit.backends import Tensors
from toolkit.bundle import TensorSpec
from toolkit.errors import InputError
from toolkit.protocol.tensors import DATATYPES, datatype_of, fault
from toolkit.serving.catalog import Catalog
from toolkit.serving.refusals import Forbidden, Unauthorized
from toolkit.serving.served import Served

Document = dict[str, Any]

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
}


class Service:
    def __init__(self, catalog: Catalog, api_key: str | None, allow_load: bool) -> None:
        self.catalog, self._api_key, self._allow_load = catalog, api_key, allow_load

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

    def model_metadata(self, name: str, version: str | None) -> Document:
        served = self.catalog.find(name, version)
        return {
            "name": name,
            "versions": self.catalog.versions(name),
            "platform": _platform(served),
            "inputs": _described(served, served.info.inputs),
            "outputs": _described(served, served.info.outputs),
        }

    def config(self, name: str, version: str | None) -> Document:
        """A max_batch_size of 0 says that `dims` has every axis. A request may have any rows."""
        served, metadata = self.catalog.find(name, version), self.model_metadata(name, version)
        sides = {
            side: [
                {
                    "name": own["name"],
                    "data_type": f"TYPE_{own['datatype'].replace('BYTES', 'STRING')}",
                    "dims": own["shape"],
                }
                for own in metadata[f"{side}s"]
            ]
            for side in ("input", "output")
        }
        layout = served.plan.layout
        facts = {
            "variant": served.info.variant,
            "threads": layout.threads,
            "dynamic_batch": served.max_batch,
        }
        return {
            "name": name,
            "platform": _platform(served),
            "backend": served.plan.backend.name,
            "max_batch_size": 0,
            **sides,
            "instance_group": [{"name": name, "kind": "KIND_CPU", "count": layout.instances}],
            "parameters": {key: {"string_value": str(value)} for key, value in facts.items()},
        }

    def statistics(self, name: str | None, version: str | None) -> Document:
        chosen: Iterable[Served] = self.catalog
        if name:
            self.catalog.find(name, version)
            chosen = (
                self.catalog.find(name, own)
                for own in ([version] if version else self.catalog.versions(name))
            )
        rows = [
            {"name": own.plan.name, "version": own.plan.version, **own.statistics.to_json()}
            for own in chosen
        ]
        return {"model_stats": rows}

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        return [row for row in self.catalog.index() if row["state"] == "READY" or not only_ready]

    async def change(self, name: str, is_load: bool, parameters: Iterable[str]) -> None:
        if not self._allow_load:
            raise Forbidden("Loading and unloading are off.", "Start the server with --allow-load.")
        if is_load and any(parameters):
            raise InputError("A model is loaded from the repository alone, with no parameters.")
        await (self.catalog.load if is_load else self.catalog.unload)(name)


async def infer(
    served: Served, given: Tensors, wanted: Mapping[str, int]
) -> dict[str, NDArray[Any]]:
    """`wanted` has each output to return, and how many classes to name in its place, if any."""
    inputs, outputs = (
        _by_public_name(served, own) for own in (served.info.inputs, served.info.outputs)
    )
    for side, names, known in (("input", given, inputs), ("output", wanted, outputs)):
        if (strange := next((name for name in names if name not in known), None)) is not None:
            raise InputError(
                f"{served.plan.name} has no {side} {strange[:100]!r}.",
                f"It has {', '.join(known)}.",
            )
    if missing := [name for name in inputs if name not in given]:
        raise InputError(f"The request lacks the input {', '.join(missing)}.")
    for name, spec in inputs.items():
        if (datatype := datatype_of(given[name])) != DATATYPES[spec.dtype]:
            raise fault(
                name, f"is {datatype}, and {served.plan.name} takes {DATATYPES[spec.dtype]}"
            )
    # AMD's clients send one item with no axis for the batch.
    is_item = all(
        given[n].ndim == len(s.shape) - 1 > 0 and s.fixed(0) in (None, 1) for n, s in inputs.items()
    )
    found = await served.infer(
        {s.name: given[n][None] if is_item else given[n] for n, s in inputs.items()}
    )
    results = {}
    for name in wanted or outputs:
        value = found[outputs[name].name]
        value = value[0, ...] if is_item and value.shape[:1] == (1,) else value
        results[name] = _classes(served, name, value, wanted[name]) if wanted.get(name) else value
    return results


def _classes(served: Served, name: str, scores: NDArray[Any], count: int) -> NDArray[Any]:
    """Triton's form: SCORE:INDEX:LABEL for the highest along the last axis."""
    if scores.dtype.kind not in "fiu" or not scores.size or not scores.ndim or count < 0:
        raise fault(name, "has no classes to rank")
    rows, labels = scores.reshape(-1, scores.shape[-1]).astype(np.float64), served.labels
    has_labels = len(labels) == scores.shape[-1]
    texts = [
        [
            f"{row[at]:f}:{at}" + (f":{labels[at]}" if has_labels else "")
            for at in np.argsort(-row, kind="stable")[:count]
        ]
        for row in rows
    ]
    return np.array(texts).reshape(*scores.shape[:-1], -1)


def _by_public_name(served: Served, specs: Iterable[TensorSpec]) -> dict[str, TensorSpec]:
    return {served.plan.aliases.get(spec.name, spec.name): spec for spec in specs}


def _described(served: Served, specs: Iterable[TensorSpec]) -> list[Document]:
    return [
        {
            "name": name,
            "datatype": DATATYPES[spec.dtype],
            "shape": [spec.fixed(a) or -1 for a in range(len(spec.shape))],
        }
        for name, spec in _by_public_name(served, specs).items()
    ]


def _platform(served: Served) -> str:
    return _PLATFORMS.get(served.info.format, served.info.format)
