"""A user's ONNX file -> a Bundle."""

from dataclasses import replace
from pathlib import Path

import onnx

from toolkit.backends import Session, Settings, Tensors
from toolkit.backends.checks.loading import ROUNDED_TOLERANCE, blaming_the_model
from toolkit.backends.checks.parity import Case, read_cases, record_cases, replay, write_cases
from toolkit.backends.onnxruntime import open_session
from toolkit.backends.onnxruntime_errors import RUNTIME_ERRORS
from toolkit.bundle import (
    MODEL_FILES,
    Bundle,
    BundleInfo,
    Source,
    TensorSpec,
    seal,
    variant_that_is,
    write_labels,
)
from toolkit.convert.describe import Description, apply_description
from toolkit.convert.importing import CONVERSION_TOLERANCE, steady_cases, unconvertible
from toolkit.convert.onnx.find_batch_axes import outputs_found, possible_inputs
from toolkit.convert.onnx.find_output_kinds import with_output_kinds
from toolkit.convert.onnx.modernize import (
    in_float32,
    in_recent_opset,
    runnable,
    session_for,
    without_spare_casts,
)
from toolkit.convert.reference_inputs import Expected, reference_inputs
from toolkit.errors import InputError, explain, first_words
from toolkit.graph.editing import nodes_in
from toolkit.graph.input_values import expected_values
from toolkit.graph.onnx_files import (
    existing_quantization,
    is_convolutional,
    read_model,
    tensor_specs,
    unknown_operators,
)
from toolkit.graph.optimizations.streamline import simplified, streamline
from toolkit.graph.upgrade.tensor_outputs import has_only_tensor_outputs, make_outputs_tensors
from toolkit.hardware import default_threads, detect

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


def import_onnx(
    path: Path, folder: Path, description: Description, variant: str = "float"
) -> Bundle:
    model = read_model(path)
    if strange := unknown_operators(model):
        raise InputError(
            f"{path} has the operator {', '.join(strange[:5])}, which ONNX Runtime does not have.",
            "Export it with standard operators only.",
        )
    quantization = existing_quantization(model)
    info = BundleInfo(
        name=path.stem,
        variant=variant_that_is(pruned="pruned" in variant, int8=quantization) or "float",
        format="onnx",
        model_file=MODEL_FILES["onnx"],
        source=Source(name=path.name),
        inputs=tensor_specs(model.graph.input),
        # The true ones are known only once all of them are tensors.
        outputs=(TensorSpec(name="?", dtype="float32", shape=()),),
        convolutional=is_convolutional(model),
        quantization=quantization,
    )
    info = apply_description(folder, info, replace(description, output_name=None, output_kinds={}))
    with blaming_the_model(f"run {path}"):
        model, info, cases = _made_ordinary(model, Bundle(folder, info))
    info = apply_description(
        folder,
        info,
        Description(output_name=description.output_name, output_kinds=description.output_kinds),
    )
    if info.main_output.map_keys and not description.labels:
        write_labels(folder, info.main_output.map_keys)
    Bundle(folder, info).model_path.write_bytes(model.SerializeToString())
    write_cases(folder, cases)
    with blaming_the_model(f"run {path}"):
        bundle = seal(folder, with_output_kinds(Bundle(folder, info), model, cases))
    return bundle if quantization else streamline(bundle)


