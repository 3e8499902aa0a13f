"""What importing a user's model takes in any framework: inputs to try it on, and its outputs."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from toolkit.backends import BACKENDS, Session, Settings, Tensors, default_backend
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import Case, record_cases, write_cases
from toolkit.bundle import Bundle, BundleInfo, Source, TensorSpec, quantized_elsewhere, seal
from toolkit.convert.describe import Description, apply_description
from toolkit.convert.reference_inputs import reference_inputs
from toolkit.errors import InputError, Unsupported
from toolkit.hardware import default_threads, detect
from toolkit.tasks import task_type_of

CONVERSION_TOLERANCE = 1e-3


def unconvertible(info: BundleInfo, cause: str, into: str = "ONNX") -> Unsupported:
    return Unsupported(
        f"{info.name} cannot be converted to {into}: {cause.rstrip('.')}.",
        f"Run it as it is, with --backend {default_backend(info.format).name}.",
    )


def steady_cases(session: Session, inputs: Sequence[Tensors]) -> list[Case]:
    cases, again = record_cases(session, inputs), record_cases(session, inputs)
    # A model that draws random numbers has no right answer, which NaN stands for.
    for case, repeated in zip(cases, again, strict=True):
        for name, value in case.outputs.items():
            other = repeated.outputs[name]
            if value.dtype.kind == "f" and not (
                value.shape == other.shape and np.allclose(value, other, 1e-4, 1e-5)
            ):
                value.fill(np.nan)
    return cases


def specs_found(cases: Sequence[Case]) -> tuple[TensorSpec, ...]:
    """An axis is free if its size differs between the cases."""

    def spec(name: str) -> TensorSpec:
        values = [np.asarray(case.outputs[name]) for case in cases]
        axes = enumerate(zip(*(value.shape for value in values), strict=False))
        shape = (own[0] if len(set(own)) == 1 else "?" if a else "batch" for a, own in axes)
        dtype = "str" if values[0].dtype.kind in "OU" else values[0].dtype.name
        return TensorSpec(name=name, dtype=dtype, shape=tuple(shape))

    return tuple(map(spec, cases[0].outputs))


def import_native(
    source: Path,
    model: Path,
    backend_name: str,
    inputs: Sequence[TensorSpec],
    description: Description,
    *,
    variant: str,
    scores: Collection[int],
) -> Bundle:
    """Make a Bundle of the folder of `model`. The outputs at `scores` are chances already."""
    backend, folder = BACKENDS[backend_name], model.parent
    info = BundleInfo(
        name=source.stem,
        variant=variant,
        format=backend.format,
        model_file=model.name,
        source=Source(name=source.name),
        inputs=tuple(inputs),
        # The true ones are known only once it has run.
        outputs=(TensorSpec(name=description.output_name or "?", dtype="float32", shape=()),),
        quantization=quantized_elsewhere() if "int8" in variant else None,
    )
    info = _with_ranks(apply_description(folder, info, replace(description, output_kinds={})))
    tried = reference_inputs(Bundle(folder, info), {})
    with blaming_the_model(f"run {source}"):
        session = backend.open(model, Settings(default_threads(detect())))
        session.infer(tried[0])
        if not _runs(session, tried[-1]):
            # Its first axis looked free, but the graph was made for one row.
            single = (s.model_copy(update={"shape": (1, *s.shape[1:])}) for s in info.inputs)
            info = info.model_copy(update={"inputs": tuple(single)})
            tried = reference_inputs(Bundle(folder, info), {})
        cases = steady_cases(session, tried)
    write_cases(folder, cases)
    outputs = specs_found(cases)
    if not outputs:
        raise InputError(f"{source} returns no tensor.", "Export it with tensors as its outputs.")
    if any(spec.measured_at and spec.free_axes for spec in info.inputs):
        outputs = tuple(map(_with_free_positions, outputs))
    activations = {spec.name: "none" for at, spec in enumerate(outputs) if at in scores}
    info = info.model_copy(update={"outputs": outputs, "activations": activations})
    of_outputs = Description(
        output_name=description.output_name, output_kinds=description.output_kinds
    )
    return seal(folder, apply_description(folder, info, of_outputs))


def _with_free_positions(spec: TensorSpec) -> TensorSpec:
    """The reference cases share one input size, so they cannot show which axes follow it."""
    shape = (*spec.shape[:1], *["?"] * (len(spec.shape) - 1))
    return spec.model_copy(update={"shape": shape}) if len(shape) > 2 else spec


def _runs(session: Session, inputs: Tensors) -> bool:
    try:
        return all(np.size(value) for value in session.infer(inputs).values())
    except Exception:
        return False


def _with_ranks(info: BundleInfo) -> BundleInfo:
    """An input of unknown rank has the shape that the preprocessing gives."""

    def ranked(spec: TensorSpec) -> TensorSpec:
        if spec.shape:
            return spec
        if shaped := task_type_of(info).processor_type.with_shape(info, spec):
            return shaped
        raise InputError(
            f"The model does not say what shape its input {spec.name} has.",
            f"Give it with --shape, such as --shape {spec.name}=1x"
            + ("224x224x3." if info.format == "tensorflow" else "3x224x224."),
        )

    return info.model_copy(update={"inputs": tuple(map(ranked, info.inputs))})
