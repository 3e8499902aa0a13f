"""Warnings about the keys of a request that nothing reads."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from toolkit.data.unused_names import is_option, listed
from toolkit.processors.base import MAX_COMPARED_KEYS
from toolkit.serving.served_model import ServedModel

# These include the keys that common clients add by themselves.
_PREDICT_KEYS = ("instances", "parameters", "id", "signature_name")
_INFER_KEYS = ("inputs", "outputs", "parameters", "id", "model_name", "model_version")
_INFER_PARAMETERS = ("binary_data_output", "content_type")


def predict_warnings(
    model: ServedModel, keys: Iterable[str], options: Collection[str]
) -> list[str]:
    """Return warnings about the top-level keys and the options of a `:predict` request."""
    unused = [key for key in keys if key not in _PREDICT_KEYS]
    warnings = model.task.check_request(unused, options)
    if unused:
        has_option = any(map(is_option, unused[:MAX_COMPARED_KEYS]))
        hint = " Options go in 'parameters'." if has_option else ""
        warnings.insert(0, f"The request has {listed(unused)}, which is not used.{hint}")
    return warnings


def instance_warnings(model: ServedModel, instances: Iterable[Any]) -> list[str]:
    """Return warnings about the keys of those instances that are objects."""
    keys = {str(key): None for item in instances if isinstance(item, Mapping) for key in item}
    processor = model.task.processor
    if model.info.task is None:
        unused = [key for key in keys if key not in model.inputs]
    elif processor.tokenizes and len(keys) > MAX_COMPARED_KEYS:
        return [f"The instances have {len(keys):,} keys, of which at most two are used."]
    else:
        unused = processor.unused_keys(list(keys)) if keys else []
    return [f"An instance has {listed(unused)}, which is not used."] if unused else []


def infer_warning(keys: Iterable[str], parameters: Iterable[str]) -> str | None:
    """Return a warning about what an inference request has beside its tensors."""
    unused = [key for key in keys if key not in _INFER_KEYS]
    unused += [name for name in parameters if name not in _INFER_PARAMETERS]
    return f"The request has {listed(unused)}, which is not used." if unused else None
