"""Finding the batch axis of each input and output, from declared shapes and from trial calls."""

import re
from collections.abc import Iterator, Sequence

from toolkit.backends.batch_axes import batch_size
from toolkit.backends.checks.parity import Case
from toolkit.bundle import BundleInfo, TensorSpec

_BATCH_NAMES = re.compile(r"batch.*|.*batch|b|bs|bsz", re.IGNORECASE)

Specs = tuple[TensorSpec, ...]


def possible_inputs(info: BundleInfo) -> Iterator[Specs]:
    """Yield the inputs with each plausible choice of batch axes, the likeliest first."""
    inputs, lead = info.inputs, _data_input(info)
    if lead is None:
        yield inputs
        return
    unbatched = tuple(_with_axis(spec, None) for spec in inputs)
    named = _named_axis(lead)
    if named is None and len(lead.shape) == 1 and (lead.size(0) or 1) > 1:
        yield unbatched
        return
    likeliest = _with_batch_like(inputs, lead, named or 0)
    yield likeliest
    # A recurrent state whose number of layers is free too has its batch second.
    if (layered := _with_batch_like(inputs, lead, named or 0, 1)) != likeliest:
        yield layered
    if named is None and not lead.fixed(0):
        yield from (_with_batch_like(inputs, lead, axis) for axis in lead.free_axes)
        if (lead.size(0) or 1) > 1:
            yield unbatched
    # The batch axis is declared free, but the graph was made for one sample.
    yield tuple(map(_for_one_sample, likeliest))


def _data_input(info: BundleInfo) -> TensorSpec | None:
    """Return the input that most likely holds the data, as opposed to a state or a setting."""
    return min(
        (spec for spec in info.inputs if spec.shape),
        key=lambda spec: (
            spec.name != info.input_name,
            len(spec.shape) < 2,
            _named_axis(spec) is None,
            spec.fixed(0) not in (None, 1),
        ),
        default=None,
    )


def _named_axis(spec: TensorSpec) -> int | None:
    names = enumerate(map(str, spec.shape))
    return next((axis for axis, name in names if _BATCH_NAMES.fullmatch(name)), None)


def _with_batch_like(inputs: Specs, lead: TensorSpec, axis: int, usual: int | None = None) -> Specs:
    """Return the inputs, given that this axis of `lead` is the batch.

    Another input with several free axes has it on the `usual` one, by default the same.
    """
    batch, usual = lead.shape[axis], axis if usual is None else usual

    def axis_of(spec: TensorSpec) -> int | None:
        if spec is lead:
            return axis
        if batch != "?" and batch in spec.shape:
            return spec.shape.index(batch)
        free = [own for own in range(len(spec.shape)) if not spec.fixed(own)]
        if not free or (lead.fixed(axis) and free[0]):
            return None
        # A first axis with a size of its own in --shape counts something else, such as prompts.
        own = _named_axis(spec) or (usual if usual in free else free[0])
        return own if spec.size(own) in (None, 1, lead.size(axis)) else None

    return tuple(_with_axis(spec, axis_of(spec)) for spec in inputs)


def _with_axis(spec: TensorSpec, axis: int | None) -> TensorSpec:
    return spec.model_copy(update={"batch_axis": axis}) if spec.shape else spec


def _for_one_sample(spec: TensorSpec) -> TensorSpec:
    sizes = enumerate(spec.shape)
    shape = tuple(spec.fixed(a) or 1 if a == spec.batch_axis else size for a, size in sizes)
    return spec.model_copy(update={"shape": shape})


def with_batch_axes(info: BundleInfo, cases: Sequence[Case], has_selections: bool) -> Specs:
    """Return the outputs, each with the axis that had the batch's size in every case.

    `has_selections` says that the model picks a number of rows that depends on the values, as a
    detector does. Such a number can equal a fixed batch size by chance.
    """
    sizes = [batch_size(info, case.inputs) for case in cases]
    is_varied = len(set(sizes)) > 1

    def with_axis(spec: TensorSpec) -> TensorSpec:
        shapes = [case.outputs[spec.name].shape for case in cases]
        axes = [
            axis
            for axis in range(min(map(len, shapes)))
            if [shape[axis] for shape in shapes] == sizes
            and (is_varied or spec.fixed(axis) or not has_selections)
        ]
        if not is_varied and 0 not in axes:
            # Any axis of size 1 would fit, so only a state that an input takes back counts.
            alike = (s for s in info.inputs if cases[0].inputs[s.name].shape == shapes[0])
            axes = [s.batch_axis for s in alike if s.batch_axis in axes and s.batch_axis]
        axis = axes[0] if axes and info.batched_input else None
        shape = spec.shape
        if not shape and len(set(map(len, shapes))) == 1:
            shape = ("?",) * len(shapes[0])
        return spec.model_copy(update={"batch_axis": axis, "shape": shape})

    return tuple(map(with_axis, info.outputs))
