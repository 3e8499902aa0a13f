"""Embeddings and reranking, in the forms of OpenAI, Text Embeddings Inference, Cohere and Jina."""

import asyncio
import base64
import uuid
from collections.abc import Sequence
from typing import Any

from toolkit import __version__
from toolkit.backends.early_answers import gives_probabilities
from toolkit.bundle import Pooling
from toolkit.data.tables import in_chunks
from toolkit.errors import InputError, suggest
from toolkit.protocol.bodies import Document
from toolkit.serving.api.model_choice import model_for, unsuited
from toolkit.serving.api.predictions import MAX_INSTANCES
from toolkit.serving.api.search_requests import (
    CohereRerank,
    EmbeddingRequest,
    OpenAiEmbeddings,
    SearchRequest,
    TeiEmbed,
    TeiRerank,
)
from toolkit.serving.catalog import Catalog
from toolkit.serving.served_model import ServedModel
from toolkit.tasks import Prediction

_EMBEDDING, _RERANKING = "feature-extraction", "reranking"
_KINDS = _EMBEDDING, _RERANKING
# A long request is run in pieces of so many inputs. The workers then share it, other requests get
# their turn, and no piece outlasts a worker's timeout.
_PIECE = 128
_OPENAI_ERRORS = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


async def openai_embeddings(catalog: Catalog, body: bytes, named: str | None) -> Document:
    request = OpenAiEmbeddings.of(body)
    model = model_for(catalog, request.model or named, _EMBEDDING)
    found = await _embed(model, request, request.input)
    vectors = [own["embedding"] for own in found]
    if request.encoding_format == "base64":
        vectors = [base64.b64encode(own.astype("<f4").tobytes()).decode() for own in vectors]
    tokens = sum(own["tokens"] for own in found)
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)
        ],
        "model": model.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def openai_model(model: ServedModel) -> Document:
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "toolkit"}


def openai_error(text: str, status: int) -> Document:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = _OPENAI_ERRORS.get(status)
    return {"error": {"message": text, "type": kind, "param": None, "code": code}}


async def tei_embed(catalog: Catalog, body: bytes, named: str | None) -> list[Any]:
    request = TeiEmbed.of(body)
    model = model_for(catalog, request.model or named, _EMBEDDING)
    return [own["embedding"] for own in await _embed(model, request, request.inputs)]


async def tei_rerank(catalog: Catalog, body: bytes, named: str | None) -> list[Document]:
    request = TeiRerank.of(body)
    model = model_for(catalog, request.model or named, _RERANKING)
    options = {"function_to_apply": "none" if request.raw_scores else _to_probability(model)}
    found = await _rerank(model, request.texts, options | {"query": request.query}, request)
    return [
        {"index": index, "score": found[index]["score"]}
        | ({"text": request.texts[index]} if request.return_text else {})
        for index in _best_first(found)
    ]


def tei_info(catalog: Catalog, named: str | None) -> Document:
    suitable = (own.name for own in catalog if any(map(own.task.can_do, _KINDS)))
    model = catalog.find(named) if named else None
    model = model or model_for(catalog, None, *_KINDS, default=next(suitable, None))
    info, pooling = model.info, model.info.pooling or Pooling()
    if model.task.can_do(_EMBEDDING):
        kind: Document = {"embedding": {"pooling": pooling.modes[0].replace("last", "last_")}}
    elif model.task.can_do(_RERANKING):
        kind = {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
    else:
        raise unsuited(model, _KINDS)
    return {
        "model_id": model.name,
        "model_sha": info.source.revision,
        "model_dtype": {"float": "float32"}.get(info.variant, info.variant),
        "model_type": kind,
        "max_input_length": min(filter(None, [info.max_length, pooling.max_length])),
        "max_client_batch_size": MAX_INSTANCES,
        "max_concurrent_requests": model.plan.sizing.max_queue,
        "auto_truncate": True,
        "version": __version__,
    }


def tei_error(text: str, status: int) -> Document:
    kind = {429: "Overloaded", 503: "Unhealthy"}.get(status)
    return {"error": text, "error_type": kind or ("Validation" if status < 500 else "Backend")}


async def cohere_rerank(catalog: Catalog, body: bytes, named: str | None) -> Document:
    request = CohereRerank.of(body)
    model = model_for(catalog, request.model or named, _RERANKING)
    options = {
        "query": request.query,
        "function_to_apply": _to_probability(model),
        "max_document_tokens": request.max_tokens_per_doc,
        "min_rescored": request.top_n,
    }
    found, results = await _rerank(model, request.texts(), options, request), []
    for index in _best_first(found)[: request.top_n]:
        result: Document = {"index": index, "relevance_score": found[index]["score"]}
        if request.return_documents:
            given = request.documents[index]
            result["document"] = {"text": given} if isinstance(given, str) else given
        results.append(result)
    usage = {"total_tokens": sum(own["tokens"] for own in found)}
    return {"id": str(uuid.uuid4()), "model": model.name, "results": results, "usage": usage}


def cohere_error(text: str, status: int) -> Document:
    # Jina's clients read `detail`.
    return {"message": text, "detail": text, "error": text}


async def _embed(
    model: ServedModel, request: EmbeddingRequest, inputs: Sequence[Any]
) -> list[Prediction]:
    pooling, normalize = model.info.pooling or Pooling(), request.normalize
    if (name := request.prompt_name) is not None and name not in pooling.named_prompts:
        raise InputError(
            f"{model.name} has no prompt named {name[:100]!r}.",
            suggest(name[:100], pooling.named_prompts),
        )
    # Both APIs normalize a shortened vector again.
    if normalize is None and request.dimensions and pooling.normalize:
        normalize = True
    options = {"prompt": name, "normalize": normalize, "dimensions": request.dimensions}
    return await _run(model, _EMBEDDING, inputs, {"pooling": True, **options}, request)


async def _rerank(
    model: ServedModel, documents: Sequence[str], options: Document, request: SearchRequest
) -> list[Prediction]:
    # Only a cascade needs to see one query's documents by themselves. Pairs can share any batch.
    if model.info.rescoring:
        return await _run(model, _RERANKING, documents, options, request)
    query, _ = options.pop("query"), options.pop("min_rescored", None)
    return await _run(model, _RERANKING, [(query, own) for own in documents], options, request)


async def _run(
    model: ServedModel, task: str, inputs: Sequence[Any], options: Document, request: SearchRequest
) -> list[Prediction]:
    found: list[Prediction] = []
    for pieces in in_chunks(in_chunks(inputs, _PIECE), max(model.worker_count, 1)):
        answers = await asyncio.gather(*(model.predict(own, options, task) for own in pieces))
        found += (prediction for piece in answers for prediction in piece)
        cut = next((index for index, own in enumerate(found) if own["is_cut"]), None)
        if cut is not None and not request.truncate:
            raise InputError(
                f"Input {cut} is longer than the {found[cut]['tokens']} tokens that {model.name} "
                "takes.",
                'Shorten it, or send "truncate": true.',
            )
    return found


def _to_probability(model: ServedModel) -> str:
    return "none" if gives_probabilities(model.info) else "sigmoid"


def _best_first(found: Sequence[Prediction]) -> list[int]:
    return sorted(range(len(found)), key=lambda index: -found[index]["score"])
