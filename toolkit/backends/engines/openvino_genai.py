"""OpenVINO GenAI, for language models and Whisper."""

import json
import secrets
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Session, Settings, Tensors
from toolkit.backends.engines.interface import Decoding, OnToken, TextEngine
from toolkit.backends.openvino import import_openvino
from toolkit.builds.catalog import Build

DECODER_FILE, ENCODER_FILE = "openvino_model.xml", "openvino_encoder_model.xml"
# The converter writes this beside a quantized model.
QUANTIZED_FILE = "openvino_config.json"

# A draft is what followed the last tokens, up to this many, where they came before.
_NGRAM_SIZE = 3


def import_genai() -> Any:
    import_openvino()
    return import_module("openvino_genai")


def properties_for(folder: Path, threads: int) -> dict[str, Any]:
    """Return the settings of the CPU plugin. A quantized model uses bf16 where the CPU has it."""
    usual = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    if (folder / QUANTIZED_FILE).is_file():
        # The default cache of 8 bits would lose accuracy that scoring a whole text does not show.
        return usual | {"KV_CACHE_PRECISION": "f16"}
    return usual | {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


class _DecoderSession(TextEngine):
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._genai, self._folder, self._settings = import_genai(), folder, settings
        self._properties, self._numbers = properties_for(folder, settings.threads), count()
        # A pipeline either drafts or does not, so the one that was last needed is kept.
        self._pipelines: dict[bool, Any] = {}
        self._width = json.loads((folder / "config.json").read_bytes()).get("vocab_size", 1 << 30)

    @cached_property
    def _scorer(self) -> Any:
        """The pipeline gives no logits, so its graph is also run by itself."""
        core, file = import_openvino().Core(), self._folder / DECODER_FILE
        return core.compile_model(file, "CPU", self._properties).create_infer_request()

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        ids = inputs["input_ids"]
        given = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.ones_like(ids).cumsum(axis=1) - 1,
            "beam_idx": np.arange(len(ids), dtype=np.int32),
        }
        self._scorer.reset_state()
        names = (port.any_name for port in self._scorer.model_inputs)
        return {"logits": self._scorer.infer({name: given[name] for name in names})["logits"]}

    def _pipeline(self, drafts: bool) -> Any:
        if drafts not in self._pipelines:
            self._pipelines.clear()
            vars(self).pop("_scorer", None)
            scheduler = self._genai.SchedulerConfig()
            scheduler.enable_prefix_caching = self._settings.reuses_prefixes
            properties = self._properties | ({"prompt_lookup": True} if drafts else {})
            self._pipelines[drafts] = self._genai.ContinuousBatchingPipeline(
                self._folder, scheduler, "CPU", properties
            )
        return self._pipelines[drafts]

    def _config(self, decoding: Decoding) -> Any:
        config = self._genai.GenerationConfig(
            max_new_tokens=decoding.max_new_tokens,
            min_new_tokens=decoding.min_new_tokens,
            stop_token_ids=set(decoding.end_ids),
            repetition_penalty=decoding.repetition_penalty,
        )
        if decoding.temperature:
            config.do_sample, config.temperature = True, decoding.temperature
            config.top_p, config.top_k = decoding.top_p, decoding.top_k or self._width
            config.rng_seed = secrets.randbits(31) if decoding.seed is None else decoding.seed
        if decoding.lookup_tokens:
            config.num_assistant_tokens, config.max_ngram_size = decoding.lookup_tokens, _NGRAM_SIZE
        return config

    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        decoding.refuse("openvino-genai", "num_beams", "no_repeat_ngram_size")
        pipeline, tensor = self._pipeline(decoding.lookup_tokens > 0), import_openvino().Tensor
        running = {
            index: pipeline.add_request(
                next(self._numbers), tensor(np.array([prompt], np.int64)), self._config(decoding)
            )
            for index, prompt in enumerate(prompts)
        }
        answers: list[list[int]] = [[] for _ in prompts]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for index, request in list(running.items()):
                for token in _new_tokens(request):
                    if token not in decoding.end_ids:
                        answers[index].append(token)
                        if not (on_token and on_token(index, token)):
                            continue
                    running.pop(index).stop()
                    break
        return answers


def _new_tokens(request: Any) -> list[int]:
    tokens: list[int] = []
    while request.can_read():
        tokens += (token for own in request.read().values() for token in own.generated_ids)
    return tokens


def _open(folder: Path, settings: Settings) -> Session:
    if (folder / ENCODER_FILE).is_file():
        from toolkit.backends.engines.openvino_whisper import WhisperSession

        return WhisperSession(folder, settings)
    return _DecoderSession(folder, settings)


BACKEND = Backend(
    name="openvino-genai",
    build=Build(
        name="openvino-genai",
        packages=("openvino-genai==2026.4.1.0", "jinja2>=3.1"),
        purpose=lambda _: "Runs Whisper and language models, in int4 too.",
        # Its converter takes no later transformers. An image gets av only if it holds Whisper.
        tools=("transformers==5.15.1", "nncf==3.4.0", "requests>=2.33", "av>=14"),
        pythons=">=3.11,<3.15",
        is_on_demand=True,
    ),
    format="openvino-genai",
    variants=("float", "int8", "int4"),
    open=_open,
    import_runtime=import_genai,
    generates=("decoder", "whisper"),
    has_prompt_lookup=True,
)
