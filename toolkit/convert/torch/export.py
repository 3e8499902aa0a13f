"""Exporting a Hugging Face checkpoint, or a network of toolkit's own, as a float Bundle.

This runs in the torch build. The Bundle's reference outputs come from the source model, at shapes
that the trace never saw, so a parity check against them verifies the export.
"""

import shutil
import tempfile
import zipfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.backends import Tensors
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import record_cases, write_cases
from toolkit.backends.torch import TorchSession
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
from toolkit.convert.torch import OPSET
from toolkit.convert.torch.heads import load_model, use_timm, with_named_tensors
from toolkit.convert.torch.request import ExportRequest
from toolkit.convert.torch.tokenizer import reading_sentencepiece
from toolkit.errors import InputError, explain, first_words
from toolkit.processors.runner import fit_batch
from toolkit.tasks import TASKS, Task

if TYPE_CHECKING:
    import onnx_ir as ir

# Tracing treats a dimension of size 1 as fixed. No reference case has these sizes.
_TRACE_BATCH, _TRACE_LENGTH = 2, 9


def export(checkpoint: Path, folder: Path, request: ExportRequest, add_ons: list[Path]) -> Bundle:
    """Export a Hugging Face checkpoint, as its task's processor and head describe it."""
    task = TASKS[request.task]
    assert task.head
    if add_ons:
        use_timm(add_ons)
    try:
        model = load_model(checkpoint, task, request.model_format)
        with reading_sentencepiece():
            fields = task.processor_type.from_checkpoint(checkpoint, folder, model)
        fields |= task.head.describe(checkpoint, folder, model.config)
    except Exception as error:
        raise explain(error) or InputError(
            f"{request.source.name} could not be loaded: {first_words(error)}",
            "It needs config.json, intact safetensors weights, and its tokenizer or "
            "preprocessor_config.json.",
        ) from error
    bundle = request.unsealed(folder, fields)
    try:
        return _export_model(model, task, bundle)
    except InputError:
        if not bundle.info.image:
            raise
    # Some vision models, such as RT-DETR, can be traced only for one batch size.
    singles = (own.model_copy(update={"shape": (1, *own.shape[1:])}) for own in bundle.info.inputs)
    return _export_model(model, task, request.unsealed(folder, fields | {"inputs": (*singles,)}))


def _export_model(model: Any, task: type[Task], bundle: Bundle) -> Bundle:
    assert task.head
    names = [spec.name for spec in bundle.info.outputs]
    inputs = [fit_batch(bundle.info, own) for own in task.processor_type(bundle).reference_inputs()]
    source_model = TorchSession(with_named_tensors(model, task.head, names, to_trace=False))
    write_cases(bundle.path, cases := record_cases(source_model, inputs))
    if not all(spec.shape for spec in bundle.info.outputs):
        bundle = Bundle(bundle.path, bundle.info.model_copy(update={"outputs": specs_found(cases)}))
    traced = with_named_tensors(model, task.head, names, to_trace=True)
    return _write_and_seal(traced, inputs, bundle)


def export_network(
    weights: Path,
    folder: Path,
    request: ExportRequest,
    architecture: str,
    image: ImageSettings,
    labels: tuple[str, ...],
) -> Bundle:
    """Export one of the networks in `architectures`, with these weights."""
    from toolkit.convert.torch.architectures import load_network

    task = TASKS[request.task]
    pixels = TensorSpec(name="pixel_values", dtype="float32", shape=("batch", 3, *image.size))
    # The outputs are a placeholder until the network has run.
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
    return _write_and_seal(network, inputs, request.unsealed(folder, fields | {"outputs": outputs}))


def _write_and_seal(module: Any, inputs: list[Tensors], bundle: Bundle) -> Bundle:
    """Trace the module, save it in the format that the Bundle names, and seal the Bundle."""
    info, example = bundle.info, _example_to_trace(inputs[1])
    with blaming_the_model(f"export {info.name}"):
        if info.model_file == TORCHSCRIPT_FILE:
            _write_script(module, example, bundle.model_path)
        elif info.format == "torch":
            _write_program(_trace(module, example, info), bundle.model_path)
        else:
            from toolkit.graph.properties import is_convolutional
            from toolkit.graph.storage import save_model

            model = _to_onnx(module, example, info)
            save_model(model, bundle.model_path)
            info = info.model_copy(update={"convolutional": is_convolutional(model)})
    return seal(bundle.path, info)


def _example_to_trace(padded_batch: Tensors) -> dict[str, Any]:
    import torch

    example = {name: value[:_TRACE_BATCH] for name, value in padded_batch.items()}
    return {
        name: torch.tensor(value[:, :_TRACE_LENGTH] if _has_tokens(value) else value).contiguous()
        for name, value in example.items()
    }


def _has_tokens(value: Any) -> bool:
    return bool(value.ndim == 2 and value.dtype.kind != "f")


def _trace(module: Any, example: dict[str, Any], info: BundleInfo) -> Any:
    import torch

    dynamic = torch.export.Dim.DYNAMIC
    shapes = {
        spec.name: {axis: dynamic for axis in range(len(spec.shape)) if not spec.fixed(axis)}
        for spec in info.inputs
    }
    return torch.export.export(module, (), example, dynamic_shapes=shapes)


def _write_program(program: Any, path: Path) -> None:
    import torch

    # Stack traces hold this machine's paths.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with path.open("wb") as stream:
        torch.export.save(program, stream)


def _write_script(module: Any, example: dict[str, Any], path: Path) -> None:
    """Save the module as TorchScript, without the debug records that hold this machine's paths."""
    import torch

    traced = torch.jit.trace(module, example_kwarg_inputs=example, strict=False, check_trace=False)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        # The file's stem becomes the name of the folder inside it.
        torch.jit.save(traced, full := Path(scratch, "archive.pt"))
        with zipfile.ZipFile(full) as saved, zipfile.ZipFile(path, "w") as kept:
            for member in saved.infolist():
                if member.filename.endswith(".debug_pkl"):
                    continue
                entry = zipfile.ZipInfo(member.filename)
                # zipfile decides by the size whether the entry needs ZIP64.
                entry.file_size = member.file_size
                with saved.open(member) as source, kept.open(entry, "w") as copy:
                    shutil.copyfileobj(source, copy)


def _to_onnx(module: Any, example: dict[str, Any], info: BundleInfo) -> "ir.Model":
    import torch

    model: ir.Model = torch.onnx.export(
        _trace(module, example, info),
        input_names=list(example),
        output_names=[spec.name for spec in info.outputs],
        opset_version=OPSET,
        verbose=False,
    ).model
    _normalize(model, info)
    return model


def _normalize(model: "ir.Model", info: BundleInfo) -> None:
    """Drop the exporter's metadata, and give tensors the stable names that stored ranges use."""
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
