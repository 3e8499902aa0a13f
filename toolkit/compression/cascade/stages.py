"""Making the Bundle of an early stage, which has a novelty output beside the model's own."""

import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import onnx_ir as ir

from toolkit.backends.checks.loading import FLOAT_TOLERANCE, ROUNDED_TOLERANCE, blaming_the_model
from toolkit.backends.checks.parity import Case, read_cases, require_parity, write_cases
from toolkit.bundle import REFERENCE_FILE, Bundle, BundleInfo, TensorSpec, seal
from toolkit.bundle.cascade import HIDDEN_OUTPUT, REST_COMPONENT
from toolkit.compression.calibration.samples import Calibration
from toolkit.compression.cascade.first_layers import add_fitted_head, cut_in_two
from toolkit.compression.cascade.jobs import StageSettings
from toolkit.compression.cascade.novelty import (
    NOVELTY,
    add_feature_novelty,
    add_token_novelty,
    head_input,
)
from toolkit.compression.distillation.student_graphs import add_output
from toolkit.compression.distillation.training_set import unseen_classes
from toolkit.graph.nodes import name_of
from toolkit.graph.runtime import open_model, trace_shapes
from toolkit.graph.storage import load_model, save_model
from toolkit.graph.writer import GraphWriter, clean_up

_FEATURE_SAMPLES = 64


def write_stage(
    source: Bundle, folder: Path, settings: StageSettings, calibration: Calibration
) -> Bundle:
    info, references = settings.info, read_cases(source.path)
    cases = read_cases(settings.training_set) if settings.training_set else []
    with blaming_the_model(f"make an early stage of {info.name}"):
        model, halves = load_model(source.model_path), None
        trace_shapes(model, references[0].inputs)
        if settings.depth:
            halves = cut_in_two(model, info.name, settings.depth)
            model, features = halves.front, add_fitted_head(halves, info, cases, settings.seconds)
        else:
            features = head_input(model)
        if info.text:
            add_token_novelty(model, source, cases, is_strict=bool(unseen_classes(info, cases)))
        else:
            samples = islice(calibration.inputs(source), _FEATURE_SAMPLES)
            add_feature_novelty(model, features, samples)
        outputs = info.main_output, NOVELTY
        if not (halves and settings.shares_work):
            return _save(source, folder, model, info, outputs, references)

        hidden = halves.hidden_spec
        add_output(model.graph, GraphWriter(model).add("Identity", halves.hidden), hidden)
        front = open_model(model)
        states = ({HIDDEN_OUTPUT: front.infer(case.inputs)[HIDDEN_OUTPUT]} for case in references)
        later = [
            Case({**c.inputs, **own}, c.outputs) for c, own in zip(references, states, strict=True)
        ]
        tolerance = FLOAT_TOLERANCE if info.is_exact else ROUNDED_TOLERANCE
        require_parity(open_model(halves.rest), later, tolerance)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}") as scratch:
            rest_info = info.model_copy(update={"inputs": (*info.inputs, hidden)})
            rest = _save(source, Path(scratch, "rest"), halves.rest, rest_info, outputs[:1], later)
            first = _save(
                source, Path(scratch, "front"), model, info, (*outputs, hidden), references
            )
            return first.with_components(folder, {REST_COMPONENT: rest})


def _save(
    source: Bundle,
    folder: Path,
    model: ir.Model,
    info: BundleInfo,
    outputs: tuple[TensorSpec, ...],
    references: Sequence[Case],
) -> Bundle:
    """Save a graph with only the inputs that it reads. Its parity check covers the first output."""
    clean_up(model)
    for unused in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(unused)
    names, main = set(map(name_of, model.graph.inputs)), outputs[0].name
    session, cases = open_model(model), []
    for case in references:
        inputs = {name: value for name, value in case.inputs.items() if name in names}
        cases.append(Case(inputs, {main: session.infer(inputs)[main]}))
    source.copy_files(folder, skip=(info.model_file, REFERENCE_FILE))
    save_model(model, folder / info.model_file)
    write_cases(folder, cases)
    inputs_read = tuple(spec for spec in info.inputs if spec.name in names)
    changed = Bundle(folder, info).changed_to(info.variant)
    return seal(folder, changed.model_copy(update={"inputs": inputs_read, "outputs": outputs}))
