"""Making a Bundle of an ONNX file, whether a user gave it or a converter wrote it."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from toolkit.backends import Session, Tensors
from toolkit.backends.checks.loading import ROUNDED_TOLERANCE, blaming_the_model
from toolkit.backends.checks.parity import (
    Case,
    read_cases,
    record_cases,
    require_parity,
    write_cases,
)
from toolkit.backends.onnxruntime_errors import RUNTIME_ERRORS
from toolkit.bundle import MODEL_FILES, Bundle, BundleInfo, Source, TensorSpec, seal, write_labels
from toolkit.convert.describe import Description, apply_description
from toolkit.convert.importing import CONVERSION_TOLERANCE, record_repeatable_cases, unconvertible
from toolkit.convert.onnx.find_batch_axes import possible_inputs, with_batch_axes
from toolkit.convert.onnx.find_output_kinds import with_output_kinds
from toolkit.convert.onnx.modernize import in_recent_opset, runnable
from toolkit.convert.onnx.yolo import with_yolo_settings
from toolkit.convert.reference_inputs import Expected, reference_inputs
from toolkit.errors import InputError, explain, first_words
from toolkit.graph.detached import check_detachable
from toolkit.graph.input_values import expected_values
from toolkit.graph.nodes import name_of, operand
from toolkit.graph.optimizations.folding import simplified
from toolkit.graph.optimizations.optimize import optimize_bundle
from toolkit.graph.properties import (
    existing_quantization,
    is_convolutional,
    opset,
    tensor_specs,
    unknown_operators,
)
from toolkit.graph.runtime import open_model
from toolkit.graph.storage import load_model, release_weights, save_model
from toolkit.graph.upgrade.half_precision import widen_to_float32
from toolkit.graph.upgrade.old_opsets import MIN_OPSET
from toolkit.graph.upgrade.tensor_outputs import has_only_tensor_outputs, make_outputs_tensors
from toolkit.tasks import task_type_of
from toolkit.techniques import variant_that_is

_TRIAL_ERRORS: tuple[type[Exception], ...] = (InputError, *RUNTIME_ERRORS)
# The size of these operators' outputs depends on their inputs' values.
_SELECTING = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_KEEP_VALUES = {
    "Cast",
    "DequantizeLinear",
    "Flatten",
    "Identity",
    "QuantizeLinear",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
}


def bundle_from_file(path: Path, folder: Path, description: Description, variant: str) -> Bundle:
    model = load_model(path)
    if unknown := unknown_operators(model):
        raise InputError(
            f"{path} has the operator {', '.join(unknown[:5])}, which ONNX Runtime does not have.",
            "Export it with standard operators only.",
        )
    check_detachable(model, str(path))
    quantization = existing_quantization(model)
    info = BundleInfo(
        name=path.stem,
        variant=variant_that_is(pruned="pruned" in variant, int8=quantization),
        format="onnx",
        model_file=MODEL_FILES["onnx"],
        source=Source(name=path.name),
        inputs=tensor_specs(model.graph.inputs),
        # The true ones are known only once all of them are tensors.
        outputs=(TensorSpec(name="?", dtype="float32", shape=()),),
        convolutional=is_convolutional(model),
        quantization=quantization,
    )
    info = apply_description(folder, info, replace(description, output_name=None, output_kinds={}))
    info = with_yolo_settings(model, folder, info, description)
    with blaming_the_model(f"run {path}"):
        model, info, cases = _modernized(model, Bundle(folder, info))
    info = apply_description(
        folder,
        info,
        Description(output_name=description.output_name, output_kinds=description.output_kinds),
    )
    if info.main_output.map_keys and not description.labels:
        write_labels(folder, info.main_output.map_keys)
    save_model(model, folder / info.model_file)
    write_cases(folder, cases)
    with blaming_the_model(f"run {path}"):
        bundle = seal(folder, with_output_kinds(Bundle(folder, info), model, cases))
    release_weights(model)
    return bundle if quantization else optimize_bundle(bundle)


def _modernized(model: ir.Model, bundle: Bundle) -> tuple[ir.Model, BundleInfo, list[Case]]:
    """Return the model in float32, in a recent opset and with tensors as its outputs.

    With it come its inputs and outputs as trial calls show them, and its reference cases.
    """
    name, is_float, was_half = bundle.info.name, bundle.info.quantization is None, False
    keys: dict[str, tuple[str, ...]] = {}
    if is_float and has_only_tensor_outputs(model):
        was_half = widen_to_float32(model)
        bundle = _with_input_types(bundle, model)
    model, session = runnable(model)
    info, inputs = _inputs_that_run(bundle, session, expected_values(model))
    if not has_only_tensor_outputs(model):
        keys = make_outputs_tensors(model, [session.infer(own) for own in inputs])
        was_half = is_float and widen_to_float32(model)
        session = open_model(model)
    cases = record_repeatable_cases(session, inputs)
    del session
    outputs = tuple(
        spec.model_copy(update={"map_keys": keys.get(spec.name, ())})
        for spec in tensor_specs(model.graph.outputs)
    )
    scores = [name_of(v) for v in model.graph.outputs if v.name in keys or _holds_scores(v)]
    info = info.model_copy(
        update={"outputs": outputs, "activations": dict.fromkeys(scores, "none")}
    )
    has_selections = any(node.op_type in _SELECTING for node in model.graph.all_nodes())
    info = info.model_copy(update={"outputs": with_batch_axes(info, cases, has_selections)})
    model = in_recent_opset(model, cases, name) if is_float else model
    if was_half and opset(model) >= MIN_OPSET:
        # The Casts that now have nothing to do would hide the weights from the quantizer.
        model = simplified(model, always=True)
    return model, info, cases


def _with_input_types(bundle: Bundle, model: ir.Model) -> Bundle:
    """Return the Bundle with the types that the model's inputs have after a rewrite."""
    pairs = zip(bundle.info.inputs, tensor_specs(model.graph.inputs), strict=True)
    inputs = tuple(spec.model_copy(update={"dtype": now.dtype}) for spec, now in pairs)
    return Bundle(bundle.path, bundle.info.model_copy(update={"inputs": inputs}))


