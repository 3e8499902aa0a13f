"""A tiny text classifier with easy and hard inputs, and cascades of it.

Each word votes for one of four topics. The ordinary texts use only the words of the first three.
"""

from pathlib import Path
from unittest.mock import patch

import numpy as np
from onnx import TensorProto, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import tiny
from tests.tiny import node
from toolkit.bundle.cascade import Stage
from toolkit.compression.calibration.samples import calibration_of
from toolkit.compression.distillation import training_set
from toolkit.data import Examples
from toolkit.hardware import detect
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.cascade import Cascade, MakeStage
from toolkit.models.steps.step import StepContext
from toolkit.models.steps.training_data import TrainingData

LABELS = ("sport", "food", "travel", "law")
WORDS = [f"{label}{number}" for number in range(25) for label in LABELS]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *LABELS, "This", "example", "is", "."]
_WIDTH = 32


def network(blocks=4):
    """Residual blocks that mix each token with its text's mean, and a head on the mean."""
    random = np.random.default_rng(0)
    table = random.normal(0, 0.3, (len(VOCABULARY), _WIDTH))
    table[4 + np.arange(len(WORDS) + 4), np.arange(len(WORDS) + 4) % 4] += random.uniform(1, 3, 104)
    weights = {"table": table, "head": 6 * np.eye(_WIDTH, 4), "one": [1]}
    nodes = [
        node("Gather", ["table", "input_ids"], ["x0"]),
        node("Cast", ["attention_mask"], ["kept"], to=TensorProto.FLOAT),
        node("ReduceSum", ["kept", "one"], ["count"]),
        node("Div", ["kept", "count"], ["shares"]),
        node("Unsqueeze", ["shares", "one"], ["mean_of"]),
    ]
    for n in range(blocks):
        weights[f"up{n}"] = random.normal(0, 0.25, (_WIDTH, 2 * _WIDTH))
        weights[f"down{n}"] = random.normal(0, 0.035, (2 * _WIDTH, _WIDTH))
        nodes += [
            node("MatMul", ["mean_of", f"x{n}"], [f"mean{n}"]),
            node("Sub", [f"x{n}", f"mean{n}"], [f"mixed{n}"]),
            node("MatMul", [f"mixed{n}", f"up{n}"], [f"wide{n}"]),
            node("Relu", [f"wide{n}"], [f"active{n}"]),
            node("MatMul", [f"active{n}", f"down{n}"], [f"narrow{n}"]),
            node("Add", [f"x{n}", f"narrow{n}"], [f"x{n + 1}"]),
        ]
    nodes += [
        node("MatMul", ["mean_of", f"x{blocks}"], ["pooled"]),
        node("Squeeze", ["pooled", "one"], ["summary"]),
        node("MatMul", ["summary", "head"], ["logits"]),
    ]
    shapes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "length"))
    return tiny.build(nodes, shapes, {"logits": ["batch", 4]}, weights, opset=18)


def entailment_network():
    """A text entails a sentence about a topic as far as its words vote for that topic."""
    model = network()
    is_named = np.zeros((len(VOCABULARY), 4), np.float32)
    is_named[list(map(VOCABULARY.index, LABELS)), range(4)] = 1
    graph = model.graph
    graph.node[-1].output[0] = "votes"
    graph.node.extend(
        [
            node("Gather", ["is_named", "input_ids"], ["names"]),
            node("ReduceSum", ["names", "one"], ["topic"], keepdims=0),
            node("Mul", ["votes", "topic"], ["own_votes"]),
            node("MatMul", ["own_votes", "verdict"], ["logits"]),
        ]
    )
    verdict = np.array([[-1, 1]] * 4, np.float32)
    graph.initializer.extend(
        map(numpy_helper.from_array, (is_named, verdict), ("is_named", "verdict"))
    )
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = 2
    return model


def tokenizer():
    found = Tokenizer(models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    found.pre_tokenizer = pre_tokenizers.Whitespace()
    found.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return found


def texts(count, seed, topics=(0, 1, 2)):
    random = np.random.default_rng(seed)

    def text():
        shares = random.dirichlet(np.full(len(topics), 0.5))
        chosen = random.choice(topics, random.integers(4, 11), p=shares)
        return " ".join(f"{LABELS[topic]}{random.integers(25)}" for topic in chosen)

    return [text() for _ in range(count)]


def encode(some_texts):
    return tiny.tokens(*(own.ids for own in tokenizer().encode_batch(some_texts)))


def project(folder):
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "labels.txt").write_text("\n".join(LABELS))
    (folder / "unlabelled.txt").write_text("\n".join(texts(1200, seed=1)))
    (folder / "data.txt").write_text("\n".join(texts(800, seed=2)))
    description = {"labels": folder / "labels.txt", "preprocess": folder / "tokenizer.json"}
    model = tiny.save(network(), folder / "topics.onnx")
    return tiny.Project(model, description, folder / "data.txt")


def with_few_variations():
    """Training sets are a quarter of their usual size. That takes `inline_jobs`."""
    return patch.object(training_set, "_MAX_ROWS_EACH", 3)


def context_for(bundle, some_texts=None, options=None):
    examples = Examples(Path("texts"), tuple(some_texts or texts(1200, 1)), options=options or {})
    training = TrainingData(examples, bundle, seconds=3600)
    return StepContext(bundle, (detect(),), calibration_of(examples, bundle), training)


def with_exit(last, source, threshold=0.9, max_novelty=5.0):
    """Put an early exit into `last`, which is `source` or a variant of it."""
    context = context_for(source)
    made = apply_steps(last, [MakeStage("exit", 0.25, 3600)], context)
    stage = Stage(name="exit", kind="exit", threshold=threshold, max_novelty=max_novelty)
    return apply_steps(last, [Cascade(((stage, made),))], context)
