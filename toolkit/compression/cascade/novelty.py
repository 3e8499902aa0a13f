"""Giving a stage an output that says how unlike the tuning data each input is."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.checks.parity import Case
from toolkit.bundle import TOKENIZER_FILE, Bundle, TensorSpec
from toolkit.bundle.cascade import NOVELTY_OUTPUT
from toolkit.compression.distillation.student_graphs import (
    add_output,
    mean_over_tokens,
    token_mask,
)
from toolkit.compression.distillation.training_set import IS_ORIGINAL
from toolkit.graph.nodes import is_op, name_of, operand
from toolkit.graph.runtime import open_model, shape_of
from toolkit.graph.writer import GraphWriter
from toolkit.processors.tokenization import ids_input, read_tokenizer

NOVELTY = TensorSpec(name=NOVELTY_OUTPUT, dtype="float32", shape=("batch",))

# Tokens that are not words or pieces of words: single characters, and those like [CLS] or <s>.
_NOT_A_WORD = re.compile(r"(##|[▁Ġ])?.?|\[.*\]|<.*>", re.DOTALL)
# No mean over a text's tokens can bring this below a limit.
_UNKNOWN = 1e6


def add_token_novelty(
    model: ir.Model, bundle: Bundle, cases: Sequence[Case], *, is_strict: bool
) -> None:
    """Score a text by how much likelier its tokens are in general text than in the user's.

    Vocabularies list their words by falling frequency, so Zipf's law gives the general frequency.
    If `is_strict`, any token that the user's texts lack makes a text unfamiliar.
    """
    info = bundle.info
    vocabulary = read_tokenizer(bundle.path / TOKENIZER_FILE).get_vocab()
    is_word = np.zeros(max(vocabulary.values()) + 1, bool)
    is_word[[index for token, index in vocabulary.items() if not _NOT_A_WORD.fullmatch(token)]] = 1
    general = 1 / (is_word.cumsum() + 10)
    counts = np.zeros(len(is_word))
    for case in cases:
        np.add.at(counts, case.inputs[ids_input(info)][case.outputs[IS_ORIGINAL]], 1)
    own = counts + 0.1
    scores = np.log(general / general.sum()) - np.log(own / own.sum())
    scores = np.where(is_strict & (counts == 0), _UNKNOWN, scores)

    writer, inputs = GraphWriter(model), {name_of(value): value for value in model.graph.inputs}
    ids, last = inputs[ids_input(info)], np.array(len(scores) - 1, info.main_input.dtype)
    # A model's table can have more rows than its tokenizer has tokens.
    each = writer.add("Gather", scores.astype(np.float32)[:, None], writer.add("Min", ids, last))
    mean = mean_over_tokens(
        writer, each, token_mask(writer, ids, inputs.get(info.mask_input or ""))
    )
    add_output(model.graph, writer.add("Squeeze", mean, [1]), NOVELTY)


def head_input(model: ir.Model) -> ir.Value:
    """Return what the last layer of a model with traced shapes reads, or else its output."""
    layers = [node for node in model.graph if is_op(node, "Gemm", "MatMul", "MatMulInteger")]
    value = operand(layers[-1], 0) if layers else model.graph.outputs[0]
    # In int8, the features are what goes into the quantization, before any scaling of each row.
    while is_op(node := value.producer(), "DequantizeLinear", "QuantizeLinear", "Div"):
        value = operand(node, 0)
    return value if len(shape_of(value)) == 2 else model.graph.outputs[0]


def add_feature_novelty(model: ir.Model, features: ir.Value, samples: Iterable[Tensors]) -> None:
    """Score an input by how unusual the distance of its features from their mean is.

    Noise lies much farther from the mean than real inputs do, and a blank image much nearer.
    """
    writer = GraphWriter(model)
    add, flat = writer.add, writer.add("Flatten", features)
    session = open_model(model, [name_of(flat)])
    rows: NDArray[Any] = np.concatenate([session.infer(own)[name_of(flat)] for own in samples])
    mean, variance = rows.mean(axis=0), rows.var(axis=0)
    weights = 1 / (variance + variance.mean() + np.float32(1e-12))
    usual = np.median(np.log((rows - mean) ** 2 @ weights + 1e-12))
    offsets = add("Sub", flat, mean)
    distance = add("MatMul", add("Mul", offsets, offsets), weights)
    logarithm = add("Log", add("Add", distance, np.float32(1e-12)))
    add_output(model.graph, add("Abs", add("Sub", logarithm, np.float32(usual))), NOVELTY)
