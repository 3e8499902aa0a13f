"""One side of `generation.py` or `engine_overhead.py`, in its own process.

    python run_generation.py KIND MODEL SETTINGS_AS_JSON

The peers use none of toolkit's code. They read the files that their engine's converter wrote.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from requests_loop import Call, answer_requests

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

PREFIX, NEW_TOKENS = "translate English to German: ", 128
FORCED = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}


def with_toolkit(bundle: str, **options: Any) -> Call:
    import toolkit

    pipeline = toolkit.pipeline(model=bundle)
    kind = pipeline.bundle.info.generation.kind
    if kind == "whisper":
        return lambda paths: [own["text"] for own in pipeline(paths, language="en")]
    if kind == "encoder-decoder":
        return lambda texts: [own["translation_text"] for own in pipeline(texts)]
    options |= {**FORCED, "return_full_text": False}
    return lambda texts: [pipeline(own, **options)[0]["generated_text"] for own in texts]


def tokenizer_of(bundle: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{bundle}/tokenizer.json")


def for_each_prompt(bundle: str, generate: Any, prefix: str = "") -> Call:
    tokenizer = tokenizer_of(bundle)
    return lambda texts: [
        tokenizer.decode(generate(tokenizer.encode(prefix + own).ids)) for own in texts
    ]


def read_sound(path: str) -> np.ndarray:
    import av

    resampler = av.AudioResampler("flt", "mono", 16_000)
    with av.open(path) as file:
        frames = (own for frame in file.decode(audio=0) for own in resampler.resample(frame))
        return np.concatenate([own.to_ndarray()[0] for own in frames])


def with_faster_whisper(bundle: str, threads: int, instances: int = 1, batch: int = 1) -> Call:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(f"{bundle}/model", "cpu", cpu_threads=threads, num_workers=instances)
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    options["condition_on_previous_text"] = False
    if batch > 1:
        model, options["batch_size"] = BatchedInferencePipeline(model), batch

    def transcribe(path: str) -> str:
        return "".join(own.text for own in model.transcribe(path, **options)[0])

    pool = ThreadPoolExecutor(instances)
    return lambda paths: list(pool.map(transcribe, paths))


def with_openvino_whisper(bundle: str, threads: int) -> Call:
    from openvino_genai import WhisperPipeline

    pipeline = WhisperPipeline(f"{bundle}/model", "CPU", INFERENCE_NUM_THREADS=threads)
    return lambda paths: [
        pipeline.generate(read_sound(own).tolist(), language="<|en|>").texts[0] for own in paths
    ]


def with_ctranslate2_t5(bundle: str, threads: int, instances: int = 1, batch: int = 1) -> Call:
    from ctranslate2 import Translator

    model = Translator(f"{bundle}/model", inter_threads=instances, intra_threads=threads)
    tokenizer = tokenizer_of(bundle)

    def translate(texts: list[str]) -> list[str]:
        sources = [own.tokens for own in tokenizer.encode_batch([PREFIX + own for own in texts])]
        results = model.translate_batch(sources, beam_size=1, max_batch_size=batch)
        ids = [list(map(tokenizer.token_to_id, own.hypotheses[0])) for own in results]
        return tokenizer.decode_batch(ids)

    return translate


def with_llama_cpp_t5(bundle: str, threads: int) -> Call:
    import llama_cpp

    model = llama_cpp.Llama(
        f"{bundle}/model/model.gguf", n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def generate(ids: list[int]) -> list[int]:
        model.reset()
        model._ctx.kv_cache_clear()
        model._batch.set_batch(ids, 0, True)
        llama_cpp.llama_encode(model.ctx, model._batch.batch)
        tokens = model.generate([llama_cpp.llama_model_decoder_start_token(model.model)], temp=0)
        return list(islice(iter(tokens.__next__, model.token_eos()), 256))

    return for_each_prompt(bundle, generate, PREFIX)


def with_llama_cpp(bundle: str, threads: int, file: str = "", drafts: int = 0) -> Call:
    from llama_cpp import Llama
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    model = Llama(
        file or f"{bundle}/model/model.gguf",
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        draft_model=LlamaPromptLookupDecoding(3, drafts) if drafts else None,
        verbose=False,
    )

    def generate(ids: list[int]) -> list[int]:
        model.reset()
        return list(islice(model.generate(ids, temp=0), NEW_TOKENS))

    return for_each_prompt(bundle, generate)


def with_ctranslate2(bundle: str, threads: int) -> Call:
    from ctranslate2 import Generator

    model, tokenizer = Generator(f"{bundle}/model", intra_threads=threads), tokenizer_of(bundle)
    options = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}

    def generate(ids: list[int]) -> list[int]:
        tokens = [list(map(tokenizer.id_to_token, ids))]
        (result,) = model.generate_batch(tokens, include_prompt_in_result=False, **options)
        return result.sequences_ids[0]

    return for_each_prompt(bundle, generate)


def with_onnxruntime_genai(bundle: str, threads: int) -> Call:
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    config, options = genai.Config(f"{bundle}/model"), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = genai.Model(config)

    def generate(ids: list[int]) -> list[int]:
        parameters, length = genai.GeneratorParams(model), len(ids) + NEW_TOKENS
        parameters.set_search_options(min_length=length, max_length=length)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(ids, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)[len(ids) :].tolist()

    return for_each_prompt(bundle, generate)


def with_openvino_genai(bundle: str, threads: int) -> Call:
    from openvino import Tensor
    from openvino_genai import LLMPipeline

    pipeline = LLMPipeline(f"{bundle}/model", "CPU", INFERENCE_NUM_THREADS=threads)
    return for_each_prompt(
        bundle, lambda ids: pipeline.generate(Tensor(np.array([ids])), **FORCED).tokens[0]
    )


def with_transformers(
    checkpoint: str, threads: int, task: str, batch: int = 1, decoded: str = ""
) -> Call:
    """The torch build reads no sound files, so their samples are in the folder `decoded`."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    if task == "translation":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)

        def translate(texts: list[str]) -> list[str]:
            found, ranked = {}, sorted(texts, key=len)
            for rows in (ranked[at : at + batch] for at in range(0, len(texts), batch)):
                given = tokenizer([PREFIX + own for own in rows], padding=True, return_tensors="pt")
                ids = model.generate(**given, max_new_tokens=256, num_beams=1)
                found |= zip(
                    rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True
                )
            return [found[own] for own in texts]

        return translate
    pipeline = transformers.pipeline(task, checkpoint, dtype=torch.float32)
    if task == "text-generation":
        options = {**FORCED, "do_sample": False, "return_full_text": False}
        return lambda texts: [pipeline(own, **options)[0]["generated_text"] for own in texts]

    def transcribe(paths: list[str]) -> list[str]:
        sounds = [np.load(f"{decoded}/{Path(own).stem}.npy") for own in paths]
        # A recording of over 30 seconds can only be transcribed with timestamps.
        options = {
            "return_timestamps": max(map(len, sounds), default=0) > 30 * 16_000,
            "batch_size": batch,
        }
        asked = {"language": "en", "num_beams": 1}
        found = pipeline(sounds, generate_kwargs=asked, **options) if sounds else []
        return [own["text"] for own in found]

    return transcribe


def main(kind: str, model: str, settings: str) -> None:
    call = globals()[f"with_{kind}"](model, **json.loads(settings))
    answer_requests(call, call)


if __name__ == "__main__":
    main(*sys.argv[1:])
