"""Finding the input that each array of an .npz file feeds, and the axis that holds its samples."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.bundle import TensorSpec
from toolkit.errors import InputError

FORM = "Save one array for each model input, samples first: numpy.savez(FILE, NAME=array)."

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    """How to take one sample for one model input out of an array."""

    array: str
    # The array's axis that counts the samples. With none, all the samples share the whole array.
    sample_axis: int | None
    # Where a sample gets an axis of size 1 for the batch, if it needs one.
    batch_axis: int | None

    def sample(self, array: NDArray[Any], index: int) -> NDArray[Any]:
        if self.sample_axis is not None:
            array = np.moveaxis(array, self.sample_axis, 0)[index, ...]
        if self.batch_axis is not None:
            array = np.expand_dims(array, self.batch_axis)
        # A copy lets a kept sample outlive its file's arrays. Runtimes need native C order.
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def check_order(self, file: Path, array: NDArray[Any]) -> None:
        """Refuse an array whose samples could be on either of two axes, with different results."""
        axis = self.batch_axis
        if self.sample_axis != 0 or not axis:
            return
        moved = np.moveaxis(array, axis, 0)
        if moved.shape == array.shape and not np.array_equal(moved, array):
            sizes = (len(array), *self.sample(array, 0).shape)
            raise InputError(
                f"The array {self.array!r} in {file} could have its samples on axis 0 or {axis}.",
                f"Save it as {'x'.join(map(str, sizes))}: a whole input for each sample.",
            )


def sample_count(shapes: Shapes) -> int:
    """Return how many samples a file holds. A state may have them on its second axis."""
    sized = [shape for shape in shapes.values() if shape]
    firsts = [shape[0] for shape in sized]
    if len(set(firsts)) == 1:
        return firsts[0]
    # A recurrent model may have its steps first, and the samples second, in every input.
    seconds = [sized[0][1]] if min(map(len, sized)) > 2 else []
    shared = (n for n in (*firsts, *seconds) if n > 1 and all(n in own[:2] for own in sized))
    return next(shared, firsts[0])


def arrays_for(file: Path, names: Collection[str], inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Return the array that feeds each input. A lone array feeds a lone input, by any name."""
    if len(names) == len(inputs) == 1:
        return {inputs[0].name: next(iter(names))}
    if missing := [spec.name for spec in inputs if spec.name not in names]:
        raise InputError(
            f"The arrays in {file} are named {', '.join(names)}, and none is for the input "
            f"{', '.join(missing)}.",
            f"The model takes {', '.join(map(str, inputs))}.",
        )
    return {spec.name: spec.name for spec in inputs}


def layouts(file: Path, shapes: Shapes, inputs: Sequence[TensorSpec]) -> dict[str, Layout]:
    """Return each input's layout. With no `inputs`, every array must have its samples first."""
    inputs = inputs or [TensorSpec(name=name, dtype="", shape=()) for name in shapes]
    arrays, count = arrays_for(file, shapes, inputs), sample_count(shapes)
    found = {
        spec.name: layout
        for spec in inputs
        if (layout := _find_layout(arrays[spec.name], shapes[arrays[spec.name]], spec, count))
    }
    has_sample_axis = count == 1 or any(own.sample_axis is not None for own in found.values())
    if len(found) < len(inputs) or not has_sample_axis:
        listed = ", ".join(f"{name} has {shape[0]:,}" for name, shape in shapes.items() if shape)
        raise InputError(f"The arrays in {file} differ in number of samples: {listed}.", FORM)
    return found


def _find_layout(array: str, shape: tuple[int, ...], spec: TensorSpec, count: int) -> Layout | None:
    """Return the first layout in which an array of `shape` gives `count` samples for `spec`."""
    axis, has_samples_first = spec.batch_axis, shape[:1] == (count,)

    def fits(sizes: Sequence[int], ignoring: int | None = None) -> bool:
        return len(sizes) == len(spec.shape) and all(
            at == ignoring or spec.fixed(at) in (None, size) for at, size in enumerate(sizes)
        )

    # An empty shape with a batch axis stands for an unknown number of axes.
    if not spec.shape and axis is not None:
        if not shape:
            return Layout(array, None, None)
        return Layout(array, 0, 0) if has_samples_first else None
    if has_samples_first and fits(shape[1:]):
        return Layout(array, 0, None)
    if axis is None:
        if fits(shape):
            return Layout(array, None, None)
    elif has_samples_first and fits((*shape[1 : axis + 1], 1, *shape[axis + 1 :]), axis):
        return Layout(array, 0, axis)
    elif fits(shape, axis) and shape[axis] == count:
        return Layout(array, axis, axis)
    elif fits(shape, axis) and shape[axis] == 1 and (axis or spec.fixed(0)):
        return Layout(array, None, None)
    # A later check of the sample against the input reports what is wrong with its other axes.
    return Layout(array, 0, 0) if has_samples_first else None
