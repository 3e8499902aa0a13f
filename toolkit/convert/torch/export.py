"""A Hugging Face model folder -> a float Bundle. This runs in the torch build.

The Bundle's reference outputs are the source model's own, at shapes that the trace never saw, so
replaying them checks the export.
"""

import io
import zipfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from toolkit.backends import Tensors
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import record_cases, write_cases
from toolkit.bundle import (
    MODEL_FILES,
    TOKENIZER_FILE,
    TORCHSCRIPT,
    TORCHSCRIPT_FILE,
    Bundle,
    BundleInfo,
    ImageRecipe,
    Source,
    TensorSpec,
    TextRecipe,
    seal,
    write_labels,
)
from toolkit.convert.importing import specs_found
from toolkit.convert.torch.heads import (
    LOCAL,
    load_model,
    output_specs,
    positions_of,
    with_named_tensors,
)
from toolkit.convert.torch.pooling import read_pooling
from toolkit.errors import InputError, explain, first_words
from toolkit.tasks import task_of
from toolkit.tasks.image_recipes import apply_recipe, recipe_from_config
from toolkit.tasks.photos import made_up_photo

if TYPE_CHECKING:
    import onnx_ir as ir

_OPSET = 20
# Tracing takes a dimension of 1 for a constant. No reference case has these sizes.
_TRACE_BATCH, _TRACE_LENGTH = 2, 9


def export(
    checkpoint: Path, folder: Path, name: str, task: str, source: Source, model_format: str
) -> Bundle:
    from toolkit.backends.torch import TorchSession

    try:
        model = load_model(checkpoint, task, model_format)
        is_image = task == "image-classification"
        feeding = _image_parts(checkpoint) if is_image else _text_parts(checkpoint, folder, model)
        if task == "feature-extraction":
            feeding["pooling"] = read_pooling(checkpoint)
    except Exception as error:
        raise explain(error) or InputError(
            f"{source.name} could not be loaded: {first_words(error)}",
            "It needs config.json, intact safetensors weights, and its tokenizer or "
            "preprocessor_config.json.",
        ) from error
    outputs = output_specs(task, model.config)
    names = [spec.name for spec in outputs]
    if names == ["logits"]:
        feeding |= _classes(folder, task, model.config)
    draft = _draft(folder, name, task, source, model_format, outputs=outputs, **feeding)
    inputs = task_of(draft).reference_inputs()
    source_model = TorchSession(with_named_tensors(model, names, to_trace=False))
    write_cases(folder, record_cases(source_model, inputs))
    return _written(with_named_tensors(model, names, to_trace=True), inputs, draft)


def export_network(
    weights: Path,
    folder: Path,
    name: str,
    task: str,
    source: Source,
    model_format: str,
    architecture: str,
    recipe: ImageRecipe,
    labels: tuple[str, ...],
) -> Bundle:
    """The same for one of toolkit's own architectures."""
    from toolkit.backends.torch import TorchSession
    from toolkit.convert.torch.architectures import load_network

    output = "logits" if task == "image-classification" else "embedding"
    photos = TensorSpec(name="pixel_values", dtype="float32", shape=("batch", 3, *recipe.size))
    fields = {"image": recipe, "inputs": (photos,)}
    inputs = task_of(
        _draft(folder, name, task, source, model_format, outputs=(photos,), **fields)
    ).reference_inputs()
    try:
        network = load_network(architecture, weights, output)
        cases = record_cases(TorchSession(network), inputs)
    except Exception as error:
        raise explain(error) or InputError(
            f"{source.name} could not be loaded as {name}: {first_words(error)}",
            "Give --weights an intact checkpoint of that architecture.",
        ) from error
    write_cases(folder, cases)
    outputs = specs_found(cases)
    if len(labels) == outputs[0].fixed(1):
        write_labels(folder, labels)
    return _written(
        network, inputs, _draft(folder, name, task, source, model_format, outputs=outputs, **fields)
    )


def _draft(
    folder: Path, name: str, task: str, source: Source, model_format: str, **fields: Any
) -> Bundle:
    is_script = model_format == TORCHSCRIPT
    info = BundleInfo(
        name=name,
        variant="float",
        format="torch" if is_script else model_format,
        model_file=TORCHSCRIPT_FILE if is_script else MODEL_FILES[model_format],
        source=source,
        task=task,
        **fields,
    )
    return Bundle(folder, info)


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


def _classes(folder: Path, task: str, config: Any) -> dict[str, Any]:
    write_labels(folder, tuple(str(config.id2label[index]) for index in range(config.num_labels)))
    if task == "token-classification":
        return {}
    if config.problem_type == "regression":
        return {"activations": {"logits": "none"}}
    independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return {"activations": {"logits": "sigmoid"} if independent else {}}


def _image_parts(checkpoint: Path) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(checkpoint, backend="pil", **LOCAL)
    recipe = recipe_from_config(processor.to_dict(), "its preprocessor_config.json")
    photo = made_up_photo(0)
    theirs = np.asarray(processor(photo)["pixel_values"][0])
    ours = apply_recipe(recipe, photo).transpose(2, 0, 1)
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=1e-4):
        raise InputError(
            f"{type(processor).__name__} does more to a photo than resize, crop and scale it.",
            "Export the model to ONNX yourself, with those steps in the graph.",
        )
    spec = TensorSpec(name="pixel_values", dtype="float32", shape=("batch", *ours.shape))
    return {"image": recipe, "inputs": (spec,)}


def _text_parts(checkpoint: Path, folder: Path, model: Any) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint, **LOCAL)
    # Given no vocabulary file, transformers makes a tokenizer of only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("its tokenizer's vocabulary is missing.")
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
    names = ["input_ids", "attention_mask"]
    if "token_type_ids" in tokenizer.model_input_names and hasattr(model.config, "type_vocab_size"):
        names.append("token_type_ids")
    text = TextRecipe(
        max_length=min(tokenizer.model_max_length, positions_of(model)),
        pad_id=tokenizer.pad_token_id or 0,
    )
    specs = (TensorSpec(name=name, dtype="int64", shape=("batch", "length")) for name in names)
    return {"text": text, "inputs": tuple(specs)}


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
