"""Tiny ONNX models with the traits of published files, written in ONNX's text form."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.tiny import onnxruntime
from toolkit.commands.run import run


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def parsed(text, opset=17, **weights):
    """Parse a graph. Models from before IR version 4 list their weights as inputs too."""
    version = 3 if opset < 9 else 8
    header = f'<ir_version: {version}, opset_import: ["": {opset}, "ai.onnx.ml": 1]>'
    model = onnx.parser.parse_model(header + text)
    graph = model.graph
    graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for own in graph.initializer if version < 4 else ():
        graph.input.append(helper.make_tensor_value_info(own.name, own.data_type, own.dims))
    return model


def saved(folder, text, opset=17, **weights):
    onnx.save(parsed(text, opset, **weights), folder / "published.onnx")
    return folder / "published.onnx"


def bare_outputs(model, **inputs):
    """What ONNX Runtime alone makes of a model or its file, by the outputs' names."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source)
    names = [own.name for own in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def predictions(model, *inputs, **options):
    with run(model, list(map(str, inputs)), {}, variant=None, backend=None, **options) as (
        _,
        chunks,
    ):
        return [own for chunk in chunks for own in chunk]


def voice_detector(folder, batch="?"):
    """A model that has a state with the batch second, and a branch for each sample rate."""
    text = f"""g (float[{batch}, ?] input, float[2, {batch}, 8] state, int64 sr)
        => (float[{batch}, 1] speech, float[2, {batch}, 8] next_state) {{
        is_wide = Equal(sr, rate)
        level = If(is_wide) <
            then_branch = wide () => (float[?, 1] a) {{ a = ReduceMean<axes = [1]>(input) }},
            else_branch = narrow () => (float[?, 1] b) {{ b = ReduceMax<axes = [1]>(input) }}>
        spread = MatMul(level, first)
        mixed = Add(state, spread)
        next_state = Tanh(mixed)
        mean = ReduceMean<axes = [0], keepdims = 0>(next_state)
        logit = MatMul(mean, head)
        speech = Sigmoid(logit)
    }}"""
    return saved(folder, text, rate=np.int64(16000), first=normal(1, 8), head=normal(8, 1))


def denoiser(folder):
    """A model that takes one frame, and a cache of a fixed size with no batch axis."""
    text = """g (float[1, 6] frame, float[3, 6] cache) => (float[1, 6] clean, float[3, 6] kept) {
        kept = Add(cache, frame)
        clean = ReduceMean<axes = [0]>(kept)
    }"""
    return saved(folder, text)
