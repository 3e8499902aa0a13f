"""A model's inputs and outputs."""

from toolkit.bundle.record import Record

# The dtype of a tensor of texts.
TEXT = "str"


class TensorSpec(Record):
    """An input or output. A dimension that can vary is given by its name."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    # The axis that counts samples. A setting or a cache that belongs to the whole call has none.
    batch_axis: int | None = 0

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, {'x'.join(map(str, self.shape)) or 'scalar'})"
