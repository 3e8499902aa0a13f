"""Generated models in which every head, neuron and inner channel has an identical copy.

So half of them can be pruned at no cost, but only if the right ones go and the rest are refitted.
"""

import random

import numpy as np
from onnx import TensorProto

from tests import tiny
from tests.tiny import node

WIDTH, HEADS, NEURONS = 64, 4, 128
WORDS = tiny.VOCABULARY[4:]


def repeated(values, axis):
    return np.concatenate([values, values], axis)


def encoder(layers=2, one_projection=False):
    """A transformer. `one_projection` makes query, key and value in one MatMul, masked by Where."""
    normal = np.random.default_rng(3).normal
    weights = {
        "table": normal(0, 1, (len(tiny.VOCABULARY), WIDTH)),
        "head": normal(0, 0.3, (WIDTH, 2)),
        "split": [0, 0, HEADS, WIDTH // HEADS],
        "merge": [0, 0, WIDTH],
        "axes": [1, 2],
        "root": (WIDTH / HEADS) ** 0.5,
        "gain": np.ones(WIDTH),
        "low": -1e9,
        "first": 0,
    }
    nodes = [
        node("Gather", ["table", "input_ids"], ["x0"]),
        node("Unsqueeze", ["attention_mask", "axes"], ["mask"]),
        node("Equal", ["mask", "first"], ["padding"]),
        node("Cast", ["padding"], ["padded"], to=TensorProto.FLOAT),
        node("Mul", ["padded", "low"], ["penalty"]),
    ]

    def linear(source, name, matrix, bias):
        weights.update({f"{name}.w": matrix, f"{name}.b": bias})
        nodes.append(node("MatMul", [source, f"{name}.w"], [f"{name}.p"]))
        nodes.append(node("Add", [f"{name}.b", f"{name}.p"], [name]))

    def doubled(outputs):
        half = outputs // 2
        return repeated(normal(0, WIDTH**-0.5, (WIDTH, half)), 1), repeated(normal(0, 0.2, half), 0)

    for i in range(layers):
        x, names = f"x{i}", [f"{part}{i}" for part in "qkv"]
        parts = [doubled(WIDTH) for _ in names]
        if one_projection:
            linear(x, f"qkv{i}", *(np.concatenate(side, -1) for side in zip(*parts, strict=True)))
            nodes.append(node("Split", [f"qkv{i}"], names, axis=2))
        for name, part, order in zip(
            names, parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True
        ):
            if not one_projection:
                linear(x, name, *part)
            nodes.append(node("Reshape", [name, "split"], [f"{name}.r"]))
            nodes.append(node("Transpose", [f"{name}.r"], [f"{name}.t"], perm=order))
        masking = (
            ("Where", ["padding", "low", f"s{i}"])
            if one_projection
            else ("Add", [f"s{i}", "penalty"])
        )
        nodes += [
            node("MatMul", [f"q{i}.t", f"k{i}.t"], [f"raw{i}"]),
            node("Div", [f"raw{i}", "root"], [f"s{i}"]),
            node(*masking, [f"m{i}"]),
            node("Softmax", [f"m{i}"], [f"a{i}"], axis=-1),
            node("MatMul", [f"a{i}", f"v{i}.t"], [f"c{i}"]),
            node("Transpose", [f"c{i}"], [f"c{i}.t"], perm=[0, 2, 1, 3]),
            node("Reshape", [f"c{i}.t", "merge"], [f"c{i}.r"]),
        ]
        linear(f"c{i}.r", f"o{i}", normal(0, 0.3, (WIDTH, WIDTH)), normal(0, 0.1, WIDTH))
        nodes.append(node("Add", [f"o{i}", x], [f"r{i}"]))
        nodes.append(node("LayerNormalization", [f"r{i}", "gain"], [f"n{i}"]))
        linear(f"n{i}", f"up{i}", *doubled(NEURONS))
        nodes.append(node("Relu", [f"up{i}"], [f"h{i}"]))
        linear(f"h{i}", f"down{i}", normal(0, 0.1, (NEURONS, WIDTH)), normal(0, 0.1, WIDTH))
        nodes.append(node("Add", [f"down{i}", f"n{i}"], [f"t{i}"]))
        nodes.append(node("LayerNormalization", [f"t{i}", "gain"], [f"x{i + 1}"]))
    nodes.append(node("Gather", [f"x{layers}", "first"], ["summary"], axis=1))
    nodes.append(node("MatMul", ["summary", "head"], ["scores"]))
    nodes.append(node("Sub", ["scores", "centre"], ["logits"]))
    shapes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "length"))

    def centred_on(centre):
        return tiny.build(nodes, shapes, {"logits": ["batch", 2]}, {**weights, "centre": centre})

    return centred_on(tiny.bare_run(centred_on(np.zeros(2)), encode(sentences(200, 99))).mean(0))


