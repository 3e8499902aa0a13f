"""int8 matmuls whose activation scale is worked out for each row as the model runs.

One scale for a whole tensor, as in ONNX's DynamicQuantizeLinear, makes an output depend on the
rest of its batch and on padding. A scale for each row cannot, and it needs no calibration data.
"""

import numpy as np
import onnx_ir as ir

from toolkit.compression.quantization.marks import has_mark
from toolkit.compression.quantization.weights import RoundedWeights, round_weights
from toolkit.graph.nodes import attribute, constant, float_weights, operand, optional_operand
from toolkit.graph.properties import opset
from toolkit.graph.writer import GraphWriter, clean_up

# A narrower matmul costs too little to be worth any error; a two-class head is the usual one.
_MIN_WIDTH = 16
_STEP = np.float32(1 / 127)


def is_int8_matmul(node: ir.Node) -> bool:
    shape = float_weights(node) if node.op_type in ("MatMul", "Gemm") else None
    if shape is None or len(shape) != 2 or min(shape) < _MIN_WIDTH or has_mark(node, "float"):
        return False
    return not attribute(node, "transA", 0) and attribute(node, "beta", 1.0) == 1.0


def quantize_matmuls(model: ir.Model, bits: int, rounded: RoundedWeights) -> int:
    """Quantize the matmuls that are still in float, and return their number."""
    writer, nodes = GraphWriter(model), list(filter(is_int8_matmul, model.graph))
    step = writer.initializer("row.step", _STEP)
    zero = writer.initializer("row.zero", np.uint8(128))
    quantized: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    for node in nodes:
        source, weights, name = operand(node, 0), operand(node, 1), node.outputs[0].name
        writer.before(node)
        if source not in quantized:
            peaks = _row_peaks(writer, source, opset(model))
            unit = writer.add("Div", source, peaks, name=f"{source.name}.unit")
            rows = writer.add("QuantizeLinear", unit, step, zero, name=f"{source.name}.int8")
            quantized[source] = rows, peaks
        rows, peaks = quantized[source]

        by_output = constant(weights) if attribute(node, "transB", 0) else constant(weights).T
        integers, scales = rounded.get(weights) or round_weights(by_output, bits)
        scales = scales * (_STEP * attribute(node, "alpha", 1.0))
        matrix = writer.initializer(f"{name}.weight.int", integers.T)
        columns = writer.initializer(f"{name}.weight.scale", scales)

        value = writer.add("MatMulInteger", rows, matrix, zero, name=f"{name}.sum")
        value = writer.add("Cast", value, name=f"{name}.float", to=ir.DataType.FLOAT)
        value = writer.add("Mul", value, columns, name=f"{name}.unit")
        value = writer.add("Mul", value, peaks, name=f"{name}.product")
        if bias := optional_operand(node, 2):
            value = writer.add("Add", value, bias)
        writer.replace(node.outputs[0], value)
    clean_up(model)
    return len(nodes)


def _row_peaks(writer: GraphWriter, source: ir.Value, version: int) -> ir.Value:
    """Write the largest magnitude along the last axis. It is never zero, as it is a divisor."""
    size = writer.add("Abs", source, name=f"{source.name}.abs")
    if version >= 18:
        largest = writer.add("ReduceMax", size, [-1], name=f"{source.name}.max")
    else:
        largest = writer.add("ReduceMax", size, name=f"{source.name}.max", axes=[-1])
    return writer.add("Max", largest, np.float32(1e-20), name=f"{source.name}.peak")
