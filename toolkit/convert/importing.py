"""The steps of importing a model that are the same in every framework."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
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
    """Return the error for a model that runs in its own format and cannot be converted."""
    return Unsupported(
        f"{info.name} cannot be converted to {into}: {cause.rstrip('.')}.",
        f"Run it as it is, with --backend {default_backend(info.format).name}.",
    )


def record_repeatable_cases(session: Session, inputs: Sequence[Tensors]) -> list[Case]:
    """Record reference cases. An output that differs between two runs is recorded as NaN.

    A model that draws random numbers has no right answer, and parity checks skip NaN.
    """
    cases, again = record_cases(session, inputs), record_cases(session, inputs)
    for case, repeated in zip(cases, again, strict=True):
        for name, value in case.outputs.items():
            other = repeated.outputs[name]
            if value.dtype.kind == "f" and not (
                value.shape == other.shape and np.allclose(value, other, 1e-4, 1e-5)
            ):
                value.fill(np.nan)
    return cases


def specs_found(cases: Sequence[Case]) -> tuple[TensorSpec, ...]:
    """Describe the outputs in these cases. An axis is free if its size differs between them."""

    def spec(name: str) -> TensorSpec:
        values = [np.asarray(case.outputs[name]) for case in cases]
        shape = (
            sizes[0] if len(set(sizes)) == 1 else "?" if axis else "batch"
            for axis, sizes in enumerate(zip(*(value.shape for value in values), strict=False))
        )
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
    """Make a Bundle of the folder that holds `model`, which is in its framework's own format.

    `scores` has the positions of the outputs that are probabilities already.
    """
    backend, folder = BACKENDS[backend_name], model.parent
    info = BundleInfo(
        name=source.stem,
        variant=variant,
        format=backend.format,
        model_file=model.name,
        source=Source(name=source.name),
        inputs=tuple(inputs),
        # The outputs are a placeholder until the model has run.
        outputs=(TensorSpec(name=description.output_name or "?", dtype="float32", shape=()),),
        quantization=quantized_elsewhere() if "int8" in variant else None,
    )
    info = _with_known_shapes(
        apply_description(folder, info, replace(description, output_kinds={}))
    )
    # An input whose size is unknown is reported before the model is loaded.
    reference_inputs(Bundle(folder, info), {})
    with blaming_the_model(f"run {source}"):
        session = backend.open(model, Settings(default_threads(detect())))
        info, batches = _inputs_that_run(Bundle(folder, info), session)
        cases = record_repeatable_cases(session, batches)
    write_cases(folder, cases)
    outputs = specs_found(cases)
    if not outputs:
        raise InputError(f"{source} returns no tensor.", "Export it with tensors as its outputs.")
    if any(spec.measured_at and spec.free_axes for spec in info.inputs):
        outputs = tuple(map(_with_free_axes, outputs))
    activations = {spec.name: "none" for index, spec in enumerate(outputs) if index in scores}
    info = info.model_copy(update={"outputs": outputs, "activations": activations})
    about_outputs = Description(
        output_name=description.output_name, output_kinds=description.output_kinds
    )
    return seal(folder, apply_description(folder, info, about_outputs))


def _inputs_that_run(bundle: Bundle, session: Session) -> tuple[BundleInfo, list[Tensors]]:
    """Find reference inputs that the model takes. If there are none, return the last ones tried."""
    info = bundle.info
    # A first axis may look free, although the graph only works with a batch of one.
    single = (
        s.model_copy(update={"shape": (1, *s.shape[1:])}) if s.shape else s for s in info.inputs
    )
    # Keras takes an embedding's ids as floats, for which random numbers will not do.
    ids = {spec.name: np.array([0, 1]) for spec in info.inputs if len(spec.shape) < 3}
    trials = info, info.model_copy(update={"inputs": tuple(single)})
    for trial, expected in product(trials, ({}, ids)):
        batches = reference_inputs(Bundle(bundle.path, trial), expected)
        if all(_runs(session, batch) for batch in batches):
            break
    return trial, batches


def _with_free_axes(spec: TensorSpec) -> TensorSpec:
    """Mark all of a feature map's axes as free.

    The reference cases have one input size, so they cannot show which axes depend on it.
    """
    shape = (*spec.shape[:1], *["?"] * (len(spec.shape) - 1))
    return spec.model_copy(update={"shape": shape}) if len(shape) > 2 else spec


def _runs(session: Session, inputs: Tensors) -> bool:
    """Whether the model runs on these inputs. Each framework has its own errors for a failure."""
    try:
        return all(np.size(value) for value in session.infer(inputs).values())
    except Exception:
        return False


def _with_known_shapes(info: BundleInfo) -> BundleInfo:
    """Give each input of unknown rank the shape that the preprocessing produces."""

    def with_known_shape(spec: TensorSpec) -> TensorSpec:
        if spec.shape:
            return spec
        if shaped := task_type_of(info).processor_type.with_shape(info, spec):
            return shaped
        image = "1x224x224x3" if info.format == "tensorflow" else "1x3x224x224"
        example = "1x128" if spec.dtype.startswith("int") else image
        raise InputError(
            f"The model does not say what shape its input {spec.name} has.",
            f"Give it with --shape, such as --shape {spec.name}={example}.",
        )

    return info.model_copy(update={"inputs": tuple(map(with_known_shape, info.inputs))})