def sentences(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(6, 14))) for _ in range(count)]


def encode(texts):
    return tiny.tokens(*(each.ids for each in tiny.tokenizer().encode_batch(texts)))


def residual_net():
    """Two residual blocks, the second of which has a depthwise convolution and a gate."""
    normal = np.random.default_rng(4).normal
    weights = {
        "stem": normal(0, 0.3, (16, 3, 3, 3)),
        "w1": repeated(normal(0, 0.1, (32, 16, 3, 3)), 0),
        "b1": repeated(normal(0, 0.1, 32), 0),
        "w2": normal(0, 0.05, (16, 64, 3, 3)),
        "w3": repeated(normal(0, 0.3, (32, 16, 1, 1)), 0),
        "deep": repeated(normal(0, 0.3, (32, 1, 3, 3)), 0),
        "gains": repeated(normal(1, 0.2, (32, 1, 1)), 0),
        "w4": normal(0, 0.2, (16, 64, 1, 1)),
        "head": normal(0, 1, (10, 16)),
    }
    nodes = [
        node("Conv", ["photo", "stem"], ["c0"], pads=[1] * 4, strides=[2, 2]),
        node("Relu", ["c0"], ["x0"]),
        node("Conv", ["x0", "w1", "b1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["h1"]),
        node("Conv", ["h1", "w2"], ["c2"], pads=[2] * 4, dilations=[2, 2]),
        node("Add", ["c2", "x0"], ["s1"]),
        node("Relu", ["s1"], ["x1"]),
        node("Conv", ["x1", "w3"], ["c3"]),
        node("Conv", ["c3", "deep"], ["d"], pads=[1] * 4, group=64),
        node("Sigmoid", ["d"], ["gate"]),
        node("Mul", ["d", "gate"], ["gated"]),
        node("Mul", ["gated", "gains"], ["h2"]),
        node("Conv", ["h2", "w4"], ["c4"]),
        node("Add", ["x1", "c4"], ["x2"]),
        node("GlobalAveragePool", ["x2"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "head"], ["scores"], transB=1),
    ]
    return tiny.build(nodes, {"photo": ["batch", 3, 16, 16]}, {"scores": ["batch", 10]}, weights)


def photos(count, seed):
    draw = np.random.default_rng(seed)
    return np.float32(draw.normal(0, 1, (count, 3, 1, 1)) + draw.normal(0, 1, (count, 3, 16, 16)))


def scrambled(model):
    """Rename all but the inputs and outputs, and reorder the weights, so that neither can help."""
    draw, graph = random.Random(0), model.graph
    names = {"": "", **{value.name: value.name for value in (*graph.input, *graph.output)}}

    def renamed(name):
        return names.setdefault(name, f"{draw.getrandbits(48):x}")

    for each in graph.node:
        each.name = f"{draw.getrandbits(48):x}"
        each.input[:], each.output[:] = (
            list(map(renamed, each.input)),
            list(map(renamed, each.output)),
        )
        del each.metadata_props[:]
    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    graph.initializer.sort(key=lambda tensor: tensor.name)
    del graph.value_info[:]
    return model


def encoder_project(folder):
    """`data.tsv` is labelled by the model itself, with every tenth label flipped."""
    project = tiny.text_project(folder)
    project.model = tiny.save(scrambled(encoder()), folder / "twins.onnx")
    texts = sentences(600, 1)
    answers = tiny.bare_run(project.model, encode(texts)).argmax(1) ^ (np.arange(600) % 10 == 0)
    project.data = folder / "data.tsv"
    project.data.write_text("text\tlabel\n" + "".join(map("{}\t{}\n".format, texts, answers)))
    (folder / "unlabelled.txt").write_text("\n".join(sentences(1500, 2)))
    return project
