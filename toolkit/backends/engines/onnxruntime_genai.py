"""ONNX Runtime GenAI, for language models."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.backends import Backend, Settings, Tensors
from toolkit.backends.engines.interface import Decoding, OnToken
from toolkit.builds.catalog import Build
from toolkit.errors import Unsupported

CONFIG_FILE = "genai_config.json"


def _import_genai() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    genai = import_module("onnxruntime_genai")
    genai.disable_telemetry_events()
    return genai


class _Session:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._genai = _import_genai()
        config = self._genai.Config(str(folder))
        options = {"intra_op_num_threads": settings.threads, "inter_op_num_threads": 1}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._model = self._genai.Model(config)
        self._width = json.loads((folder / CONFIG_FILE).read_bytes())["model"]["vocab_size"]

    def _prompted(self, prompt: Sequence[int], **search: Any) -> Any:
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(**search)
        generator = self._genai.Generator(self._model, parameters)
        generator.append_tokens(np.array(prompt, np.int32))
        return generator

    def infer(self, inputs: Tensors) -> dict[str, NDArray[Any]]:
        rows = (self._prompted(row, max_length=len(row)) for row in inputs["input_ids"].tolist())
        return {"logits": np.concatenate([own.get_output("logits") for own in rows])}

    def generate(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding, on_token: OnToken | None
    ) -> list[list[int]]:
        for name, usual in (("num_beams", 1), ("no_repeat_ngram_size", 0)):
            if getattr(decoding, name) != usual:
                raise Unsupported(
                    f"onnxruntime-genai does not take {name}.", "Use --backend ctranslate2."
                )
        return [
            self._answer(prompt, decoding, on_token and partial(on_token, index))
            for index, prompt in enumerate(prompts)
        ]

    def _answer(
        self, prompt: Sequence[int], decoding: Decoding, on_token: Callable[[int], bool] | None
    ) -> list[int]:
        generator = self._prompted(
            prompt,
            max_length=len(prompt) + decoding.max_new_tokens,
            min_length=len(prompt) + decoding.min_new_tokens,
            do_sample=decoding.temperature > 0,
            temperature=decoding.temperature or 1.0,
            top_k=decoding.top_k or self._width,
            top_p=decoding.top_p,
            repetition_penalty=decoding.repetition_penalty,
            random_seed=-1 if decoding.seed is None else decoding.seed,
        )
        tokens: list[int] = []
        while not generator.is_done():
            generator.generate_next_token()
            if (token := int(generator.get_next_tokens()[0])) in decoding.end_ids:
                break
            tokens.append(token)
            if on_token and on_token(token):
                break
        return tokens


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
)
