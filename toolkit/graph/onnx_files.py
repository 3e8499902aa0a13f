"""Reading an ONNX file, and what its graph says about the model."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import helper

from toolkit.bundle import TEXT, Quantization, TensorSpec, quantized_elsewhere
from toolkit.errors import InputError, explain, first_words
from toolkit.graph.index import all_nodes

# Protocol Buffers cannot hold more in one message.
MAX_MODEL_BYTES = 2**31 - 1

_WHOLE_BATCH_SCALES = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_INTEGER_OPERATORS = {"DequantizeLinear", "ConvInteger", "MatMulInteger", "MatMulNBits", "QGemm"}


def external_files(path: Path) -> list[Path]:
    """The files beside an ONNX model that hold its weights."""
    model = _parse(path, with_weights=False)
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files = sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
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
    if sum(file.stat().st_size for file in (path, *files)) > MAX_MODEL_BYTES:
        raise InputError(f"{path} is over the limit of 2 GB.", "Use a smaller model.")
    return files


def read_model(path: Path) -> onnx.ModelProto:
    model = _parse(path, with_weights=True)
    # Old exporters list weights as inputs too, which stops runtimes from treating them as constant.
    weights = {tensor.name for tensor in model.graph.initializer}
    real_inputs = [value for value in model.graph.input if value.name not in weights]
    if len(real_inputs) < len(model.graph.input):
        del model.graph.input[:]
        model.graph.input.extend(real_inputs)
    model.ir_version = max(model.ir_version, 4)
    return model


def parse_model(path: Path) -> onnx.ModelProto:
    """Parse an ONNX file, without reading any weights that it keeps in other files."""
    return _parse(path, with_weights=False)


def damaged(path: Path, error: Exception) -> Exception:
    """Return the error to raise for a file that could not be read as a model."""
    return explain(error) or InputError(
        f"{path} is damaged, or is not an ONNX model: {first_words(error).rstrip('.')}.",
        "Export or download it again.",
    )


def _parse(path: Path, *, with_weights: bool) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=with_weights)
        if not (model.graph.node and model.graph.input and model.graph.output):
            raise ValueError("it has no graph with inputs and outputs")
    except Exception as error:
        raise explain(error) or InputError(
            f"{path} is damaged, or is not an ONNX model: {first_words(error).rstrip('.')}.",
            "Export or download it again.",
        ) from error
    return model


def tensor_specs(values: Iterable[onnx.ValueInfoProto]) -> tuple[TensorSpec, ...]:
    specs = []
    for value in values:
        # A runtime takes a plain tensor for an optional input.
        is_optional = value.type.HasField("optional_type")
        tensor = (value.type.optional_type.elem_type if is_optional else value.type).tensor_type
        if tensor.elem_type == onnx.TensorProto.UNDEFINED:
            raise InputError(
                f"The model's {value.name!r} is not a tensor.",
                "Export the model with tensors of numbers or texts as its inputs.",
            )
        is_text = tensor.elem_type == onnx.TensorProto.STRING
        dtype = TEXT if is_text else helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        shape = tuple(
            d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim
        )
        axis = None if tensor.HasField("shape") and not shape else 0
        specs.append(TensorSpec(name=value.name, dtype=dtype, shape=shape, batch_axis=axis))
    return tuple(specs)


def unknown_operators(model: onnx.ModelProto) -> list[str]:
    """Those that are neither standard, nor the model's own functions, nor ONNX Runtime's."""
    own = {(function.domain, function.name) for function in model.functions}
    kinds = {(node.domain, node.op_type) for node in all_nodes(model.graph)} - own
    if strange := {kind for domain, kind in kinds if not onnx.defs.has(kind, domain)}:
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

        strange -= {schema.name for schema in get_all_operator_schema()}
    return sorted(strange)


def has_attention(model: onnx.ModelProto) -> bool:
    """Whether it has an attention operator, or a softmax whose result weights a product."""
    nodes = model.graph.node
    weights = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    return any(
        "Attention" in node.op_type or (node.op_type == "MatMul" and node.input[0] in weights)
        for node in nodes
    )


def is_convolutional(model: onnx.ModelProto) -> bool:
    """Whether convolutions do the work. A vision transformer's single one does not count."""
    counts = Counter(node.op_type for node in model.graph.node)
    return counts["Conv"] > 0 and counts["Conv"] * 3 >= counts["MatMul"] + counts["Gemm"]


def existing_quantization(model: onnx.ModelProto) -> Quantization | None:
    operators = {node.op_type for node in all_nodes(model.graph)}
    singly = bool(operators & _WHOLE_BATCH_SCALES)
    if singly or operators & _INTEGER_OPERATORS or any(o.startswith("QLinear") for o in operators):
        return quantized_elsewhere(singly)
    return None
