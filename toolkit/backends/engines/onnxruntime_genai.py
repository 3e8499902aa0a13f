"""ONNX Runtime GenAI, for language models."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.backends.engines.interface import (
    Decoding,
    OnToken,
    TextEngine,
    answer_from,
    room_for,
    shared_length,
)
from toolkit.builds.catalog import Build

CONFIG_FILE = "genai_config.json"

# A draft is what followed the last three tokens where they came before. Fewer match by chance.
_NGRAM_SIZE = 4


def _import_genai() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    genai = import_module("onnxruntime_genai")
    genai.disable_telemetry_events()
    return genai


@dataclass(frozen=True)
class _Kept:
    """The generator of the last answer, whose KV cache may serve the next prompt."""

    generator: Any
    # The options and the length, which a generator cannot change.
    options: object
    room: int


class _Session(TextEngine):
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._genai, self._reuses_prefixes = _import_genai(), settings.reuses_prefixes
        config = self._genai.Config(str(folder))
        options = {"intra_op_num_threads": settings.threads, "inter_op_num_threads": 1}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._model = self._genai.Model(config)
        self._facts = json.loads((folder / CONFIG_FILE).read_bytes())["model"]
        self._kept: _Kept | None = None

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        rows = (self._prompted([row], max_length=len(row)) for row in inputs["input_ids"].tolist())
        return {"logits": np.concatenate([own.get_output("logits") for own in rows])}

    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        if decoding.num_beams > 1:
            return [self._best_beam(prompt, decoding) for prompt in prompts]
        # The engine finds where a row of a batch ends by its padding token, and it would count the
        # padding among the tokens that a penalty applies to.
        is_plain = decoding.repetition_penalty == 1 and not decoding.no_repeat_ngram_size
        is_aligned = len(set(map(len, prompts))) == 1
        has_padding = any(self._facts["pad_token_id"] in own for own in prompts)
        if len(prompts) > 1 and (is_aligned or is_plain) and not has_padding:
            return self._batch(prompts, decoding, on_token)
        return [
            answer_from(_tokens_of(self._resumed(prompt, decoding)), decoding, on_token, index)
            for index, prompt in enumerate(prompts)
        ]

    def _search(self, decoding: Decoding, length: int) -> dict[str, Any]:
        return {
            "min_length": decoding.min_new_tokens and length + decoding.min_new_tokens,
            "do_sample": decoding.temperature > 0,
            "temperature": decoding.temperature or 1.0,
            "top_k": decoding.top_k or self._facts["vocab_size"],
            "top_p": decoding.top_p,
            "repetition_penalty": decoding.repetition_penalty,
            "no_repeat_ngram_size": decoding.no_repeat_ngram_size,
            "random_seed": -1 if decoding.seed is None else decoding.seed,
        }

    def _prompted(self, rows: Sequence[Sequence[int]], drafts: int = 0, **search: Any) -> Any:
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(batch_size=len(rows), **search)
        if drafts:
            parameters.set_speculative_options(
                ngram_size=_NGRAM_SIZE, max_draft_tokens=drafts, ngram_chained_lookup=True
            )
        generator = self._genai.Generator(self._model, parameters)
        generator.append_tokens(np.array(rows, np.int32))
        return generator

    def _resumed(self, prompt: Sequence[int], decoding: Decoding) -> Any:
        """Return a generator that has read the prompt, with what it can keep of the last one."""
        search, needed = self._search(decoding, len(prompt)), len(prompt) + decoding.max_new_tokens
        drafts = 0 if decoding.no_repeat_ngram_size else decoding.lookup_tokens
        kept, self._kept = self._kept, None
        if kept and kept.options == (search, drafts) and kept.room >= needed:
            # The last token that it gave has not been read yet, and the prompt's must be read now.
            known = kept.generator.get_sequence(0)[:-1].tolist()
            if shared := shared_length([known, prompt[:-1]]):
                kept.generator.rewind_to(shared)
                kept.generator.append_tokens(np.array(prompt[shared:], np.int32))
                self._kept = kept
                return kept.generator
        del kept
        # A seed gives the same answer again only from a new generator.
        is_kept = self._reuses_prefixes and decoding.seed is None and self._can_rewind
        room = room_for(needed, self._facts["context_length"]) if is_kept else needed
        generator = self._prompted([prompt], drafts, max_length=room, **search)
        self._kept = _Kept(generator, (search, drafts), room) if is_kept else None
        return generator

    @property
    def _can_rewind(self) -> bool:
        """A recurrent state or a sliding window does not hold the earlier tokens."""
        return self._facts["type"] in BACKEND.is_default_for

    def _batch(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        length, padding = max(map(len, prompts)), self._facts["pad_token_id"]
        rows = [[*own, *[padding] * (length - len(own))] for own in prompts]
        search = self._search(decoding, length)
        generator = self._prompted(rows, max_length=length + decoding.max_new_tokens, **search)
        answers: list[list[int]] = [[] for _ in prompts]
        running = set(range(len(prompts)))
        while running and not generator.is_done():
            generator.generate_next_token()
            for index, token in enumerate(generator.get_next_tokens().tolist()):
                if index in running and token not in decoding.end_ids:
                    answers[index].append(token)
                    if not (on_token and on_token(index, token)):
                        continue
                running.discard(index)
        return answers

    def _best_beam(self, prompt: Sequence[int], decoding: Decoding) -> list[int]:
        generator = self._prompted(
            [prompt],
            max_length=len(prompt) + decoding.max_new_tokens,
            num_beams=decoding.num_beams,
            length_penalty=decoding.length_penalty,
            past_present_share_buffer=False,
            **self._search(decoding, len(prompt)),
        )
        while not generator.is_done():
            generator.generate_next_token()
        return answer_from(generator.get_sequence(0)[len(prompt) :].tolist(), decoding, None, 0)


def _tokens_of(generator: Any) -> Iterator[int]:
    while not generator.is_done():
        generator.generate_next_token()
        yield int(generator.get_next_tokens()[0])


BACKEND = Backend(
    name="onnxruntime-genai",
    build=Build(
        name="onnxruntime-genai",
        packages=("onnxruntime-genai==0.18.0", "jinja2>=3.1"),
        purpose=lambda _: "Runs language models, in int4 too.",
        pythons=">=3.11,<3.15",
        is_on_demand=True,
    ),
    format="onnxruntime-genai",
    variants=("float", "int8", "int4"),
    open=_Session,
    import_runtime=_import_genai,
    generates=("decoder",),
    is_default_for=("llama", "qwen2", "qwen3"),
    has_prompt_lookup=True,
)
