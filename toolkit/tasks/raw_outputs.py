"""A model's outputs as `run` writes them where no task decodes them."""

from typing import Any

from numpy.typing import NDArray

from toolkit.bundle import TensorSpec


def as_given(spec: TensorSpec, value: NDArray[Any]) -> Any:
    """Return one sample's output, as a map again if the source model gave one."""
    if spec.map_keys and value.shape == (len(spec.map_keys),):
        return dict(zip(spec.map_keys, value.tolist(), strict=True))
    return value
