"""int8 matrix products whose activation scale is worked out for each row as the model runs.

One scale for a whole tensor, as in ONNX's DynamicQuantizeLinear, makes an answer depend on its
batch neighbours and on padding. A scale for each row cannot, and it needs no calibration data.
"""

import numpy as np
import onnx
from onnx import NodeProto

from toolkit.compression.quantization.weights import RoundedWeights, round_weights
from toolkit.graph.index import Graph, attribute, opset
from toolkit.graph.marks import has_mark

# A narrower product costs too little to be worth any error; a two-class head is the usual one.
_MIN_WIDTH = 16
_STEP = np.float32(1 / 127)


def is_int8_product(graph: Graph, node: NodeProto) -> bool:
    shape = graph.float_weights(node) if node.op_type in ("MatMul", "Gemm") else None
    if shape is None or len(shape) != 2 or min(shape) < _MIN_WIDTH or has_mark(node, "float"):
        return False
    return not attribute(node, "transA", 0) and attribute(node, "beta", 1.0) == 1.0


def quantize_products(
    model: onnx.ModelProto, weight_bits: int, rounded: RoundedWeights | None = None
) -> int:
    """Rewrite `model` in place. Returns how many products are now int8."""
    graph = Graph(model)
    step = graph.add_constant("row.step", _STEP)
    zero = graph.add_constant("row.zero", np.uint8(128))
    rows: dict[str, tuple[str, str]] = {}
    count = 0
    for node in graph.nodes:
        if not is_int8_product(graph, node):
            graph.keep(node)
            continue
        source, result = node.input[0], node.output[0]
        if source not in rows:
            peaks = _row_peaks(graph, source)
            unit = graph.emit("Div", [source, peaks], graph.fresh(f"{source}.unit"))
            held = graph.emit("QuantizeLinear", [unit, step, zero], graph.fresh(f"{source}.int8"))
            rows[source] = held, peaks
        held, peaks = rows[source]

        weights = graph.constant(node.input[1])
        by_output = weights if attribute(node, "transB", 0) else weights.T
        integers, scales = (rounded or {}).get(node.input[1]) or round_weights(
            by_output, weight_bits
        )
        scales = scales * (_STEP * attribute(node, "alpha", 1.0))
        matrix = graph.add_constant(f"{result}.weight.int", integers.T)
        columns = graph.add_constant(f"{result}.weight.scale", scales)

        value = graph.emit("MatMulInteger", [held, matrix, zero], graph.fresh(f"{result}.sum"))
        value = graph.emit("Cast", [value], graph.fresh(f"{result}.float"), to=1)
        value = graph.emit("Mul", [value, columns], graph.fresh(f"{result}.unit"))
        if len(node.input) > 2 and node.input[2]:
            value = graph.emit("Mul", [value, peaks], graph.fresh(f"{result}.product"))
            graph.emit("Add", [value, node.input[2]], result)
        else:
            graph.emit("Mul", [value, peaks], result)
        count += 1
    graph.finish()
    return count


def _row_peaks(graph: Graph, name: str) -> str:
    """The largest magnitude along the last axis; never zero, as it divides."""
    size = graph.emit("Abs", [name], graph.fresh(f"{name}.abs"))
    largest = graph.fresh(f"{name}.max")
    if opset(graph.model) >= 18:
        graph.emit("ReduceMax", [size, graph.add_constant(f"{name}.axis", [-1])], largest)
    else:
        graph.emit("ReduceMax", [size], largest, axes=[-1])
    floor = graph.add_constant(f"{name}.floor", np.float32(1e-20))
    return graph.emit("Max", [largest, floor], graph.fresh(f"{name}.peak"))
