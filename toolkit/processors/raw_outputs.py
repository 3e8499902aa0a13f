"""A model's outputs as `run` writes them where no task decodes them."""

from collections.abc import Container, Mapping, Sequence
from itertools import islice
from typing import Any

from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.backends.batch_axes import sample_of
from toolkit.bundle import BundleInfo, TensorSpec

_SHOWN_VALUES = 4


def as_given(spec: TensorSpec, value: NDArray[Any]) -> Any:
    """Return one sample's output, as a map again if the source model gave one."""
    if spec.map_keys and value.shape == (len(spec.map_keys),):
        return dict(zip(spec.map_keys, value.tolist(), strict=True))
    return value


def undecoded(
    info: BundleInfo, outputs: Tensors, decoded: Container[str], at: int, count: int
) -> dict[str, Any]:
    """Return one of `count` samples' part of each output that its task does not decode."""
    size = info.fixed_batch or count
    return {
        spec.name: as_given(spec, sample_of(info, spec.name, outputs[spec.name], at, size))
        for spec in info.outputs
        if spec.name not in decoded
    }


def of_several_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the `outputs` of the rows that one input became, such as its windows, into lists."""
    if not (rows and rows[0]):
        return {}
    names = rows[0]["outputs"]
    return {"outputs": {name: [row["outputs"][name] for row in rows] for name in names}}


def summary(values: Any) -> str:
    """Show the first values of an array, of a map, or of each in a list of them."""
    if isinstance(values, list):
        return " | ".join(map(summary, values))
    if isinstance(values, dict):
        size, count = str(len(values)), len(values)
        shown = [f"{key} {value:.4f}" for key, value in islice(values.items(), _SHOWN_VALUES)]
    else:
        size, count = "x".join(map(str, values.shape)), values.size
        form = ".4f" if values.dtype.kind == "f" else ""
        shown = [format(value, form) for value in values.ravel()[:_SHOWN_VALUES].tolist()]
    if count <= _SHOWN_VALUES:
        return ", ".join(shown) or "(empty)"
    return f"{size} values: {', '.join(shown)}, ... (--json or --output has them all)"
