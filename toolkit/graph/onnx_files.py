"""Quick questions about an ONNX file, which need neither its external weights nor onnx-ir."""

from collections.abc import Iterator
from pathlib import Path

import onnx

from toolkit.errors import InputError, explain, first_words


def parse_model(path: Path) -> onnx.ModelProto:
    """Parse an ONNX file, without reading any weights that it keeps in other files."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not (model.graph.node and model.graph.input and model.graph.output):
            raise ValueError("it has no graph with inputs and outputs")
    except Exception as error:
        raise damaged(path, error) from error
    return model


def damaged(path: Path, error: Exception) -> Exception:
    """Return the error to raise for a file that could not be read as a model."""
    return explain(error) or InputError(
        f"{path} is damaged, or is not an ONNX model: {first_words(error).rstrip('.')}.",
        "Export or download it again.",
    )


def external_locations(path: Path) -> set[str]:
    """Return the names that an ONNX model gives for the files that hold its weights."""
    tensors = _tensors_in(parse_model(path).graph)
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def external_files(path: Path) -> list[Path]:
    """Return the files beside an ONNX model that hold its weights."""
    files = sorted({path.parent / name for name in external_locations(path)})
    for file in files:
        if not file.is_file():
            raise InputError(
                f"{path} keeps its weights in {file}, which is missing.",
                "Put that file beside the model.",
            )
        if file.is_symlink():
            raise InputError(
                f"{path} keeps its weights in {file}, and ONNX does not follow such a link.",
                "Copy the folder with `cp -rL`, and use the copy.",
            )
    return files


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors_in(attribute.g)


def has_attention(path: Path) -> bool:
    """Whether the model has an attention operator, or a softmax whose result weights a matmul."""
    nodes = parse_model(path).graph.node
    weights = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    return any(
        "Attention" in node.op_type or (node.op_type == "MatMul" and node.input[0] in weights)
        for node in nodes
    )
