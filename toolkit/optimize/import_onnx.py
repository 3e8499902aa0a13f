"""A user's ONNX file -> a Bundle."""

from pathlib import Path

import onnx

from toolkit.backends import Settings, Tensors
from toolkit.backends.loading import ROUNDED_TOLERANCE, blaming_the_model
from toolkit.backends.onnxruntime import open_session
from toolkit.backends.reference import read_cases, replay, write_cases
from toolkit.bundle import MODEL_FILES, Bundle, BundleInfo, Source, seal, variant_that_is
from toolkit.errors import InputError, explain, first_words
from toolkit.hardware import default_threads, detect
from toolkit.optimize.describe import Description, apply_description
from toolkit.optimize.graph import Graph
from toolkit.optimize.importing import (
    CONVERSION_TOLERANCE,
    reference_inputs,
    steady_cases,
    unconvertible,
)
from toolkit.optimize.onnx_files import (
    existing_quantization,
    is_convolutional,
    read_model,
    tensor_specs,
    unknown_operators,
)
from toolkit.optimize.streamline import simplified, streamline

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


def import_onnx(
    path: Path, folder: Path, description: Description, variant: str = "float"
) -> Bundle:
    model = read_model(path)
    if strange := unknown_operators(model):
        raise InputError(
            f"{path} has the operator {', '.join(strange[:5])}, which ONNX Runtime does not have.",
            "Export it with standard operators only.",
        )
    quantization = existing_quantization(model)
    info = BundleInfo(
        name=path.stem,
        variant=variant_that_is(pruned="pruned" in variant, int8=quantization) or "float",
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
    record_references(draft, reference_inputs(draft, _vocabularies(Graph(model))), f"run {path}")
    bundle = seal(folder, info)
    return bundle if quantization else streamline(bundle)


def record_references(draft: Bundle, inputs: list[Tensors], action: str) -> None:
    """Save what the model answers where no sum overflows, whatever this CPU would make of it."""
    settings = Settings(default_threads(detect()), exact_int8=True)
    with blaming_the_model(action):
        cases = steady_cases(open_session(draft.model_path, settings), inputs)
    write_cases(draft.path, cases)


def adopt_onnx(native: Bundle, converted: Path, folder: Path) -> Bundle:
    """A Bundle of what another framework's converter wrote, if it answers as the original does."""
    info, model = native.info, read_model(converted)
    if strange := unknown_operators(model):
        raise unconvertible(info, f"ONNX has no operator {', '.join(strange[:5])}")
    draft = native.converted(folder, "onnx", convolutional=is_convolutional(model))
    cases = read_cases(native.path)
    try:
        model = simplified(model, always=True) if info.is_exact else model
        draft.model_path.write_bytes(model.SerializeToString())
        session = open_session(
            draft.model_path, Settings(default_threads(detect()), exact_int8=True)
        )
        found = replay(session, cases)
    except Exception as error:
        raise explain(error) or unconvertible(info, first_words(error)) from error
    if not found <= (CONVERSION_TOLERANCE if info.is_exact else ROUNDED_TOLERANCE):
        raise unconvertible(info, f"its outputs would be off by {found:.2g} of their spread")
    bundle = seal(folder, draft.info)
    return streamline(bundle) if info.is_exact else bundle


def _ends_in_scores(model: onnx.ModelProto, output: str) -> bool:
    producers = {name: node for node in model.graph.node for name in node.output}
    node = producers.get(output)
    while node and node.op_type in _KEEP_VALUES:
        node = producers.pop(node.input[0], None)
    return node is not None and node.op_type in ("Softmax", "Sigmoid")


def _vocabularies(graph: Graph) -> dict[str, int]:
    """For each tensor that picks rows of a table, how many the smallest has."""
    lookups = (n for n in graph.nodes if n.op_type == "Gather" and graph.is_constant(n.input[0]))
    sizes = [(n.input[1], dims[0]) for n in lookups if (dims := graph.tensor(n.input[0]).dims)]
    return dict(sorted(sizes, key=lambda pair: -pair[1]))
