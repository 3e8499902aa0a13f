"""Saving a compressed model as a Bundle."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from toolkit.backends import Tensors
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import read_cases, write_cases
from toolkit.backends.onnxruntime import open_session
from toolkit.bundle import REFERENCE_FILE, Bundle, BundleInfo, seal
from toolkit.convert.importing import record_repeatable_cases
from toolkit.graph.requirements import state_requirement
from toolkit.graph.runtime import exact_settings
from toolkit.graph.storage import save_model
from toolkit.techniques import variant_that_is


def save_variant(
    source: Bundle, folder: Path, model: ir.Model, info: BundleInfo, inputs: Sequence[Tensors] = ()
) -> Bundle:
    """Make a Bundle in `folder` of a changed form of `source`'s model, which `info` describes.

    Its reference cases have `inputs`, or else the source's.
    """
    variant = variant_that_is(pruned=info.pruning, int8=info.quantization)
    source.copy_files(folder, skip=(info.model_file, REFERENCE_FILE))
    save_model(model, path := folder / info.model_file)
    inputs = inputs or [case.inputs for case in read_cases(source.path)]
    with blaming_the_model(f"run {info.name} as {variant}"):
        # The reference outputs are those where no sum overflows, whatever this CPU would give.
        cases = record_repeatable_cases(open_session(path, exact_settings()), inputs)
    write_cases(folder, cases)
    return state_requirement(seal(folder, Bundle(source.path, info).changed_to(variant)))
