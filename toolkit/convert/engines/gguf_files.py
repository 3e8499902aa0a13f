"""Making a Bundle of a user's own GGUF file.

Its tokenizer is rebuilt for the `tokenizers` library, so that data can be prepared where the engine
is not installed, and is then checked against llama.cpp's own.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers, processors

from toolkit.backends import Settings
from toolkit.backends.checks.parity import record_cases, write_cases
from toolkit.backends.engines.llama_cpp import (
    BACKEND,
    GGUF_FILE,
    context_in,
    import_llama_cpp,
    read_header,
)
from toolkit.bundle import (
    TOKENIZER_FILE,
    Bundle,
    BundleInfo,
    Quantization,
    Source,
    TextSettings,
    seal,
)
from toolkit.bundle.generation import Generation, ModelKind
from toolkit.convert.engines.descriptions import (
    ENGINE_FOLDER,
    TASKS_BY_KIND,
    reference_inputs,
    tensor_specs,
)
from toolkit.errors import InputError, Unsupported
from toolkit.processors.tokenization import read_tokenizer

# Tokenizers differ in how they split numbers, contractions, runs of spaces and other scripts.
_PROBES = (
    "The ferry left at dawn, and we didn't see it again.",
    "In 1987 it cost $12345.67 (or 89%); I'M sure THEY'LL pay!",
    "Grüße aus Köln, et à bientôt.",
)
_BYTE_LEVEL_PROBES = ("def f(x):\n    return  x+10   20\n\n\tdone", "东京 Привет 🙂")
_FLOAT_TYPES, _INT8_TYPES = ("F32", "F16", "BF16"), ("Q8_0", "Q6_K")


def tokenizer_in(file: Path) -> str | None:
    """Return the tokenizer that transformers reads from a file. This runs in the torch build."""
    from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer

    try:
        return str(convert_gguf_tokenizer(*get_gguf_tokenizer(str(file))[:2])[0].to_str())
    except (ValueError, LookupError):
        return None


def check_file(file: Path) -> None:
    """Refuse a file that llama.cpp cannot generate text with. This runs in its build."""
    llama = import_llama_cpp()
    try:
        metadata = read_header(file).metadata()
        if int(metadata.get("split.count", 1)) > 1:
            raise InputError(
                f"{file} is one part of a model that was split.",
                "Join the parts with `llama-gguf-split --merge`.",
            )
        model = llama.Llama(str(file), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    except ValueError as error:
        raise InputError(
            f"llama.cpp cannot load {file}. It is cut off or damaged, or its architecture is newer "
            f"than {BACKEND.build.packages[0]}.",
            "Download it again, or give the Hugging Face model that it was made from.",
        ) from error
    is_causal = metadata.get(f"{metadata['general.architecture']}.attention.causal") != "false"
    if not (is_causal and llama.llama_model_has_decoder(model.model)):
        raise Unsupported(
            f"{file} holds an encoder, which generates no text.",
            "Give the Hugging Face model that it was made from.",
        )


def import_file(
    file: Path, folder: Path, source: Source, beside: Path | None, rebuilt: str | None
) -> Bundle:
    """Import a file, with the tokenizer beside it or the rebuilt one, in llama.cpp's build."""
    llama, header = import_llama_cpp(), read_header(file)
    metadata = header.metadata()
    kind: ModelKind = (
        "encoder-decoder" if llama.llama_model_has_encoder(header.model) else "decoder"
    )
    checked = _checked_tokenizer(file, header, beside or rebuilt)
    checked.save(str(folder / TOKENIZER_FILE))
    (own := folder / ENGINE_FOLDER).mkdir()
    shutil.copyfile(file, own / GGUF_FILE)
    write_cases(
        folder, record_cases(BACKEND.open(own, Settings(1)), reference_inputs(kind, folder))
    )
    ends = (at for at in range(header.n_vocab()) if llama.llama_vocab_is_eog(header.vocab, at))
    named = {"bos_token": header.token_bos(), "eos_token": header.token_eos()}
    generation = Generation(
        kind=kind,
        end_ids=tuple(ends),
        chat_template=metadata.get("tokenizer.chat_template"),
        special_tokens={key: header.token_get_text(at) for key, at in named.items() if at >= 0},
    )
    weights = _file_type(metadata)
    variant = "float" if weights in _FLOAT_TYPES else "int8" if weights in _INT8_TYPES else "int4"
    quantization = Quantization(recipe=f"{weights}, quantized elsewhere")
    info = BundleInfo(
        name=file.stem,
        variant=variant,
        quantization=None if variant == "float" else quantization,
        format=BACKEND.format,
        model_file=ENGINE_FOLDER,
        source=source,
        task=TASKS_BY_KIND[kind],
        generation=generation,
        text=TextSettings(max_length=context_in(metadata)),
        **tensor_specs(kind),
    )
    return seal(folder, info)


def _file_type(metadata: dict[str, str]) -> str:
    """Return llama.cpp's name for the weights, such as Q4_K_M."""
    known = {
        str(value): str(name).split("_", 3)[-1]
        for name, value in vars(import_llama_cpp()).items()
        if name.startswith(("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_"))
    }
    return known.get(metadata.get("general.file_type", ""), "an unnamed type")


def _checked_tokenizer(file: Path, header: Any, given: Path | str | None) -> Tokenizer:
    is_byte_level = header.metadata().get("tokenizer.ggml.model") == "gpt2"
    probes = (*_PROBES, *(_BYTE_LEVEL_PROBES if is_byte_level else ()))
    wanted = [header.tokenize(text.encode(), add_bos=True, special=True) for text in probes]
    for tokenizer in _tokenizers(header, given):
        if [tokenizer.encode(text).ids for text in probes] == wanted:
            return tokenizer
    if isinstance(given, Path):
        raise InputError(
            f"{given} does not give the tokens that {file.name} does.",
            "Move it away, or replace it with that of the model which the file was made from.",
        )
    raise InputError(
        f"The tokenizer in {file} could not be rebuilt.",
        f"Put beside it the {TOKENIZER_FILE} of the model that it was made from.",
    )


def _tokenizers(header: Any, given: Path | str | None) -> Iterator[Tokenizer]:
    """Yield the tokenizer in each way to split text, with the tokens that the file adds."""
    if given is None:
        return
    tokenizer = read_tokenizer(given) if isinstance(given, Path) else Tokenizer.from_str(given)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    first = [header.token_bos()] if header.add_bos_token() else []
    last = [header.token_eos()] if header.add_eos_token() else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*(f"<{at}>" for at in first), "$A", *(f"<{at}>" for at in last)],
        special_tokens=[(f"<{at}>", at) for at in {*first, *last}],
    )
    yield tokenizer
    if usual := tokenizer.pre_tokenizer:
        # SmolLM and StarCoder split off each digit first, which transformers does not read.
        digits = pre_tokenizers.Digits(individual_digits=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, usual])
        yield tokenizer
