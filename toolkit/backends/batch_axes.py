"""Resizing, joining and splitting tensors along the axis that counts their samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Tensors
from toolkit.bundle import BundleInfo


def batch_size(info: BundleInfo, inputs: Tensors) -> int:
    """Return how many samples these inputs hold."""
    spec = info.batched_input
    if spec is None or spec.batch_axis is None:
        return 1
    return int((*inputs[spec.name].shape, 1)[spec.batch_axis])


def resized(value: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """Repeat or drop entries along one axis."""
    if axis >= value.ndim or value.shape[axis] == size:
        return value
    return np.take(value, np.arange(size), axis, mode="wrap")


def with_batch_size(info: BundleInfo, inputs: Tensors, size: int) -> Tensors:
    """Repeat or drop samples. A batch axis that is fixed gets the size that it must have."""
    found = dict(inputs)
    for spec in info.inputs:
        if spec.name in found and (axis := spec.batch_axis) is not None:
            found[spec.name] = resized(found[spec.name], axis, spec.fixed(axis) or size)
    return found


def at_measured_size(info: BundleInfo, inputs: Tensors) -> Tensors:
    """Repeat or drop entries along each free axis for which `--shape` gave a size."""
    found = dict(inputs)
    for spec in info.inputs:
        for axis in spec.free_axes if spec.measured_at else ():
            found[spec.name] = resized(found[spec.name], axis, spec.measured_at[axis])
    return found


def joined(info: BundleInfo, samples: Sequence[Tensors]) -> Tensors:
    """Make one batch of single samples, for timing.

    The first sample sets the size of each free axis, and supplies the inputs with no batch axis.
    """
    batch = dict(samples[0])
    for spec in info.inputs:
        first, axis = batch[spec.name], spec.batch_axis
        if axis is None or not first.ndim:
            continue
        parts = [resized(sample[spec.name], axis, 1) for sample in samples]
        for free in spec.free_axes:
            parts = [resized(part, free, first.shape[free]) for part in parts]
        batch[spec.name] = np.concatenate(parts, axis)
    return batch


def sample_of(info: BundleInfo, name: str, value: NDArray[Any], at: int, size: int) -> NDArray[Any]:
    """Return one sample's part of an output for `size` samples, without the batch axis.

    An output that does not divide into so many samples is returned whole.
    """
    axis = info.batch_axis(name)
    if axis is None or value.shape[axis : axis + 1] != (size,):
        return value
    return np.asarray(np.take(value, at, axis))
