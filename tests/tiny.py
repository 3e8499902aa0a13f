"""Tiny generated models, and data for them."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

COLOURS = ("red", "green", "blue")
VOCABULARY = "[PAD] [UNK] [CLS] [SEP] a the film was is good bad warm funny dull and not".split()  # noqa: SIM905
node = helper.make_node


@dataclass
class Project:
    """A model's file, the options that describe it to toolkit, and data for it."""

    model: Path
    description: dict
    data: Path | None = None

    @property
    def flags(self):
        return [part for key, value in self.description.items() for part in (f"--{key}", value)]


def build(nodes, inputs, outputs, weights, opset=17):
    """`inputs` and `outputs` map names to shapes. Names with "ids" or "mask" are integers."""

    def values(shapes):
        return [
            helper.make_tensor_value_info(
                name, TensorProto.INT64 if "ids" in name or "mask" in name else TensorProto.FLOAT, s
            )
            for name, s in shapes.items()
        ]

    arrays = {name: np.asarray(value) for name, value in weights.items()}
    constants = [
        numpy_helper.from_array(a.astype(np.float32) if a.dtype == np.float64 else a, name)
        for name, a in arrays.items()
    ]
    graph = helper.make_graph(nodes, "tiny", values(inputs), values(outputs), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def save(model, path):
    onnx.save(model, path)
    return path


def bare_run(model, inputs):
    """The first output from ONNX Runtime alone, which toolkit's answers are compared with."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source).run(None, dict(inputs))[0]


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def dense(weights, opset=17):
    rows, columns = weights.shape
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    return build(nodes, {"x": ["batch", rows]}, {"y": ["batch", columns]}, {"w": weights}, opset)


def colour_net(batch="batch", opset=17, side=16):
    """A residual network with batch normalization, whose class is the strongest channel."""
    random = np.random.default_rng(0)
    first = random.normal(0, 0.01, (8, 3, 3, 3))
    first[[0, 1, 2], [0, 1, 2], 1, 1] = 1
    weights = {
        "w1": first,
        "gain": np.full(8, 1.5),
        "shift": np.full(8, 0.1),
        "mean": np.zeros(8),
        "variance": np.ones(8),
        "w2": random.normal(0, 0.02, (8, 8, 3, 3)),
        "b2": random.normal(0, 0.02, 8),
        "head": np.eye(8, 3) * 4,
        "bias": np.zeros(3),
    }
    nodes = [
        node("Conv", ["photo", "w1"], ["c1"], pads=[1] * 4),
        node("BatchNormalization", ["c1", "gain", "shift", "mean", "variance"], ["n1"]),
        node("Relu", ["n1"], ["r1"]),
        node("MaxPool", ["r1"], ["p1"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["p1", "w2", "b2"], ["c2"], pads=[1] * 4),
        node("Add", ["c2", "p1"], ["sum"]),
        node("Relu", ["sum"], ["r2"]),
        node("GlobalAveragePool", ["r2"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "head", "bias"], ["scores"]),
    ]
    return build(nodes, {"photo": [batch, 3, side, side]}, {"scores": [batch, 3]}, weights, opset)


def write_photo(path, colour, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 110, (20, 24, 3), dtype=np.uint8)
    pixels[..., COLOURS.index(colour)] += 130
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def colour_project(folder):
    """The model is right on 18 of the 20 images: two blue ones lie in the folder `red`."""
    for index in range(20):
        colour = COLOURS[index % 3] if index < 18 else "blue"
        label = colour if index < 18 else "red"
        write_photo(folder / "photos" / label / f"{index:02}.png", colour, index)
    (folder / "labels.txt").write_text("\n".join(COLOURS))
    (folder / "preprocessor_config.json").write_text(
        '{"size": {"height": 16, "width": 16}, "resample": 2,'
        ' "image_mean": [0.2, 0.2, 0.2], "image_std": [0.5, 0.5, 0.5]}'
    )
    description = {
        "labels": folder / "labels.txt",
        "preprocess": folder / "preprocessor_config.json",
    }
    return Project(save(colour_net(), folder / "colours.onnx"), description, folder / "photos")


def text_net(width=32):
    """One encoder layer with masked attention, and a head on the first token."""
    random = np.random.default_rng(1)
    weights = {name: random.normal(0, width**-0.5, (width, width)) for name in "qkvo"}
    weights |= {
        "table": random.normal(0, 1, (len(VOCABULARY), width)),
        "up": random.normal(0, 0.2, (width, 2 * width)),
        "up_bias": random.normal(0, 0.2, 2 * width),
        "down": random.normal(0, 0.2, (2 * width, width)),
        "gain": np.ones(width),
        "head": random.normal(0, 1, (width, 2)),
        "one": 1.0,
        "huge": 1e9,
        "cool": width**-0.5,
        "axis": [1],
        "first": 0,
    }
    nodes = [
        node("Gather", ["table", "input_ids"], ["x"]),
        *(node("MatMul", ["x", name], [name.upper()]) for name in "qkv"),
        node("Transpose", ["K"], ["KT"], perm=[0, 2, 1]),
        node("MatMul", ["Q", "KT"], ["raw"]),
        node("Mul", ["raw", "cool"], ["scaled"]),
        node("Cast", ["attention_mask"], ["kept"], to=TensorProto.FLOAT),
        node("Sub", ["kept", "one"], ["dropped"]),
        node("Mul", ["dropped", "huge"], ["penalty"]),
        node("Unsqueeze", ["penalty", "axis"], ["penalties"]),
        node("Add", ["scaled", "penalties"], ["masked"]),
        node("Softmax", ["masked"], ["attention"], axis=-1),
        node("MatMul", ["attention", "V"], ["context"]),
        node("MatMul", ["context", "o"], ["mixed"]),
        node("Add", ["mixed", "x"], ["residual"]),
        node("LayerNormalization", ["residual", "gain"], ["normal"]),
        node("MatMul", ["normal", "up"], ["wide"]),
        node("Add", ["wide", "up_bias"], ["shifted"]),
        node("Relu", ["shifted"], ["active"]),
        node("MatMul", ["active", "down"], ["narrow"]),
        node("Add", ["narrow", "normal"], ["tokens"]),
        node("Gather", ["tokens", "first"], ["summary"], axis=1),
        node("MatMul", ["summary", "head"], ["logits"]),
    ]
    shapes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "length"))
    return build(nodes, shapes, {"logits": ["batch", 2]}, weights)


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    result = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    result.normalizer = normalizers.Lowercase()
    result.pre_tokenizer = pre_tokenizers.Whitespace()
    result.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return result


def text_project(folder):
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "labels.txt").write_text("no\nyes\n")
    description = {"labels": folder / "labels.txt", "preprocess": folder / "tokenizer.json"}
    return Project(save(text_net(), folder / "words.onnx"), description)


def tokens(*rows):
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}


def overflowing_net():
    """Full 8-bit weights of one sign on large inputs, as another tool might leave them."""
    weights = {
        "w": np.random.default_rng(2).choice([-127, 127], (1, 32)).repeat(64, 0).astype(np.int8),
        "step": 0.001,
        "zero": np.uint8(0),
    }
    nodes = [
        node("Abs", ["x"], ["size"]),
        node("QuantizeLinear", ["size", "step", "zero"], ["q"]),
        node("MatMulInteger", ["q", "w"], ["sums"]),
        node("Cast", ["sums"], ["y"], to=TensorProto.FLOAT),
    ]
    return build(nodes, {"x": ["batch", 64]}, {"y": ["batch", 32]}, weights)