def _inputs_that_run(
    bundle: Bundle, session: Session, expected: Expected
) -> tuple[BundleInfo, list[Tensors]]:
    """Try each choice of batch axes. If none works, the likeliest one's failure is raised."""
    info, failures = bundle.info, list[Exception]()
    for specs in (
        [info.inputs] if task_type_of(info).processor_type.defines_inputs else possible_inputs(info)
    ):
        trial = info.model_copy(update={"inputs": specs})
        try:
            inputs = reference_inputs(Bundle(bundle.path, trial), expected)
            record_cases(session, inputs)
        except _TRIAL_ERRORS as error:
            failures.append(error)
        else:
            return trial, inputs
    raise failures[0]


def bundle_from_conversion(native: Bundle, converted: Path, folder: Path) -> Bundle:
    info, model = native.info, load_model(converted)
    if unknown := unknown_operators(model):
        raise unconvertible(info, f"ONNX has no operator {', '.join(unknown[:5])}")
    bundle = native.converted(folder, "onnx", convolutional=is_convolutional(model))
    cases = read_cases(native.path)
    try:
        model = simplified(model, always=True) if info.is_exact else model
        save_model(model, bundle.model_path)
        tolerance = CONVERSION_TOLERANCE if info.is_exact else ROUNDED_TOLERANCE
        require_parity(open_model(model), cases, tolerance)
    except Exception as error:
        raise explain(error) or unconvertible(info, first_words(error)) from error
    bundle = seal(folder, with_output_kinds(bundle, model, cases))
    release_weights(model)
    return optimize_bundle(bundle) if info.is_exact else bundle


def _holds_scores(value: ir.Value) -> bool:
    node = value.producer()
    while node and node.op_type in _KEEP_VALUES:
        node = operand(node, 0).producer()
    return node is not None and node.op_type in ("Softmax", "Sigmoid")
