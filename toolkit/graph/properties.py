"""What a graph says about its model: the inputs and outputs, and the kinds of operators."""

from collections import Counter
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from toolkit.bundle import TEXT, Quantization, TensorSpec, quantized_elsewhere
from toolkit.errors import InputError
from toolkit.graph.nodes import name_of

_WHOLE_BATCH_SCALES = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_INTEGER_OPERATORS = {"DequantizeLinear", "ConvInteger", "MatMulInteger", "MatMulNBits", "QGemm"}


def opset(model: ir.Model) -> int:
    """Return the version of the standard operators that the model uses."""
    return model.opset_imports.get("", 1)


def tensor_specs(values: Iterable[ir.Value]) -> tuple[TensorSpec, ...]:
    return tuple(map(_tensor_spec, values))


def _tensor_spec(value: ir.Value) -> TensorSpec:
    # A runtime takes a plain tensor for an optional input.
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    if not isinstance(kind, ir.TensorType) or kind.dtype == ir.DataType.UNDEFINED:
        raise InputError(
            f"The model's {value.name!r} is not a tensor.",
            "Export the model with tensors of numbers or texts as its inputs.",
        )
    shape = tuple(
        (size if size > 0 else "?") if isinstance(size, int) else size.value or "?"
        for size in value.shape or ()
    )
    is_scalar = value.shape is not None and not shape
    return TensorSpec(
        name=name_of(value),
        dtype=TEXT if kind.dtype == ir.DataType.STRING else kind.dtype.numpy().name,
        shape=shape,
        batch_axis=None if is_scalar else 0,
    )


def unknown_operators(model: ir.Model) -> list[str]:
    """Return the operators that are not standard, the model's own functions or ONNX Runtime's."""
    used = {node.op_identifier() for node in model.graph.all_nodes()} - model.functions.keys()
    if unknown := {op_type for domain, op_type, _ in used if not onnx.defs.has(op_type, domain)}:
        # The torch build imports this module too, and has no ONNX Runtime.
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

        unknown -= {schema.name for schema in get_all_operator_schema()}
    return sorted(unknown)


def is_convolutional(model: ir.Model) -> bool:
    """Whether convolutions do the work. A vision transformer's single one does not count."""
    counts = Counter(node.op_type for node in model.graph)
    return counts["Conv"] > 0 and counts["Conv"] * 3 >= counts["MatMul"] + counts["Gemm"]


def existing_quantization(model: ir.Model) -> Quantization | None:
    """Describe the quantization of a model that another tool quantized."""
    operators = {node.op_type for node in model.graph.all_nodes()}
    singly = bool(operators & _WHOLE_BATCH_SCALES)
    if singly or operators & _INTEGER_OPERATORS or any(o.startswith("QLinear") for o in operators):
        return quantized_elsewhere(singly)
    return None
