"""Converting a .tflite Bundle to ONNX. This runs in the tensorflow build."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends.litert import ports_of
from toolkit.bundle import Bundle
from toolkit.convert.importing import unconvertible
from toolkit.errors import explain, first_words

_OPSET = 18


def tflite_to_onnx(bundle: Bundle, output: Path) -> None:
    """Write the model as ONNX, with the inputs and outputs that the litert backend gives it."""
    import onnx_ir as ir
    import tensorflow as tf
    import tf2onnx

    from toolkit.graph.storage import from_proto, save_model

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    try:
        inputs, outputs = ports_of(tf.lite.Interpreter(str(bundle.model_path)))
        model = from_proto(tf2onnx.convert.from_tflite(str(bundle.model_path), opset=_OPSET)[0])
        graph = model.graph
        values = ir.convenience.create_value_mapping(graph)
        ends = [
            (name, port, values[port.tensor], side is inputs)
            for side in (inputs, outputs)
            for name, port in side.items()
        ]
    except Exception as error:
        raise explain(error) or unconvertible(bundle.info, first_words(error)) from error

    def constant(name: str, numbers: NDArray[Any]) -> ir.Value:
        graph.register_initializer(value := ir.Value(name=name, const_value=ir.tensor(numbers)))
        return value

    graph.inputs.clear()
    graph.outputs.clear()
    # These names are about to be given to new values.
    for name in values.keys() & {*inputs, *outputs}:
        values[name].name = f"{name}/tflite"
    for name, port, inner, is_input in ends:
        kind = ir.TensorType(ir.DataType.FLOAT) if port.quantized else inner.type
        outer = ir.Value(name=name, type=kind, shape=inner.shape)
        operator, operands = "Identity", []
        if own := port.quantized:
            operator = "QuantizeLinear" if is_input else "DequantizeLinear"
            operands.append(constant(f"{name}/scale", np.array(own.scale, np.float32)))
            operands.append(constant(f"{name}/zero_point", np.array(own.zero_point, own.dtype)))
        if is_input:
            graph.inputs.append(outer)
            graph.insert_before(graph[0], ir.node(operator, [outer, *operands], outputs=[inner]))
        else:
            graph.append(ir.node(operator, [inner, *operands], outputs=[outer]))
            graph.outputs.append(outer)
    # ONNX Runtime fails as it rewrites int8 weights for some CPUs, if nodes share a zero point.
    for index, node in enumerate(graph):
        if node.op_type == "DequantizeLinear":
            for at, value in enumerate(node.inputs):
                if value and value.const_value is not None and len(value.uses()) > 1:
                    node.replace_input_with(
                        at, constant(f"{value.name}/{index}", value.const_value.numpy())
                    )
    save_model(model, output)
