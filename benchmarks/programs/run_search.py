"""One side of `search.py`, in its own process. Only toolkit's side uses toolkit's code.

    python run_search.py SPEC

SPEC is JSON with the `library`, the `model`, the `file` in it, `threads` and whether it `reranks`.
Each line on standard input is JSON with a `batch` size, some `calls`, and a file to `save` their
results in. A call is a list of texts, which for a reranker starts with the query. The answer is a
line with the seconds of each call.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from timing import wait_until_idle

# Telemetry must be off before any peer is imported.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
os.environ |= {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}
sys.modules["openvino_telemetry"] = None

Run = Callable[[list[str], int], Any]


def with_toolkit(model: str, file: str, threads: int, reranks: bool) -> Run:
    from toolkit import pipeline

    if reranks:
        rerank = pipeline(model=model)

        def scores(texts: list[str], _: int) -> list[float]:
            found = sorted(rerank.rank(texts[0], texts[1:]), key=lambda own: own["corpus_id"])
            return [own["score"] for own in found]

        return scores
    embed = pipeline(model=model, pooling=True, prompt="", return_tensors=True)
    return lambda texts, _: embed(texts)


def with_sentence_transformers(model: str, file: str, threads: int, reranks: bool) -> Run:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(threads)
    options = {"backend": file.partition("/")[0], "model_kwargs": {"file_name": file}}
    if not reranks:
        embedder = SentenceTransformer(model, device="cpu", **(options if file else {}))
        return lambda texts, batch: embedder.encode(texts, batch_size=batch)
    reranker = CrossEncoder(model, device="cpu", **(options if file else {}))
    return lambda texts, batch: reranker.predict(
        [(texts[0], own) for own in texts[1:]], batch_size=batch
    )


def with_fastembed(model: str, file: str, threads: int, reranks: bool) -> Run:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    source, options = ModelSource(hf="own/own"), {"threads": threads, "specific_model_path": model}
    if reranks:
        TextCrossEncoder.add_custom_model("own", source, file)
        reranker = TextCrossEncoder("own", **options)
        return lambda texts, batch: list(reranker.rerank(texts[0], texts[1:], batch_size=batch))
    width = json.loads(Path(model, "config.json").read_text())["hidden_size"]
    TextEmbedding.add_custom_model("own", PoolingType.MEAN, True, source, width, file)
    embedder = TextEmbedding("own", **options)
    return lambda texts, batch: list(embedder.embed(texts, batch_size=batch))


def with_infinity(model: str, file: str, threads: int, reranks: bool) -> Run:
    """Infinity chooses the int8 file itself, and its batch size is fixed when it starts."""
    # It finds a local file only by a relative path, and caches what it optimizes by that path.
    os.chdir(model)
    os.environ |= dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "INFINITY_HOME"), f"{model}-infinity")
    from infinity_emb import AsyncEmbeddingEngine, EngineArgs

    loop, engines = asyncio.new_event_loop(), {}

    async def answer(texts: list[str], batch: int) -> Any:
        if batch not in engines:
            options = {"engine": "optimum", "device": "cpu", "model_warmup": False}
            chosen = EngineArgs(model_name_or_path=".", batch_size=batch, **options)
            engines[batch] = AsyncEmbeddingEngine.from_args(chosen)
            await engines[batch].astart()
        if not reranks:
            return (await engines[batch].embed(texts))[0]
        found, _ = await engines[batch].rerank(query=texts[0], docs=texts[1:], raw_scores=True)
        return [own.relevance_score for own in sorted(found, key=lambda own: own.index)]

    return lambda texts, batch: loop.run_until_complete(answer(texts, batch))


def main(spec: dict[str, Any]) -> None:
    # Some libraries print on standard output.
    answers, sys.stdout = sys.stdout, sys.stderr
    run = globals()[f"with_{spec.pop('library').replace('-', '_')}"](**spec)
    for request in map(json.loads, sys.stdin):
        seconds, results = [], []
        for texts in request["calls"]:
            began = time.perf_counter()
            results.append(run(texts, request["batch"]))
            seconds.append(time.perf_counter() - began)
        if request["save"]:
            np.save(request["save"], np.concatenate(results))
        wait_until_idle()
        print(json.dumps(seconds), file=answers, flush=True)
    # Infinity's threads would keep the process alive.
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
