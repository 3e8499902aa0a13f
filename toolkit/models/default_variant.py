"""Choosing between int8 and float by rule, for `get model` without --variant."""

from dataclasses import replace

from toolkit.bundle import Bundle
from toolkit.errors import InputError, Unsupported
from toolkit.hardware.features import int8_kernels
from toolkit.models.engine_origin import EngineOrigin
from toolkit.models.origin import Origin
from toolkit.models.prepare import prepare
from toolkit.models.recipes import Recipes, apply_recipe, refusal_of
from toolkit.models.sources.manifests import shipped_ranges
from toolkit.models.steps.quantize import self_check_of
from toolkit.models.steps.step import needs_calibration
from toolkit.models.store import making_models
from toolkit.tasks import task_type_of

# With less of its work in int8 than this, a model is seldom faster than in float.
_MIN_INT8_SHARE = 0.5


def choose_variant(model: Origin, recipes: Recipes, model_format: str | None) -> tuple[Bundle, str]:
    """Return the variant that should be fastest on the Recipes' CPU, and the reason for it."""
    int8 = recipes["int8"]
    cpu, kernels = int8.machine.name, int8_kernels(int8.machine)
    if kernels and "int8" in model.supplied:
        reason = f"It came with the model, and {cpu} runs int8 faster."
        return prepare(model, int8, model_format), reason
    if isinstance(model, EngineOrigin) and model.convert:
        return prepare(model, recipes["float"], model_format), (
            "What int8 and int4 cost differs much between such models. `toolkit tune` measures it."
        )
    bundle = model.bundle(model_format)
    if bundle.info.variant != "float" or bundle.info.tuning:
        state = "tuned" if bundle.info.tuning else bundle.info.variant
        return apply_recipe(bundle, recipes[None]), f"The model is {state} already."
    if isinstance(model, EngineOrigin):
        return bundle, "The model is converted already."
    if kernels is None:
        return bundle, f"{cpu} has no fast int8 instructions, so float is likely the fastest."
    if refusal := refusal_of(bundle, int8):
        return bundle, str(refusal)
    if int8.calibration is None and not _is_safe_without_data(bundle):
        cause = "int8 can ruin this kind of model, and there are no sample inputs to check it on."
        return bundle, str(needs_calibration(bundle, cause))
    try:
        quantized = apply_recipe(bundle, replace(int8, should_verify=False))
    except InputError as error:
        if int8.calibration is not None and not isinstance(error, Unsupported):
            raise
        return bundle, error.message
    check = self_check_of(quantized)
    if check and check.failure:
        return bundle, f"int8 is too far from float, even after repair: {check.failure}."
    if check and check.repairs and check.int8_share < _MIN_INT8_SHARE:
        return bundle, (
            f"To stay close to float, int8 leaves {1 - check.int8_share:.0%} of the work in float, "
            "so it is unlikely to be faster. `toolkit tune` times both."
        )
    return quantized, f"{cpu} has {kernels}, which runs most models faster in int8."


def _is_safe_without_data(bundle: Bundle) -> bool:
    """Return whether int8 is known to suit the model: it has zoo ranges, or is a transformer."""
    info = bundle.info
    if info.convolutional:
        return shipped_ranges(bundle) is not None
    processor = task_type_of(info).processor_type
    reads_tokens = processor.tokenizes or info.main_input.dtype.startswith("int")
    if any("attention" in optimization for optimization in info.savings):
        return reads_tokens or processor.defines_inputs
    with making_models():
        from toolkit.graph.onnx_files import has_attention
    return reads_tokens and has_attention(bundle.model_path)