def _made_ordinary(
    model: onnx.ModelProto, draft: Bundle
) -> tuple[onnx.ModelProto, BundleInfo, list[Case]]:
    """Return the model in float32, in a recent opset and with tensors as its outputs.

    With it come its inputs and outputs as trial calls show them, and its reference cases.
    """
    name, is_float, was_half = draft.info.name, draft.info.quantization is None, False
    keys: dict[str, tuple[str, ...]] = {}
    if is_float and has_only_tensor_outputs(model):
        model, was_half = in_float32(model, name)
        draft = _with_input_types(draft, model)
    model, session = runnable(model)
    info, inputs = _inputs_that_run(draft, session, expected_values(model))
    if not has_only_tensor_outputs(model):
        keys = make_outputs_tensors(model, [session.infer(own) for own in inputs])
        if is_float:
            model, was_half = in_float32(model, name)
        session = session_for(model)
    cases = steady_cases(session, inputs)
    del session
    outputs = tuple(
        spec.model_copy(update={"map_keys": keys.get(spec.name, ())})
        for spec in tensor_specs(model.graph.output)
    )
    scores = [s.name for s in outputs if s.map_keys or _ends_in_scores(model, s.name)]
    info = info.model_copy(
        update={"outputs": outputs, "activations": dict.fromkeys(scores, "none")}
    )
    has_selections = any(node.op_type in _SELECTING for node in nodes_in(model.graph))
    info = info.model_copy(update={"outputs": outputs_found(info, cases, has_selections)})
    model = in_recent_opset(model, cases, name) if is_float else model
    return without_spare_casts(model) if was_half else model, info, cases


def _with_input_types(draft: Bundle, model: onnx.ModelProto) -> Bundle:
    """Return the draft with the types that the model's inputs have after a rewrite."""
    pairs = zip(draft.info.inputs, tensor_specs(model.graph.input), strict=True)
    inputs = tuple(spec.model_copy(update={"dtype": now.dtype}) for spec, now in pairs)
    return Bundle(draft.path, draft.info.model_copy(update={"inputs": inputs}))


def _inputs_that_run(
    draft: Bundle, session: Session, expected: Expected
) -> tuple[BundleInfo, list[Tensors]]:
    """Try each choice of batch axes. If none works, the likeliest one's failure is raised."""
    info, failures = draft.info, list[Exception]()
    for specs in [info.inputs] if info.image or info.text else possible_inputs(info):
        trial = info.model_copy(update={"inputs": specs})
        try:
            inputs = reference_inputs(Bundle(draft.path, trial), expected)
            record_cases(session, inputs)
        except _TRIAL_ERRORS as error:
            failures.append(error)
        else:
            return trial, inputs
    raise failures[0]


def record_references(draft: Bundle, inputs: list[Tensors], action: str) -> None:
    """Save what the model answers where no sum overflows, whatever this CPU would make of it."""
    settings = Settings(default_threads(detect()), exact_int8=True)
    with blaming_the_model(action):
        cases = steady_cases(open_session(draft.model_path, settings), inputs)
    write_cases(draft.path, cases)


def adopt_onnx(native: Bundle, converted: Path, folder: Path) -> Bundle:
    """A Bundle of what another framework's converter wrote, if it answers as the original does."""
    info, model = native.info, read_model(converted)
    if strange := unknown_operators(model):
        raise unconvertible(info, f"ONNX has no operator {', '.join(strange[:5])}")
    draft = native.converted(folder, "onnx", convolutional=is_convolutional(model))
    cases = read_cases(native.path)
    try:
        model = simplified(model, always=True) if info.is_exact else model
        draft.model_path.write_bytes(model.SerializeToString())
        session = open_session(
            draft.model_path, Settings(default_threads(detect()), exact_int8=True)
        )
        found = replay(session, cases)
    except Exception as error:
        raise explain(error) or unconvertible(info, first_words(error)) from error
    if not found <= (CONVERSION_TOLERANCE if info.is_exact else ROUNDED_TOLERANCE):
        raise unconvertible(info, f"its outputs would be off by {found:.2g} of their spread")
    bundle = seal(folder, with_output_kinds(draft, model, cases))
    return streamline(bundle) if info.is_exact else bundle


def _ends_in_scores(model: onnx.ModelProto, output: str) -> bool:
    producers = {name: node for node in model.graph.node for name in node.output}
    node = producers.get(output)
    while node and node.op_type in _KEEP_VALUES:
        node = producers.pop(node.input[0], None)
    return node is not None and node.op_type in ("Softmax", "Sigmoid")
