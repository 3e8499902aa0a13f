"""Finding the variants of a model that are in the store, and the samples that calibrated them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from toolkit.bundle import INFO_FILE, REFERENCE_FILE, Bundle, BundleInfo
from toolkit.files import home, write_atomically
from toolkit.models.sources.manifests import shipped_ranges

# The fields that say how a model is fed and read. One model file can be stored with several
# descriptions.
_DESCRIPTION = {
    *("name", "format", "task", "inputs", "outputs", "input_name", "output_name", "activations"),
    *("image", "text", "table", "pooling", "rescoring", "channels_last"),
}


def stored_variants(base: Bundle) -> Iterator[Bundle]:
    """Yield the int8 and pruned Bundles made from `base`. Their files are not verified."""
    parent, description = base.info.model_digest, _description(base.info)
    for file in sorted((home() / "store").glob(f"[!.]*/{INFO_FILE}")):
        try:
            info = BundleInfo.model_validate_json(file.read_bytes())
        except (OSError, ValidationError):
            continue
        is_variant = info.parent == parent and (info.quantization or info.pruning)
        # One that was written for older runtimes is slower than the one that it was made from.
        if _opset_steps(info) != _opset_steps(base.info):
            continue
        if is_variant and info.tuning is None and _description(info) == description:
            yield Bundle(file.parent, info)


def record_calibration(variant: Bundle, digests: Iterable[str] | None) -> None:
    """Keep the digests of the samples that calibrated `variant`. None means they are not known."""
    if digests is not None:
        with suppress(OSError):
            recorded = _recorded(variant)
            if (samples := frozenset(digests).union(recorded or ())) != recorded:
                write_atomically(_record_file(variant), json.dumps(sorted(samples)))


def calibration_samples(variant: Bundle) -> frozenset[str] | None:
    """Return the digests of the user's samples that calibrated `variant`, or None if unknown."""
    if (recorded := _recorded(variant)) is not None:
        return recorded
    shipped = shipped_ranges(variant)
    no_user_data = (None, "no data", shipped.data if shipped else None)
    steps = (variant.info.quantization, variant.info.pruning)
    used_no_samples = all(step is None or step.calibration in no_user_data for step in steps)
    return frozenset() if used_no_samples else None


def _recorded(variant: Bundle) -> frozenset[str] | None:
    try:
        return frozenset(json.loads(_record_file(variant).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _record_file(variant: Bundle) -> Path:
    return home() / "evidence" / f"{variant.checksum}.calibration.json"


def _opset_steps(info: BundleInfo) -> list[object]:
    return [step for step in info.recipe if step.get("step") == "opset"]


def _description(info: BundleInfo) -> dict[str, Any]:
    own_files = {*info.files_of(info.model_file), REFERENCE_FILE}
    files = {name: digest for name, digest in info.files.items() if name not in own_files}
    return {**info.model_dump(include=_DESCRIPTION), "files": files}
