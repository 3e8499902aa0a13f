"""CTranslate2, for language models, encoder-decoder models and Whisper."""

import json
import os
import struct
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Session, Settings, Tensors
from toolkit.backends.engines.interface import Decoding, OnToken, TextEngine
from toolkit.builds.catalog import Build
from toolkit.bundle.generation import ModelKind
from toolkit.errors import Unsupported

WEIGHTS_FILE, SHORTLIST_FILE = "model.bin", "vmap.txt"

_KINDS: dict[bytes, ModelKind] = {
    b"TransformerDecoderSpec": "decoder",
    b"TransformerSpec": "encoder-decoder",
    b"WhisperSpec": "whisper",
}


def kind_in(folder: Path) -> ModelKind | None:
    """Return the kind of model in a CTranslate2 folder, or None if it is no such folder."""
    if not (folder / WEIGHTS_FILE).is_file():
        return None
    with (folder / WEIGHTS_FILE).open("rb") as stream:
        # The file's version, the length of its specification's name, and that name.
        _, _, name = struct.unpack("<IH64s", stream.read(70).ljust(70, b"\0"))
    return _KINDS.get(name.partition(b"\0")[0])


def _import_ctranslate2() -> Any:
    return import_module("ctranslate2")


def read_vocabulary(folder: Path) -> list[str]:
    """Return the tokens by their ids. The engine takes tokens as texts."""
    for name in ("vocabulary", "shared_vocabulary"):
        if (file := folder / f"{name}.json").is_file():
            return list(json.loads(file.read_bytes()))
        if (file := folder / f"{name}.txt").is_file():
            return file.read_bytes().decode().removesuffix("\n").split("\n")
    raise Unsupported(
        "The model has no vocabulary that its encoder and its decoder share.",
        "Give the Hugging Face checkpoint that it was made from.",
    )


class _TextSession(TextEngine):
    model_class: ClassVar[str]

    def __init__(self, folder: Path, settings: Settings, workers: int = 1) -> None:
        self._folder, self._tokens = folder, read_vocabulary(folder)
        self.parallel_calls = settings.cores
        self.model = getattr(_import_ctranslate2(), self.model_class)(
            str(folder), intra_threads=settings.threads, inter_threads=workers
        )

    @cached_property
    def _on_each_core(self) -> Self:
        return type(self)(self._folder, Settings(1), self.parallel_calls)

    def side_by_side(self) -> Self:
        return self._on_each_core

    def _spelled(self, rows: Any) -> list[list[str]]:
        return [[self._tokens[token] for token in row] for row in rows]

    def _options(self, decoding: Decoding, on_token: OnToken | None) -> dict[str, Any]:
        """Return the options that both kinds of model take, having applied the seed."""
        if decoding.temperature and decoding.seed is not None:
            _import_ctranslate2().set_random_seed(decoding.seed)

        def callback(step: Any) -> bool:
            assert on_token
            return step.token_id in decoding.end_ids or on_token(step.batch_id, step.token_id)

        return {
            "beam_size": decoding.num_beams,
            "length_penalty": decoding.length_penalty,
            "repetition_penalty": decoding.repetition_penalty,
            "no_repeat_ngram_size": decoding.no_repeat_ngram_size,
            "sampling_topk": decoding.top_k if decoding.temperature else 1,
            "sampling_topp": decoding.top_p if decoding.temperature else 1,
            "sampling_temperature": decoding.temperature or 1,
            "end_token": list(decoding.end_ids) or None,
            "callback": callback if on_token else None,
        }


class _DecoderSession(_TextSession):
    model_class = "Generator"

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        return {"logits": np.array(self.model.forward_batch(self._spelled(inputs["input_ids"])))}

    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        options = self._options(decoding, on_token)
        results = self.model.generate_batch(
            self._spelled(prompts),
            max_length=decoding.max_new_tokens,
            min_length=decoding.min_new_tokens,
            include_prompt_in_result=False,
            **options,
        )
        return [result.sequences_ids[0] for result in results]


class _EncoderDecoderSession(_TextSession):
    model_class = "Translator"

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self._tokens)}

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        sources, labels = (self._spelled(inputs[name]) for name in ("input_ids", "labels"))
        results = self.model.score_batch(sources, labels, max_input_length=0)
        # The engine also scores an end token, which it adds.
        return {"log_probs": np.array([own.log_probs[:-1] for own in results], np.float32)}

    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        first, options = decoding.first_id, self._options(decoding, on_token)
        results = self.model.translate_batch(
            self._spelled(prompts),
            None if first is None else self._spelled([[first]] * len(prompts)),
            max_input_length=0,
            max_decoding_length=decoding.max_new_tokens,
            min_decoding_length=decoding.min_new_tokens,
            use_vmap=decoding.uses_shortlist,
            **options,
        )
        return [[self._ids[token] for token in result.hypotheses[0]] for result in results]


def _open(folder: Path, settings: Settings) -> Session:
    if (kind := kind_in(folder)) == "whisper":
        from toolkit.backends.engines.ctranslate2_whisper import WhisperSession

        # faster-whisper detects speech with ONNX Runtime.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        return WhisperSession(folder, settings)
    return (_DecoderSession if kind == "decoder" else _EncoderDecoderSession)(folder, settings)


BACKEND = Backend(
    name="ctranslate2",
    build=Build(
        name="ctranslate2",
        packages=("ctranslate2==4.9.5", "faster-whisper==1.2.1", "jinja2>=3.1"),
        purpose=lambda _: "Runs Whisper, translation models and language models.",
        pythons=">=3.11,<3.15",
        is_on_demand=True,
    ),
    format="ctranslate2",
    variants=("float", "int8"),
    open=_open,
    import_runtime=_import_ctranslate2,
    generates=("decoder", "encoder-decoder", "whisper"),
)
