"""A user's ONNX file -> a Bundle."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from toolkit.backends import Settings, Tensors
from toolkit.backends.loading import blaming_the_model
from toolkit.backends.onnxruntime import open_session
from toolkit.backends.reference import record_cases, write_cases
from toolkit.bundle import MODEL_FILES, Bundle, BundleInfo, Source, TensorSpec, seal
from toolkit.errors import InputError
from toolkit.hardware import default_threads, detect
from toolkit.optimize.describe import Description, apply_description
from toolkit.optimize.graph import Graph
from toolkit.optimize.onnx_files import (
    existing_quantization,
    is_convolutional,
    read_model,
    tensor_specs,
)
from toolkit.optimize.streamline import streamline
from toolkit.tasks import task_of
from toolkit.tasks.engine import fit_batch

_KEEP_VALUES = {
    "Cast",
    "DequantizeLinear",
    "Flatten",
    "Identity",
    "QuantizeLinear",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
}


def import_onnx(path: Path, folder: Path, description: Description) -> Bundle:
    model = read_model(path)
    quantization = existing_quantization(model)
    info = BundleInfo(
        name=path.stem,
        variant="int8" if quantization else "float",
        format="onnx",
        model_file=MODEL_FILES["onnx"],
        source=Source(name=path.name),
        inputs=tensor_specs(model.graph.input),
        outputs=tensor_specs(model.graph.output),
        activations={o.name: "none" for o in model.graph.output if _ends_in_scores(model, o.name)},
        convolutional=is_convolutional(model),
        quantization=quantization,
    )
    info = apply_description(folder, info, description)
    draft = Bundle(folder, info)
    draft.model_path.write_bytes(model.SerializeToString())
    if info.image or info.text:
        inputs = [fit_batch(info, tensors) for tensors in task_of(draft).reference_inputs()]
    else:
        inputs = _random_inputs(Graph(model), info)
    record_references(draft, inputs, f"run {path}")
    bundle = seal(folder, info)
    return bundle if quantization else streamline(bundle)


def record_references(draft: Bundle, inputs: list[Tensors], action: str) -> None:
    """Save what the model answers where no sum overflows, whatever this CPU would make of it."""
    settings = Settings(default_threads(detect()), exact_int8=True)
    with blaming_the_model(action):
        session = open_session(draft.model_path, settings)
        cases, again = record_cases(session, inputs), record_cases(session, inputs)
    # A model that draws random numbers has no right answer, which NaN stands for.
    for case, repeated in zip(cases, again, strict=True):
        for name, value in case.outputs.items():
            if value.dtype.kind == "f" and not np.array_equal(value, repeated.outputs[name]):
                value.fill(np.nan)
    write_cases(draft.path, cases)


def _ends_in_scores(model: onnx.ModelProto, output: str) -> bool:
    producers = {name: node for node in model.graph.node for name in node.output}
    node = producers.get(output)
    while node and node.op_type in _KEEP_VALUES:
        node = producers.pop(node.input[0], None)
    return node is not None and node.op_type in ("Softmax", "Sigmoid")


def _random_inputs(graph: Graph, info: BundleInfo) -> list[Tensors]:
    random = np.random.default_rng(0)
    return [
        {spec.name: _random_tensor(graph, spec, batch, random) for spec in info.inputs}
        for batch in (1, 3)
    ]


def _random_tensor(
    graph: Graph, spec: TensorSpec, batch: int, random: np.random.Generator
) -> NDArray[Any]:
    is_float = spec.dtype.startswith("float")
    free = [axis for axis in range(1, len(spec.shape)) if spec.fixed(axis) is None]
    # The second axis of a table of tokens is their number, and any will do.
    is_mask = "mask" in spec.name.lower()
    if free and ((is_float and not is_mask) or len(spec.shape) > 2):
        raise InputError(
            f"The size of the input {spec} is not fixed in the model.",
            f"Give it with --shape, such as --shape {spec.name}=1x"
            + "x".join(str(spec.fixed(axis) or 224) for axis in range(1, len(spec.shape))),
        )
    shape = [spec.fixed(axis) or (16 if axis else batch) for axis in range(len(spec.shape))]
    if is_mask:
        return np.ones(shape, spec.dtype)
    if is_float:
        return np.asarray(random.standard_normal(shape)).astype(spec.dtype)
    tables = [
        len(graph.constant(node.input[0]))
        for node in graph.consumers[spec.name]
        if node.op_type == "Gather" and graph.is_constant(node.input[0])
    ]
    limit = min(tables, default=256 if spec.dtype == "uint8" else 1)
    return np.asarray(random.integers(0, limit, shape)).astype(spec.dtype)
