"""A model's inputs and outputs."""

from typing import TYPE_CHECKING, Any, Literal

from toolkit.bundle.record import Record

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The dtype of a tensor of texts.
TEXT = "str"
_INTEGER_ENDS = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767)}


class Quantized(Record):
    """The integers in which a model's file holds a tensor that callers see as float32."""

    dtype: Literal["int8", "uint8", "int16"]
    scale: float
    zero_point: int

    def to_integers(self, values: "NDArray[Any]") -> Any:
        steps = (values / self.scale).round() + self.zero_point
        return steps.clip(*_INTEGER_ENDS[self.dtype]).astype(self.dtype)

    def to_floats(self, values: "NDArray[Any]") -> Any:
        return (values.astype("float32") - self.zero_point) * self.scale

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value that it can hold."""
        low, high = ((end - self.zero_point) * self.scale for end in _INTEGER_ENDS[self.dtype])
        return low, high


class TensorSpec(Record):
    """An input or output. A dimension that can vary is given by its name."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    # The axis that counts samples. A setting or a cache that belongs to the whole call has none.
    batch_axis: int | None = 0
    # The sizes that `--shape` gave, for timing and for reference inputs. They restrict no call.
    measured_at: tuple[int, ...] = ()
    # For an output that the source model gives as maps: the key of each entry on the last axis.
    map_keys: tuple[str, ...] = ()
    # For an input that the source model takes as integers. A caller may give those too.
    quantized: Quantized | None = None

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def size(self, axis: int) -> int | None:
        """Return the size that the model fixes for an axis, or else the one to measure at."""
        is_given = -len(self.measured_at) <= axis < len(self.measured_at)
        return self.fixed(axis) or (self.measured_at[axis] if is_given else None)

    @property
    def free_axes(self) -> list[int]:
        """The axes whose size can vary, other than the batch."""
        axes = range(len(self.shape))
        return [axis for axis in axes if axis != self.batch_axis and not self.fixed(axis)]

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, {'x'.join(map(str, self.shape)) or 'scalar'})"
