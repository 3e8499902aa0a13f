"""llama.cpp, for GGUF files of language models and of T5."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.backends.engines.interface import Decoding, OnToken, TextEngine, answer_from, room_for
from toolkit.builds.catalog import Build, Compiled
from toolkit.hardware import Machine

GGUF_FILE = "model.gguf"

_PACKAGE = "llama-cpp-python==0.3.38"
# Each of its options for x86, and the CPU flags that it needs.
_X86_OPTIONS = {
    "GGML_SSE42": ("sse4_2",),
    "GGML_AVX": ("avx",),
    "GGML_AVX2": ("avx2",),
    "GGML_FMA": ("fma",),
    "GGML_F16C": ("f16c",),
    "GGML_BMI2": ("bmi2",),
    "GGML_AVX_VNNI": ("avx_vnni",),
    "GGML_AVX512": ("avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw"),
    "GGML_AVX512_VNNI": ("avx512_vnni",),
    "GGML_AVX512_BF16": ("avx512_bf16",),
}
# The flags of Arm CPUs, and the compiler's names for them.
_ARM_EXTENSIONS = {"asimddp": "dotprod", "asimdhp": "fp16", "i8mm": "i8mm"}
# A draft is what followed the last tokens, up to this many, where they came before.
_NGRAM_SIZE = 3
_BATCH_TOKENS = 512


def import_llama_cpp() -> Any:
    return import_module("llama_cpp")


def read_header(file: Path) -> Any:
    """Return a model that has its vocabulary and its metadata, but no weights."""
    internals, parameters = import_module("llama_cpp._internals"), _model_parameters()
    return internals.LlamaModel(path_model=str(file), params=parameters, verbose=False)


def _model_parameters() -> Any:
    import_module("llama_cpp._logger").set_verbose(False)
    parameters = import_llama_cpp().llama_model_default_params()
    parameters.vocab_only = True
    return parameters


def context_in(metadata: dict[str, str]) -> int:
    return int(metadata[f"{metadata['general.architecture']}.context_length"])


class _Session(TextEngine):
    has_batches = False

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._library, self._settings = import_llama_cpp(), settings
        self._file = folder / GGUF_FILE
        header = read_header(self._file)
        metadata = header.metadata()
        self._has_encoder = self._library.llama_model_has_encoder(header.model)
        self._is_float32 = metadata.get("general.file_type") == "0"
        self._context = context_in(metadata)
        header.close()
        # A batch of at most this many tokens gives the logits at each of them.
        self._scored_tokens = 1
        self._llama = self._load(room_for(1, self._context))

    def _load(self, room: int) -> Any:
        cache = self._library.GGML_TYPE_F32 if self._is_float32 else self._library.GGML_TYPE_F16
        # An encoder reads its whole input in one batch.
        batch = room if self._has_encoder else _BATCH_TOKENS
        llama = self._library.Llama(
            str(self._file),
            n_ctx=room,
            n_batch=batch,
            n_ubatch=batch,
            n_threads=self._settings.threads,
            # Reading a prompt is limited by the cores, and not by the memory as decoding is.
            n_threads_batch=max(self._settings.threads, self._settings.cores),
            flash_attn=not (self._is_float32 or self._has_encoder),
            type_k=cache,
            type_v=cache,
            last_n_tokens_size=room,
            verbose=False,
        )
        # The library's own way to the logits of a draft keeps those of the whole context.
        set_batch = llama._batch.set_batch
        llama._batch.set_batch = lambda batch, n_past, logits_all: set_batch(
            batch, n_past, logits_all or len(batch) <= self._scored_tokens
        )
        return llama

    def _with_room(self, tokens: int) -> Any:
        """Return the model with a KV cache for so many tokens. All of a context may not fit."""
        if tokens > self._llama.n_ctx():
            self._llama.close()
            self._llama = self._load(max(room_for(tokens, self._context), tokens))
        return self._llama

    def _encode(self, prompt: Sequence[int]) -> int:
        """Run the encoder, and return the token that the decoder starts from."""
        llama = self._llama
        llama.reset()
        llama._ctx.kv_cache_clear()
        llama._batch.set_batch(prompt, 0, True)
        if code := self._library.llama_encode(llama.ctx, llama._batch.batch):
            raise RuntimeError(f"llama_encode returned {code}")
        return int(self._library.llama_model_decoder_start_token(llama.model))

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        rows = inputs["input_ids"].tolist()
        if not self._has_encoder:
            return {"logits": np.stack([self._logits(row) for row in rows])}
        found = []
        for row, labels in zip(rows, inputs["labels"].tolist(), strict=True):
            self._with_room(max(len(row), len(labels)))
            logits = self._logits([self._encode(row), *labels[:-1]])
            found.append(logits[range(len(labels)), labels] - np.logaddexp.reduce(logits, axis=1))
        return {"log_probs": np.stack(found)}

    def _logits(self, tokens: list[int]) -> NDArray[np.float32]:
        llama = self._with_room(len(tokens))
        llama.reset()
        self._scored_tokens = llama.n_batch
        logits = np.empty((len(tokens), llama.n_vocab()), np.float32)
        for start in range(0, len(tokens), llama.n_batch):
            llama.eval(tokens[start : start + llama.n_batch])
            rows = logits[start : start + llama.n_batch]
            rows[:] = np.ctypeslib.as_array(llama._ctx.get_logits(), rows.shape)
        return logits

    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        decoding.refuse("llama.cpp", "num_beams", "no_repeat_ngram_size", "first_id")
        return [
            answer_from(self._tokens_after(prompt, decoding), decoding, on_token, index)
            for index, prompt in enumerate(prompts)
        ]

    def _tokens_after(self, prompt: Sequence[int], decoding: Decoding) -> Iterator[int]:
        new = decoding.max_new_tokens
        llama = self._with_room(max(len(prompt), new) if self._has_encoder else len(prompt) + new)
        if self._has_encoder:
            prompt = [self._encode(prompt)]
        elif not self._settings.reuses_prefixes or decoding.seed is not None:
            llama.reset()
        # A recurrent state cannot take back a draft that was wrong.
        drafts = 0 if llama._is_recurrent or llama._is_hybrid else decoding.lookup_tokens
        lookup = import_module("llama_cpp.llama_speculative").LlamaPromptLookupDecoding
        llama.draft_model = lookup(_NGRAM_SIZE, drafts) if drafts else None
        self._scored_tokens = 1 + drafts
        llama.set_seed(self._library.LLAMA_DEFAULT_SEED if decoding.seed is None else decoding.seed)
        given = 0

        def without_end(_: object, logits: NDArray[np.float32]) -> NDArray[np.float32]:
            if given < decoding.min_new_tokens:
                logits[list(decoding.end_ids)] = -np.inf
            return logits

        for token in llama.generate(
            prompt,
            temp=decoding.temperature,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            min_p=0.0,
            repeat_penalty=decoding.repetition_penalty,
            logits_processor=[without_end] if decoding.min_new_tokens else None,
        ):
            given += 1
            yield token


def _cmake_options(cpu: Machine) -> dict[str, str]:
    unwanted = ("LLAVA_BUILD", "GGML_NATIVE", "GGML_METAL", "GGML_BLAS", "LLAMA_OPENSSL")
    options = dict.fromkeys(unwanted, "OFF")
    if cpu.arch == "x86_64":
        has = {name: all(own in cpu for own in flags) for name, flags in _X86_OPTIONS.items()}
        return options | {name: "ON" if own else "OFF" for name, own in has.items()}
    extensions = [name for flag, name in _ARM_EXTENSIONS.items() if flag in cpu]
    arch = "+".join(["armv8.2-a", *extensions]) if extensions else "armv8-a"
    return options | {"GGML_CPU_ARM_ARCH": arch}


BACKEND = Backend(
    name="llama.cpp",
    build=Build(
        name="llama.cpp",
        packages=(_PACKAGE,),
        purpose=lambda _: "Runs GGUF files, language models and T5. It is compiled for the CPU.",
        tools=("sentencepiece>=0.2",),
        is_on_demand=True,
        needs_libgomp=True,
        compiled=Compiled(
            _PACKAGE,
            _cmake_options,
            cpu_flags=(
                *(own for flags in _X86_OPTIONS.values() for own in flags),
                *_ARM_EXTENSIONS,
            ),
            # The package turns on this library, which it never loads and which is slow to compile.
            cmake_includes={"llama.cpp": "set(LLAMA_BUILD_COMMON OFF)\n"},
            tools=tuple(
                f"vendor/llama.cpp/{own}"
                for own in ("convert_hf_to_gguf.py", "conversion", "gguf-py")
            ),
        ),
    ),
    format="gguf",
    variants=("float", "int8", "int4"),
    open=_Session,
    import_runtime=import_llama_cpp,
    generates=("decoder", "encoder-decoder"),
    has_prompt_lookup=True,
)
