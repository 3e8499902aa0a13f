"""Making a Bundle of a user's own CTranslate2 folder. This runs in the ctranslate2 build."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends import BACKENDS, Settings
from toolkit.backends.checks.loading import blaming_the_model
from toolkit.backends.checks.parity import record_cases, write_cases
from toolkit.bundle import TOKENIZER_FILE, Bundle, BundleInfo, Source, TextSettings, seal
from toolkit.bundle.generation import AudioSettings, Generation, ModelKind
from toolkit.bundle.variants import quantized_elsewhere
from toolkit.convert.engines.descriptions import (
    ENGINE_FOLDER,
    USUAL_CONTEXT,
    reference_inputs,
    stated_context,
    tensor_specs,
)
from toolkit.data.text_files import read_text
from toolkit.processors.tokenization import read_tokenizer


def import_folder(files: list[Path], folder: Path, name: str, kind: ModelKind, task: str) -> Bundle:
    (own := folder / ENGINE_FOLDER).mkdir()
    for file in files:
        shutil.copyfile(file, own / file.name)
    with blaming_the_model(f"load {name} on ctranslate2"):
        fields: dict[str, Any] = {"generation": Generation(kind=kind), "audio": AudioSettings()}
        if kind != "whisper":
            shutil.move(own / TOKENIZER_FILE, folder)
            fields = _text_fields(own, name, kind)
        mel_bins = _settings(own, "preprocessor_config").get("feature_size", 80)
        session: Any = BACKENDS["ctranslate2"].open(own, Settings(1))
        write_cases(folder, record_cases(session, reference_inputs(kind, folder, mel_bins)))
    is_int8 = session.model.compute_type.startswith("int8")
    info = BundleInfo(
        name=name,
        variant="int8" if is_int8 else "float",
        quantization=quantized_elsewhere() if is_int8 else None,
        format="ctranslate2",
        model_file=ENGINE_FOLDER,
        source=Source(name=name),
        task=task,
        **(fields | tensor_specs(kind, mel_bins)),
    )
    return seal(folder, info)


def _settings(folder: Path, name: str) -> Mapping[str, Any]:
    file = folder / f"{name}.json"
    return json.loads(read_text(file)) if file.is_file() else {}


def _text_fields(own: Path, name: str, kind: ModelKind) -> dict[str, Any]:
    settings, engine = _settings(own, "tokenizer_config"), _settings(own, "config")
    tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in {**engine, **settings}.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    tokenizer = read_tokenizer(own.parent / TOKENIZER_FILE)
    ends = _settings(own, "generation_config").get("eos_token_id")
    ends = tokenizer.token_to_id(tokens.get("eos_token", "")) if ends is None else ends
    file = own / "chat_template.jinja"
    template = read_text(file) if file.is_file() else settings.get("chat_template")
    generation = Generation(
        kind=kind,
        end_ids=tuple(ends) if isinstance(ends, list) else (ends,),
        chat_template=template if isinstance(template, str) else None,
        special_tokens=tokens,
    )
    if not (context := stated_context(settings.get("model_max_length"))):
        progress.warn(
            f"{name} does not state its context, so {USUAL_CONTEXT:,} tokens are assumed. "
            "Put the source's tokenizer_config.json in the folder, or lower it with --max-length."
        )
    return {"generation": generation, "text": TextSettings(max_length=context or USUAL_CONTEXT)}
