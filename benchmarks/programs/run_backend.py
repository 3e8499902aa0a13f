"""One side of `backends.py`: a runtime used as its manual shows, or used through toolkit.

    python run_backend.py KIND MODEL INPUTS.npz THREADS

Only the kind `toolkit:BACKEND` uses toolkit's code. It answers as `timing.py` describes.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from timing import Call, time_on_request


def through_toolkit(backend: str, model: Path, inputs: dict[str, Any], threads: int) -> Call:
    """Open a Bundle as `bench` does, which gives the compilers fixed shapes."""
    from toolkit.backends import BACKENDS, Settings
    from toolkit.backends.checks.loading import open_unchecked
    from toolkit.backends.checks.shapes import InputValidator
    from toolkit.bundle import open_bundle

    bundle = open_bundle(model.parent)
    session = open_unchecked(bundle, BACKENDS[backend], Settings(threads, fixed_shapes=True))
    validate = InputValidator(bundle.info)
    return lambda: session.infer(validate(inputs))


def onnxruntime(model: Path, inputs: dict[str, Any], threads: int, bind: bool = False) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    binding = session.io_binding()

    def bound() -> object:
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return bound if bind else lambda: session.run(None, inputs)


def openvino(model: Path, inputs: dict[str, Any], threads: int) -> Call:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(
        model, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings}
    )
    return lambda: compiled(inputs)


def torch(model: Path, inputs: dict[str, Any], threads: int, compiler: str = "") -> Call:
    import torch

    if compiler == "zentorch":
        import zentorch  # noqa: F401
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module = torch.export.load(model).module()
    module = torch.compile(module, backend=compiler, dynamic=False) if compiler else module
    return lambda: module(**{name: torch.from_numpy(value) for name, value in inputs.items()})


def tensorflow(model: Path, inputs: dict[str, Any], threads: int) -> Call:
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(model.read_bytes()), name="")
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=threads, inter_op_parallelism_threads=1
    )
    session = tf.compat.v1.Session(graph=graph, config=config)
    return lambda: session.run("logits:0", {f"{name}:0": value for name, value in inputs.items()})


def keras(_: Path, inputs: dict[str, Any], threads: int) -> Call:
    """Build ResNet-50 v1.5, which strides in the 3x3 convolution, as a frozen Keras model."""
    import keras
    import tensorflow as tf
    from keras import layers
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)

    def unit(x: Any, width: int, side: int, stride: int = 1) -> Any:
        return layers.BatchNormalization()(
            layers.Conv2D(width, side, stride, "same", use_bias=False)(x)
        )

    x = images = keras.Input((224, 224, 3))
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(unit(x, 64, 7, 2)))
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            inner = layers.ReLU()(unit(layers.ReLU()(unit(x, width, 1)), width, 3, stride))
            x = layers.ReLU()(
                unit(inner, 4 * width, 1) + (x if block else unit(x, 4 * width, 1, stride))
            )
    model = keras.Model(images, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))
    traced = tf.function(model).get_concrete_function(tf.TensorSpec((None, 224, 224, 3)))
    frozen = convert_variables_to_constants_v2(traced)
    return lambda: frozen(tf.constant(inputs["pixel_values"]))[0].numpy()


def load_estimator(model: Path) -> Any:
    import skops.io

    return skops.io.load(model, trusted=skops.io.get_untrusted_types(file=model))


def sklearn(model: Path, inputs: dict[str, Any], threads: int) -> Call:
    return partial(load_estimator(model).predict, inputs["X"])


def matmul(model: Path, inputs: dict[str, Any], threads: int) -> Call:
    fitted = load_estimator(model)
    rows, weights, bias = inputs["X"], fitted.coef_, fitted.intercept_
    return lambda: rows @ weights + bias


KINDS: dict[str, Callable[..., Call]] = {
    "onnxruntime": onnxruntime,
    "onnxruntime-bind": partial(onnxruntime, bind=True),
    "openvino": openvino,
    "torch": torch,
    "torch-compile": partial(torch, compiler="inductor"),
    "zentorch": partial(torch, compiler="zentorch"),
    "tensorflow": tensorflow,
    "zentf": tensorflow,
    "keras": keras,
    "sklearn": sklearn,
    "numpy": matmul,
}

if __name__ == "__main__":
    kind, model, file, threads = sys.argv[1:]
    make = partial(through_toolkit, kind.partition(":")[2]) if ":" in kind else KINDS[kind]
    time_on_request(make(Path(model), dict(np.load(file)), int(threads)))
