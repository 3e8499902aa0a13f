"""A Hugging Face model folder -> a float Bundle. This runs in the torch build.

The Bundle's reference outputs are the source model's own, at shapes that the trace never saw, so
a parity check on them checks the export.
"""

import io
import zipfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.backends import Tensors
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import record_cases, write_cases
from toolkit.bundle import (
    TORCHSCRIPT_FILE,
    Bundle,
    BundleInfo,
    ImageSettings,
    TensorSpec,
    seal,
    write_labels,
)
from toolkit.convert.importing import specs_found
from toolkit.convert.torch.heads import (
    load_model,
    with_named_tensors,
)
from toolkit.convert.torch.request import ExportRequest
from toolkit.errors import InputError, explain, first_words
from toolkit.tasks import TASKS

if TYPE_CHECKING:
    import onnx_ir as ir

_OPSET = 20
# Tracing takes a dimension of 1 for a constant. No reference case has these sizes.
_TRACE_BATCH, _TRACE_LENGTH = 2, 9


def export(checkpoint: Path, folder: Path, request: ExportRequest) -> Bundle:
    """Export a Hugging Face checkpoint, as its task's processor and head describe it."""
    from toolkit.backends.torch import TorchSession

    task = TASKS[request.task]
    assert task.head
    try:
        model = load_model(checkpoint, task, request.model_format)
        fields = task.processor_type.from_checkpoint(checkpoint, folder, model)
        fields |= task.head.describe(checkpoint, folder, model.config)
    except Exception as error:
        raise explain(error) or InputError(
            f"{request.source.name} could not be loaded: {first_words(error)}",
            "It needs config.json, intact safetensors weights, and its tokenizer or "
            "preprocessor_config.json.",
        ) from error
    draft = request.unsealed(folder, fields)
    names = [spec.name for spec in draft.info.outputs]
    inputs = task.processor_type(draft).reference_inputs()
    source_model = TorchSession(with_named_tensors(model, names, to_trace=False))
    write_cases(folder, record_cases(source_model, inputs))
    return _written(with_named_tensors(model, names, to_trace=True), inputs, draft)


def export_network(
    weights: Path,
    folder: Path,
    request: ExportRequest,
    architecture: str,
    image: ImageSettings,
    labels: tuple[str, ...],
) -> Bundle:
    """Export one of toolkit's own architectures, with these weights."""
    from toolkit.backends.torch import TorchSession
    from toolkit.convert.torch.architectures import load_network

    task = TASKS[request.task]
    pixels = TensorSpec(name="pixel_values", dtype="float32", shape=("batch", 3, *image.size))
    # The true outputs are known only once the network has run.
    fields = {"image": image, "inputs": (pixels,), "outputs": (pixels,)}
    inputs = task.processor_type(request.unsealed(folder, fields)).reference_inputs()
    try:
        network = load_network(architecture, weights, task.output_name)
        cases = record_cases(TorchSession(network), inputs)
    except Exception as error:
        raise explain(error) or InputError(
            f"{request.source.name} could not be loaded as {request.name}: {first_words(error)}",
            "Give --weights an intact checkpoint of that architecture.",
        ) from error
    write_cases(folder, cases)
    outputs = specs_found(cases)
    if len(labels) == outputs[0].fixed(1):
        write_labels(folder, labels)
    return _written(network, inputs, request.unsealed(folder, fields | {"outputs": outputs}))


def _written(module: Any, inputs: list[Tensors], draft: Bundle) -> Bundle:
    info, example = draft.info, _trace_example(inputs[1])
    with blaming_the_model(f"export {info.name}"):
        if info.model_file == TORCHSCRIPT_FILE:
            _write_script(module, example, draft)
        elif info.format == "torch":
            _write_torch(module, example, draft)
        else:
            info = info.model_copy(update={"convolutional": _write_onnx(module, example, draft)})
    return seal(draft.path, info)


def _trace_example(padded_batch: Tensors) -> dict[str, Any]:
    import torch

    example = {name: value[:_TRACE_BATCH] for name, value in padded_batch.items()}
    return {
        name: torch.tensor(value[:, :_TRACE_LENGTH] if value.ndim == 2 else value).contiguous()
        for name, value in example.items()
    }


def _trace(module: Any, example: dict[str, Any], info: BundleInfo) -> Any:
    import torch

    free = {
        spec.name: {
            a: torch.export.Dim.DYNAMIC for a in range(len(spec.shape)) if not spec.fixed(a)
        }
        for spec in info.inputs
    }
    return torch.export.export(module, (), example, dynamic_shapes=free)


def _write_torch(module: Any, example: dict[str, Any], draft: Bundle) -> None:
    import torch

    program = _trace(module, example, draft.info)
    # Stack traces hold this machine's paths.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with draft.model_path.open("wb") as stream:
        torch.export.save(program, stream)


def _write_script(module: Any, example: dict[str, Any], draft: Bundle) -> None:
    import torch

    traced = torch.jit.trace(module, example_kwarg_inputs=example, strict=False, check_trace=False)
    with io.BytesIO() as stream:
        torch.jit.save(traced, stream)
        with zipfile.ZipFile(stream) as saved, zipfile.ZipFile(draft.model_path, "w") as kept:
            # Its notes for debugging hold this machine's paths.
            for name in (own for own in saved.namelist() if not own.endswith(".debug_pkl")):
                kept.writestr(zipfile.ZipInfo(name), saved.read(name))


def _write_onnx(module: Any, example: dict[str, Any], draft: Bundle) -> bool:
    import torch

    from toolkit.graph.properties import is_convolutional
    from toolkit.graph.storage import save_model

    model = torch.onnx.export(
        _trace(module, example, draft.info),
        input_names=list(example),
        output_names=[spec.name for spec in draft.info.outputs],
        opset_version=_OPSET,
        verbose=False,
    ).model
    _tidy(model, draft.info)
    save_model(model, draft.model_path)
    return is_convolutional(model)


def _tidy(model: "ir.Model", info: BundleInfo) -> None:
    """Drop the exporter's notes, and give tensors the steady names that activation ranges use."""
    import onnx_ir as ir

    graph, specs = model.graph, {spec.name: spec for spec in (*info.inputs, *info.outputs)}
    values = ir.convenience.create_value_mapping(graph).values()
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
    for value in values:
        value.metadata_props.clear()
        if value.graph is graph and value.name not in specs:
            value.type = value.shape = None
    for value in (*graph.inputs, *graph.outputs):
        sizes = zip(value.shape or (), specs[value.name or ""].shape, strict=True)
        value.shape = ir.Shape(
            name if isinstance(name, str) and isinstance(size, ir.SymbolicDim) else size
            for size, name in sizes
        )
    seen: Counter[str] = Counter()
    for node in graph:
        for value in node.outputs:
            if value.name and value.name not in specs:
                value.name = f"{node.op_type}.{seen[node.op_type]}"
                seen[node.op_type] += 1
