"""A user's torch program or TorchScript -> a Bundle, and that -> ONNX. In the torch build."""

import re
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import read_cases
from toolkit.bundle import MODEL_FILES, TORCHSCRIPT_FILE, Bundle, TensorSpec
from toolkit.convert.describe import Description
from toolkit.convert.importing import import_native, unconvertible
from toolkit.errors import explain, first_words

_OPSET = 20
_CHANCES = re.compile(r"(?<!log_)softmax|sigmoid")


def import_torch(
    path: Path, folder: Path, description: Description, variant: str, is_script: bool
) -> Bundle:
    from toolkit.backends.torch import load_program

    model = folder / (TORCHSCRIPT_FILE if is_script else MODEL_FILES["torch"])
    shutil.copyfile(path, model)
    with blaming_the_model(f"load {path}"):
        program = load_program(model)
        inputs, ends = _of_script(program) if is_script else _of_program(program)
    scores = [at for at, kind in enumerate(ends) if _CHANCES.search(kind)]
    return import_native(path, model, "torch", inputs, description, variant=variant, scores=scores)


def _spec(name: str, tensor: Any, is_batch_free: bool = False) -> TensorSpec:
    shape = [
        size if isinstance(size, int) and (axis or not is_batch_free) else "?" if axis else "batch"
        for axis, size in enumerate(tensor.shape)
    ]
    return TensorSpec(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tuple(shape))


def _of_program(program: Any) -> tuple[list[TensorSpec], list[str]]:
    """Its inputs, and the operator that gives each output."""
    nodes: dict[str, Any] = {node.name: node for node in program.exported.graph.nodes}
    ends = [nodes.get(name) for name in program.exported.graph_signature.user_outputs]
    inputs = [
        _spec(name, nodes[name if name in nodes else name.lower()].meta["val"])
        for name in program.names
    ]
    return inputs, [str(node.target) for node in ends if node]


def _of_script(program: Any) -> tuple[list[TensorSpec], list[str]]:
    """Only a trace keeps its example's shapes."""
    traced = []
    with suppress(AttributeError, LookupError):
        traced = program.module._c._retrieve_traced_inputs()["forward"]
    if len(traced) == len(program.names):
        inputs = [_spec(*pair, True) for pair in zip(program.names, traced, strict=True)]
        # A table of tokens may have any length.
        free = {"shape": ("batch", "length")}
        inputs = [
            s.model_copy(update=free) if "int" in s.dtype and len(s.shape) == 2 else s
            for s in inputs
        ]
    else:
        inputs = [
            TensorSpec(
                name=name, dtype="int64" if re.search("ids|mask", name) else "float32", shape=()
            )
            for name in program.names
        ]
    graph = program.module.inlined_graph
    last = next(graph.outputs()).node()
    is_tuple = last.kind() == "prim::TupleConstruct"
    return inputs, [own.node().kind() for own in last.inputs()] if is_tuple else [last.kind()]


def torch_to_onnx(bundle: Bundle, output: Path) -> None:
    import torch

    from toolkit.backends.torch import load_program

    info, program = bundle.info, load_program(bundle.model_path)
    names = {"input_names": list(program.names), "output_names": [s.name for s in info.outputs]}
    example = read_cases(bundle.path)[-1].inputs
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            if program.exported is not None:
                made = torch.onnx.export(
                    program.exported, opset_version=_OPSET, verbose=False, **names
                )
                output.write_bytes(made.model_proto.SerializeToString())
                return
            free = {
                spec.name: {
                    a: f"{n}{a or ''}" for a, n in enumerate(spec.shape) if isinstance(n, str)
                }
                for spec in (*info.inputs, *info.outputs)
            }
            tensors = tuple(torch.tensor(example[name]) for name in program.names)
            options = {"opset_version": _OPSET, "dynamic_axes": free, "dynamo": False, **names}
            torch.onnx.export(program.module, tensors, str(output), **options)
    except Exception as error:
        named = re.search(r"(?:operator '|op=')([\w.:]+)", f"{error} {error.__cause__}")
        cause = (
            f"ONNX has no operator {named[1]}" if named else first_words(error.__cause__ or error)
        )
        raise explain(error) or unconvertible(info, cause) from error
