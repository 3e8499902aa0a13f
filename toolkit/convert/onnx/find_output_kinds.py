"""Working out the kind of each output of an ONNX file, so that its Bundle can keep them."""

from collections.abc import Sequence

import onnx_ir as ir

from toolkit.agreement.recording import kinds_of, samples_in, sequence_lengths
from toolkit.backends.checks.parity import Case
from toolkit.bundle import Bundle, BundleInfo
from toolkit.graph.output_parts import output_parts
from toolkit.tasks import task_of


def with_output_kinds(bundle: Bundle, model: ir.Model, cases: Sequence[Case]) -> BundleInfo:
    """Return the Bundle's description with a kind for each output.

    The reference inputs are made up, so a comparison works the kinds out again on its own data.
    """
    info, first = bundle.info, cases[0]
    given = tuple(kind for kind in info.output_kinds if kind.is_given)
    named = {kind.output for kind in given}
    others = (spec.name for spec in info.outputs if spec.name not in named)
    parts = output_parts(model, first.inputs, others)
    info = info.model_copy(update={"output_kinds": (*given, *parts)})
    samples = samples_in(info, first.inputs, first.outputs, 1)
    if any(spec.name not in first.outputs for spec in info.outputs):
        return info
    task = task_of(Bundle(bundle.path, info))
    found = kinds_of(task, samples, sequence_lengths(first.inputs), is_made_up=True)
    # The user's kinds stay as they were given.
    kinds = (*given, *(own for own in found if own.output not in named))
    order = [spec.name for spec in info.outputs]
    in_order = sorted(kinds, key=lambda own: order.index(own.output))
    return info.model_copy(update={"output_kinds": tuple(in_order)})
