"""Changing which tensors a model gives, so that it computes no more than an image's embedding."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from toolkit.backends.checks.parity import read_cases, write_cases
from toolkit.bundle import LABELS_FILE, REFERENCE_FILE, Bundle, seal
from toolkit.convert.importing import record_repeatable_cases, specs_found
from toolkit.errors import InputError
from toolkit.graph.nodes import float_weights, is_op, operand
from toolkit.graph.optimizations.first_token import keep_first_token
from toolkit.graph.runtime import open_model
from toolkit.graph.storage import load_model, save_model
from toolkit.graph.writer import GraphWriter, clean_up

_LAYERS = ("Conv", "Gemm", "MatMul")
_AFTER_THE_HEAD = ("Flatten", "Identity", "LogSoftmax", "Reshape", "Sigmoid", "Softmax", "Squeeze")


def bundle_with_outputs(source: Bundle, folder: Path, names: Sequence[str]) -> Bundle:
    model = load_model(source.model_path)
    _set_outputs(model, [value for value in model.graph.outputs if value.name in names])
    if source.info.is_exact:
        keep_first_token(model, read_cases(source.path)[-1].inputs)
    return _saved(source, folder, model)


def bundle_without_head(source: Bundle, folder: Path) -> Bundle:
    """Make a Bundle whose output is what a classifier's last layer reads."""
    model, info = load_model(source.model_path), source.info
    node = next(v for v in model.graph.outputs if v.name == info.main_output.name).producer()
    while is_op(node, *_AFTER_THE_HEAD, "Add"):
        is_bias_first = node.op_type == "Add" and operand(node, 0).is_initializer()
        node = operand(node, int(is_bias_first)).producer()
    if not (is_op(node, *_LAYERS) and float_weights(node)):
        raise InputError(
            f"{info.name} does not end in a float linear layer, so its features are not found.",
            "Start from the float model, or export it without its last layer.",
        )
    features = GraphWriter(model).add("Identity", operand(node, 0), name="embedding")
    features.dtype = ir.DataType.FLOAT
    _set_outputs(model, [features])
    return _saved(source, folder, model)


def _set_outputs(model: ir.Model, values: Sequence[ir.Value]) -> None:
    model.graph.outputs.clear()
    model.graph.outputs.extend(values)
    clean_up(model)


def _saved(source: Bundle, folder: Path, model: ir.Model) -> Bundle:
    info = source.info
    cases = record_repeatable_cases(
        open_model(model), [own.inputs for own in read_cases(source.path)]
    )
    outputs = specs_found(cases)
    for value, spec in zip(model.graph.outputs, outputs, strict=True):
        value.shape = value.shape or ir.Shape(
            own if isinstance(own, int) else None for own in spec.shape
        )
    source.copy_files(folder, skip=(info.model_file, REFERENCE_FILE, LABELS_FILE))
    save_model(model, folder / info.model_file)
    write_cases(folder, cases)
    kinds = tuple(own for own in info.output_kinds if own.output in cases[0].outputs)
    changes: dict[str, object] = {
        "outputs": outputs,
        "output_kinds": kinds,
        "activations": {},
        "output_name": None,
    }
    return seal(folder, info.model_copy(update=changes | {"accuracy": None, "tuning": None}))
