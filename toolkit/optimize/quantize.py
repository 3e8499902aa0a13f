"""A float Bundle -> an int8 Bundle, by the recipe that its graph and the target CPU call for."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime

from toolkit import progress
from toolkit.backends import Settings
from toolkit.backends.loading import blaming_the_model
from toolkit.backends.onnxruntime import session_options
from toolkit.backends.reference import deviation, read_cases
from toolkit.bundle import REFERENCE_FILE, Bundle, Quantization, Target, seal
from toolkit.errors import InputError
from toolkit.hardware import Machine
from toolkit.optimize.calibration import Calibration, measure_ranges
from toolkit.optimize.first_token import keep_first_token
from toolkit.optimize.graph import all_nodes, opset
from toolkit.optimize.import_onnx import record_references
from toolkit.optimize.onnx_files import read_model
from toolkit.optimize.per_row import quantize_products
from toolkit.optimize.static import Ranges, quantize_convolutions, tensors_to_calibrate

# Raise this when the same inputs would give another model, so that stores rebuild theirs.
RECIPE_VERSION = 1

# With any of these, products are summed in 32 bits. Every 64-bit Arm CPU has asimd.
_WIDE_SUMS = ("avx512_vnni", "avx_vnni", "amx_int8", "asimd")
# Scales for each channel need it.
_MIN_OPSET = 13
# These would hide a product's weights, or bring in operators that only ONNX Runtime has.
_UNWANTED_FUSIONS = ["MatMulAddFusion", "LayerNormFusionL1", "GeluFusionL1"]
_SUSPECT_DEVIATION = 0.6


@dataclass(frozen=True)
class ShippedRanges:
    """Activation ranges that were measured earlier, and the data that they came from."""

    data: str
    ranges: Ranges


def target_for(machine: Machine) -> Target:
    wide = machine.arch == "aarch64" or any(flag in machine for flag in _WIDE_SUMS)
    return Target(name=machine.name, any_features=_WIDE_SUMS if wide else ())


def calibrate(bundle: Bundle, calibration: Calibration) -> Ranges:
    return _measure(_simplified(bundle), bundle, calibration)


def quantize(
    bundle: Bundle,
    folder: Path,
    target: Target,
    calibration: Calibration | None,
    shipped: ShippedRanges | None,
) -> Bundle:
    """Convolutions take their scales from `calibration`, or else from `shipped`."""
    info, model = bundle.info, _simplified(bundle)
    bits = 8 if target.any_features else 7
    steps, data = [], None
    if calibration:
        ranges = _measure(model, bundle, calibration)
        data = f"{calibration.count:,} samples of {calibration.path.name}"
    elif shipped:
        ranges, data = shipped.ranges, shipped.data
        if not ranges.keys() >= set(tensors_to_calibrate(model)):
            raise InputError(
                f"The zoo's activation ranges do not match this export of {info.name}.",
                "Give --calibration a folder of photos.",
            )
    if data and (count := quantize_convolutions(model, ranges, bits)):
        steps.append(f"static scales for {_plural(count, 'convolution')}")
    first_only = keep_first_token(model)
    if count := quantize_products(model, bits):
        steps.append(f"per-row scales for {_plural(count, 'matrix product')}")
    if not steps:
        raise InputError(
            f"{info.name} has no float32 convolution or large matrix product to quantize.",
            "Use --variant float.",
        )
    if first_only:
        steps.append(f"the last {first_only} for the first token only")

    quantization = Quantization(recipe=", ".join(steps), weight_bits=bits, calibration=data)
    changes = {
        "quantization": quantization,
        "target": target,
        "parent": info.files[info.model_file],
    }
    draft = Bundle(folder, info.model_copy(update={"variant": "int8", **changes}))
    bundle.copy_files(folder, skip=(info.model_file, REFERENCE_FILE))
    draft.model_path.write_bytes(model.SerializeToString())
    del model
    float_cases = read_cases(bundle.path)
    record_references(draft, [case.inputs for case in float_cases], f"run {info.name} in int8")
    if deviation(float_cases, read_cases(folder)) > _SUSPECT_DEVIATION:
        progress.warn(
            f"On made-up inputs, int8 {info.name} is far from float. Check with `toolkit eval`."
        )
    return seal(folder, draft.info)


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count > 1 else ''}"


def _measure(model: onnx.ModelProto, bundle: Bundle, calibration: Calibration) -> Ranges:
    names = tensors_to_calibrate(model)
    return measure_ranges(model, names, calibration.inputs(bundle), calibration.count)


def _simplified(bundle: Bundle) -> onnx.ModelProto:
    """The model with its weights as plain constants, and batch normalization folded into them."""
    model = read_model(bundle.model_path)
    with blaming_the_model(f"prepare {bundle.info.name} for int8"):
        if opset(model) < _MIN_OPSET:
            model = onnx.version_converter.convert_version(model, _MIN_OPSET)
        constants = {tensor.name for tensor in model.graph.initializer}
        if not any(
            node.op_type == "BatchNormalization" or constants.issuperset(node.input)
            for node in model.graph.node
        ):
            return model
        with tempfile.TemporaryDirectory() as folder:
            options = session_options(Settings(1))
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(path := Path(folder, "model.onnx"))
            onnxruntime.InferenceSession(
                model.SerializeToString(),
                options,
                providers=["CPUExecutionProvider"],
                disabled_optimizers=_UNWANTED_FUSIONS,
            )
            model = read_model(path)
    domains = {"", *(node.domain for node in all_nodes(model.graph))}
    used = [entry for entry in model.opset_import if entry.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(used)
    return model
