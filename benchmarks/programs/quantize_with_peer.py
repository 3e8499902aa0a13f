"""Quantizes a plain export with a peer, in the peers' environment. It uses none of toolkit's code.

python quantize_with_peer.py PEER PLAIN.onnx CALIBRATION.npz OUTPUT
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
from timing import Batches, read_batches

# Telemetry must be off before any peer is imported.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OLIVE_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}


def load(plain: Path) -> onnx.ModelProto:
    model = onnx.load(plain)
    # The quantizer's shape inference rejects the shapes that the exporter recorded.
    del model.graph.value_info[:]
    return model


def upgraded(plain: Path) -> onnx.ModelProto:
    """Prepare an old file as ONNX Runtime's guide says. Per-channel scales need opset 13."""
    from onnxruntime.quantization import quant_pre_process

    model = load(plain)
    if max(opset.version for opset in model.opset_import if not opset.domain) >= 13:
        return model
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    with tempfile.TemporaryDirectory() as folder:
        newer, ready = f"{folder}/newer.onnx", f"{folder}/ready.onnx"
        onnx.save(onnx.version_converter.convert_version(model, 13), newer)
        quant_pre_process(newer, ready, skip_symbolic_shape=True)
        return onnx.load(ready)


def is_convolutional(plain: Path) -> bool:
    graph = onnx.load(plain, load_external_data=False).graph
    return sum(node.op_type == "Conv" for node in graph.node) > 1


def is_transformer(plain: Path) -> bool:
    graph = onnx.load(plain, load_external_data=False).graph
    return not is_convolutional(plain) or any(n.op_type == "LayerNormalization" for n in graph.node)


def needs_seven_bits() -> bool:
    flags = Path("/proc/cpuinfo").read_text()
    return "avx2" in flags and "vnni" not in flags


class Reader:
    """Gives the calibration batches as ONNX Runtime's quantizer asks for them."""

    def __init__(self, batches: Batches) -> None:
        self._rows = iter(batches)

    def get_next(self):
        return next(self._rows, None)


def onnxruntime(plain: Path, batches: Batches, output: Path, per_channel: bool) -> None:
    """Quantize convolutions statically and transformers dynamically, as its guide says."""
    from onnxruntime import quantization

    options = {"per_channel": True, "reduce_range": needs_seven_bits()} if per_channel else {}
    if not is_convolutional(plain):
        quantization.quantize_dynamic(
            load(plain), output, op_types_to_quantize=["MatMul"], **options
        )
        return
    if per_channel:
        options["activation_type"] = quantization.QuantType.QUInt8
    quantization.quantize_static(upgraded(plain), output, Reader(batches), **options)


def onnxruntime_by_layer_type(plain: Path, batches: Batches, output: Path) -> None:
    """Quantize only the convolutions statically, and then the matrix products dynamically."""
    from onnxruntime import quantization

    options = {"per_channel": True, "reduce_range": needs_seven_bits()}
    static = {
        "op_types_to_quantize": ["Conv", "Relu", "MaxPool"],
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(upgraded(plain), output, Reader(batches), **options, **static)
    if is_transformer(plain):
        quantization.quantize_dynamic(
            load(output), output, op_types_to_quantize=["MatMul"], **options
        )


def olive(plain: Path, batches: Batches, output: Path) -> None:
    import torch
    from olive.data.config import DataComponentConfig, DataConfig
    from olive.data.registry import Registry
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict
    from olive.passes.onnx.quantization import OnnxDynamicQuantization, OnnxStaticQuantization
    from olive.passes.onnx.transformer_optimization import OrtTransformersOptimization

    @Registry.register_dataset()
    def samples():
        return [({k: torch.from_numpy(v[0]) for k, v in batch.items()}, 0) for batch in batches]

    if is_convolutional(plain):
        data = DataConfig(name="samples", load_dataset_config=DataComponentConfig(type="samples"))
        options = {
            "per_channel": True,
            "reduce_range": needs_seven_bits(),
            "activation_type": "uint8",
        }
        passes = {OnnxStaticQuantization: {"data_config": data, **options}}
    else:
        kind = "vit" if "pixel_values" in batches[0] else "bert"
        passes = {
            OrtTransformersOptimization: {"model_type": kind, "num_heads": 12, "hidden_size": 768},
            OnnxDynamicQuantization: {"op_types_to_exclude": ["Conv"]},
        }
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(load(plain), f"{folder}/plain.onnx")
        model = ONNXModelHandler(f"{folder}/plain.onnx")
        for step, settings in passes.items():
            made = create_pass_from_dict(step, settings, disable_search=True)
            model = made.run(model, f"{folder}/{step.__name__}")
        shutil.copyfile(model.model_path, output)


def nncf(plain: Path, batches: Batches, output: Path) -> None:
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if is_transformer(plain) else None
    model = openvino.Core().read_model(plain)
    made = nncf.quantize(model, nncf.Dataset(batches), model_type=kind, subset_size=len(batches))
    openvino.save_model(made, output, compress_to_fp16=False)


def main(peer: str, plain: str, calibration: str, output: str) -> None:
    arguments = Path(plain), read_batches(calibration), Path(output)
    if peer.endswith("by layer type"):
        onnxruntime_by_layer_type(*arguments)
    elif peer.startswith("onnxruntime"):
        onnxruntime(*arguments, per_channel=peer.endswith("per-channel"))
    else:
        {"olive": olive, "nncf": nncf}[peer](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
