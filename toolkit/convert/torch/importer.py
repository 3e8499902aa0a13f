"""Importing a torch.export program or TorchScript as a Bundle, and converting that to ONNX.

This runs in the torch build.
"""

import re
import shutil
import warnings
from pathlib import Path
from typing import Any

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import read_cases
from toolkit.backends.torch import Program, load_program
from toolkit.bundle import MODEL_FILES, TORCHSCRIPT_FILE, Bundle, TensorSpec
from toolkit.convert.describe import Description
from toolkit.convert.importing import import_native, unconvertible
from toolkit.convert.torch import OPSET
from toolkit.errors import explain, first_words

_GIVES_PROBABILITIES = re.compile(r"(?<!log_)softmax|sigmoid")


def import_torch(
    path: Path, folder: Path, description: Description, variant: str, is_script: bool
) -> Bundle:
    """Make a Bundle in `folder` of a user's torch file."""
    model = folder / (TORCHSCRIPT_FILE if is_script else MODEL_FILES["torch"])
    shutil.copyfile(path, model)
    with blaming_the_model(f"load {path}"):
        inputs, operators = (_inspect_script if is_script else _inspect_export)(load_program(model))
    scores = [index for index, name in enumerate(operators) if _GIVES_PROBABILITIES.search(name)]
    return import_native(path, model, "torch", inputs, description, variant=variant, scores=scores)


def _inspect_export(program: Program) -> tuple[list[TensorSpec], list[str]]:
    """Return an exported program's inputs, and the operator that computes each output."""
    nodes: dict[str, Any] = {node.name: node for node in program.exported.graph.nodes}
    inputs = [
        _input_spec(name, nodes[name if name in nodes else name.lower()].meta["val"])
        for name in program.names
    ]
    outputs = program.exported.graph_signature.user_outputs
    return inputs, [str(nodes[name].target) for name in outputs if name in nodes]


def _input_spec(name: str, tensor: Any) -> TensorSpec:
    shape = tuple(
        size if isinstance(size, int) else "?" if axis else "batch"
        for axis, size in enumerate(tensor.shape)
    )
    return TensorSpec(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=shape)


def _inspect_script(program: Program) -> tuple[list[TensorSpec], list[str]]:
    """Return a TorchScript module's inputs, and the operator that computes each output.

    A loaded module knows neither the shapes nor the types of its inputs, even if it was traced.
    """
    inputs = [
        TensorSpec(name=name, dtype="int64" if re.search("ids|mask", name) else "float32", shape=())
        for name in program.names
    ]
    graph = program.module.inlined_graph
    last = next(graph.outputs()).node()
    if last.kind() == "prim::TupleConstruct":
        return inputs, [value.node().kind() for value in last.inputs()]
    return inputs, [last.kind()]


def torch_to_onnx(bundle: Bundle, output: Path) -> None:
    """Write a torch Bundle's model as ONNX. A large one gets files of weights beside `output`."""
    import torch

    from toolkit.graph.storage import save_model

    info, program = bundle.info, load_program(bundle.model_path)
    options = {
        "input_names": list(program.names),
        "output_names": [spec.name for spec in info.outputs],
        "opset_version": OPSET,
        "verbose": False,
    }
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            if program.exported is not None:
                save_model(torch.onnx.export(program.exported, **options).model, output)
                return
            example = read_cases(bundle.path)[-1].inputs
            tensors = tuple(torch.tensor(example[name]) for name in program.names)
            axes = {spec.name: _free_axes(spec) for spec in (*info.inputs, *info.outputs)}
            torch.onnx.export(
                program.module, tensors, str(output), dynamic_axes=axes, dynamo=False, **options
            )
    except Exception as error:
        cause = first_words(error.__cause__ or error)
        if operator := re.search(r"(?:operator '|op=')([\w.:]+)", f"{error} {error.__cause__}"):
            cause = f"ONNX has no operator {operator[1]}"
        raise explain(error) or unconvertible(info, cause) from error


def _free_axes(spec: TensorSpec) -> dict[int, str]:
    """Return a name for each axis that is not fixed, by its position."""
    axes = enumerate(spec.shape)
    return {axis: f"{name}{axis or ''}" for axis, name in axes if isinstance(name, str)}
