"""Making an engine's Bundle of a Hugging Face checkpoint. This runs in the torch build.

The reference outputs come from transformers, so a parity check verifies the conversion.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from toolkit.backends import Tensors, default_backend
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import record_cases, write_cases
from toolkit.bundle import TOKENIZER_FILE, Bundle, BundleInfo, TextSettings, seal
from toolkit.bundle.generation import AudioSettings, Generation, ModelKind
from toolkit.convert.engines.conversion import Conversion, Weights
from toolkit.convert.engines.converters import CONVERTERS
from toolkit.convert.engines.descriptions import (
    ENGINE_FOLDER,
    USUAL_CONTEXT,
    reference_inputs,
    stated_context,
    tensor_specs,
)
from toolkit.convert.torch.request import ExportRequest
from toolkit.convert.torch.tokenizer import reading_sentencepiece
from toolkit.errors import InputError, SystemFault, explain, first_words

_LOADERS = {
    "decoder": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "whisper": "AutoModelForSpeechSeq2Seq",
}
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


def import_paths() -> tuple[str, list[str]]:
    """Return this Python's version and `sys.path`. This job runs in the engine's build."""
    return f"{sys.version_info.major}.{sys.version_info.minor}", sys.path


def convert(
    checkpoint: Path,
    folder: Path,
    request: ExportRequest,
    kind: ModelKind,
    weights: Weights,
    engine: tuple[str, list[str]],
    tools: list[Path],
) -> Bundle:
    """Convert a checkpoint. `engine` is what `import_paths` gave, for importing the converter."""
    name = default_backend(request.model_format).name
    if (version := import_paths()[0]) != engine[0]:
        raise SystemFault(
            f"The torch build has Python {version} and {name} has {engine[0]}, but "
            "the converter needs both in one process.",
            f"Run `toolkit setup --backend torch,{name} --python PATH`.",
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with reading_sentencepiece(), tempfile.TemporaryDirectory(dir=folder) as scratch:
        model, tokenizer = _load(checkpoint, kind, request.source.name)
        sys.path += engine[1]
        fields = _describe(kind, model, tokenizer)
        own, mel_bins = folder / ENGINE_FOLDER, getattr(model.config, "num_mel_bins", 80)
        tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
        with blaming_the_model(f"convert {request.name} for {name}"):
            # This comes first, since a converter may change the model's weights.
            source: Any = SimpleNamespace(infer=partial(_infer, model, kind))
            write_cases(folder, record_cases(source, reference_inputs(kind, folder, mel_bins)))
            share = _share_of_embeddings(model)
            job = Conversion(
                engine=name,
                kind=kind,
                checkpoint=_without_code(checkpoint, Path(scratch, "checkpoint")),
                model=model,
                tokenizer=tokenizer,
                weights=weights,
                folder=own,
                scratch=Path(scratch),
                engine_paths=engine[1],
                tools=tools,
            )
            table_bytes = CONVERTERS[request.model_format].convert(job)
    if kind == "whisper":
        (folder / TOKENIZER_FILE).unlink()
    if table_bytes is None:
        table_bytes = round(share * sum(file.stat().st_size for file in own.iterdir()))
    fields["generation"] = fields["generation"].model_copy(update={"table_bytes": table_bytes})
    info = BundleInfo(
        name=request.name,
        variant=weights.variant,
        format=request.model_format,
        model_file=ENGINE_FOLDER,
        source=request.source,
        task=request.task,
        **(fields | tensor_specs(kind, mel_bins)),
    )
    return seal(folder, info)


def _without_code(checkpoint: Path, folder: Path) -> Path:
    """Link a checkpoint's data into `folder`, since some converters run any code that it holds."""
    folder.mkdir()
    for file in checkpoint.absolute().iterdir():
        if file.suffix in (".json", ".txt", ".model", ".jinja", ".safetensors"):
            (folder / file.name).symlink_to(file)
    return folder


def _share_of_embeddings(model: Any) -> float:
    """Return the share of the weights that are input embeddings and no part of the output layer."""
    table, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return 0.0 if table is output else float(table.numel() / model.num_parameters())


def _load(checkpoint: Path, kind: ModelKind, name: str) -> tuple[Any, Any]:
    import torch
    import transformers

    try:
        model, report = getattr(transformers, _LOADERS[kind]).from_pretrained(
            checkpoint,
            output_loading_info=True,
            dtype=torch.float32,
            use_safetensors=True,
            **_LOCAL,
        )
        if report["missing_keys"]:
            raise ValueError(f"its weights lack {min(report['missing_keys'])}.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, **_LOCAL)
        if len(tokenizer.backend_tokenizer.get_vocab()) <= len(tokenizer.all_special_tokens):
            raise ValueError("its tokenizer's vocabulary is missing.")
        if kind == "whisper":
            transformers.WhisperFeatureExtractor.from_pretrained(checkpoint, **_LOCAL)
    except Exception as error:
        raise explain(error) or InputError(
            f"{name} could not be loaded: {first_words(error)}",
            "It needs config.json, intact safetensors weights and its tokenizer, and for speech "
            "its preprocessor_config.json.",
        ) from error
    return model.eval().requires_grad_(False), tokenizer


def _describe(kind: ModelKind, model: Any, tokenizer: Any) -> dict[str, Any]:
    if kind == "whisper":
        return {"generation": Generation(kind=kind), "audio": AudioSettings()}
    config, generating = model.config.get_text_config(), model.generation_config
    ends, template = generating.eos_token_id, tokenizer.chat_template
    ends = ends if isinstance(ends, list) else [tokenizer.eos_token_id if ends is None else ends]
    by_task = getattr(model.config, "task_specific_params", None) or {}
    generation = Generation(
        kind=kind,
        end_ids=tuple(own for own in ends if own is not None),
        first_id=generating.forced_bos_token_id if kind == "encoder-decoder" else None,
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={k: v for k, v in tokenizer.special_tokens_map.items() if type(v) is str},
        prefixes={name: own["prefix"] for name, own in by_task.items() if own.get("prefix")},
        defaults=_defaults(generating) if kind == "encoder-decoder" else {},
    )
    # T5's positions are relative, so only its tokenizer says what it was trained on.
    stated = stated_context(tokenizer.model_max_length)
    context = getattr(config, "max_position_embeddings", None) or stated or USUAL_CONTEXT
    return {"generation": generation, "text": TextSettings(max_length=context)}


def _defaults(generating: Any) -> dict[str, float]:
    names = ("no_repeat_ngram_size", "repetition_penalty", "length_penalty")
    found = {name: getattr(generating, name) for name in names}
    # transformers counts the decoder's start token in a length.
    found["min_new_tokens"] = max((generating.min_length or 0) - 1, 0)
    return {name: value for name, value in found.items() if value}


def _infer(model: Any, kind: ModelKind, inputs: Tensors) -> Tensors:
    import torch

    given = {name: torch.tensor(value) for name, value in inputs.items()}
    if kind == "whisper":
        return {"last_hidden_state": model.get_encoder()(**given).last_hidden_state.numpy()}
    logits = model(**given, use_cache=False).logits
    if kind == "decoder":
        return {"logits": logits.numpy()}
    return {
        "log_probs": logits.log_softmax(-1).gather(-1, given["labels"][..., None])[..., 0].numpy()
    }
