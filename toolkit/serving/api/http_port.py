"""The HTTP port: its routes, and the limits on request bodies."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from toolkit import progress
from toolkit.errors import InputError, ToolkitError, unexpected
from toolkit.protocol import bodies
from toolkit.protocol.bodies import JSON_LENGTH, Document, member
from toolkit.protocol.tensors import TooLarge
from toolkit.serving.api import generation, predictions, search
from toolkit.serving.api.events import send_events
from toolkit.serving.api.metrics import Metrics
from toolkit.serving.api.openapi import Route, describe
from toolkit.serving.api.service import Service, infer, raw_input
from toolkit.serving.api.unused_keys import infer_warning
from toolkit.serving.errors import Unavailable, status_of

BODY_SECONDS = 30
# All the bodies that are being read or answered may total this many times the largest allowed.
BODIES_AT_ONCE = 16

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
# A handler returns a response, or a document to send as JSON.
_Handler = Callable[..., Awaitable[Any]]
_ROUTES: dict[Route, _Handler] = {}
# Each turns an error's text and status into the body that the clients of a route expect.
_ERROR_FORMS: dict[str, Callable[[str, int], Document]] = {
    **dict.fromkeys(("/v1/embeddings", "/v1/audio/transcriptions"), search.openai_error),
    **dict.fromkeys(("/v1/completions", "/v1/chat/completions"), search.openai_error),
    **dict.fromkeys(("/embed", "/", "/rerank", "/info"), search.tei_error),
    "/v1/rerank": search.cohere_error,
    "/v2/rerank": search.cohere_error,
}


def _route(
    method: str, *paths: str, takes: str | None = None, gives: str = "Object", is_open: bool = False
) -> Callable[[_Handler], _Handler]:
    """Register a method of HttpPort. Its docstring is its summary in the OpenAPI description."""

    def register(handler: _Handler) -> _Handler:
        for path in paths:
            _ROUTES[Route(method, path, handler.__doc__ or "", takes, gives, is_open)] = handler
        return handler

    return register


def _model_paths(suffix: str = "") -> tuple[str, str]:
    return "/v2/models/{name}" + suffix, "/v2/models/{name}/versions/{version}" + suffix


class HttpPort:
    def __init__(self, service: Service, max_body: int) -> None:
        self._service, self._catalog, self._max_body = service, service.catalog, max_body
        self._metrics = Metrics(service.catalog)
        # The bytes of body that each request in progress holds, by its id, and their total.
        self._active: dict[int, int] = {}
        self._held_bytes = 0
        self._is_stopping = False
        self._open_routes = set()
        app = web.Application(middlewares=[self._handle])
        for route, handler in _ROUTES.items():
            # A model's name ends at a colon, as in NAME:predict.
            path = route.path.replace("{name}", "{name:[^/:]+}")
            added = app.router.add_route(route.method, path, getattr(self, handler.__name__))
            if route.is_open:
                self._open_routes.add(added)
        # aiohttp would log each malformed request with a traceback.
        logger = logging.getLogger("toolkit.http")
        logger.disabled = True
        self._runner = web.AppRunner(
            app,
            handle_signals=False,
            access_log=None,
            logger=logger,
            auto_decompress=False,
            handler_cancellation=True,
            read_bufsize=1 << 20,
            keepalive_timeout=300,
            shutdown_timeout=5,
        )

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Start listening, and return the port's number."""
        await self._runner.setup()
        try:
            self._site: web.BaseSite
            if host == "::" and socket.has_dualstack_ipv6():
                # asyncio would make this socket refuse IPv4, which gRPC's accepts.
                both = socket.create_server(
                    (host, port), family=socket.AF_INET6, dualstack_ipv6=True
                )
                self._site = web.SockSite(self._runner, both, ssl_context=tls, backlog=1024)
            else:
                self._site = web.TCPSite(self._runner, host, port, ssl_context=tls, backlog=1024)
            await self._site.start()
        except BaseException:
            await self._runner.cleanup()
            raise
        return int(self._runner.addresses[0][1])

    async def stop(self) -> None:
        """Refuse new requests, and wait for those in progress."""
        self._is_stopping = True
        await self._site.stop()
        while self._active:
            await asyncio.sleep(0.01)
        await self._runner.cleanup()

    @web.middleware
    async def _handle(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        """Check the API key, call the route's handler, and turn any error into a response."""
        self._active[id(request)] = 0
        try:
            if request.match_info.route not in self._open_routes:
                self._service.authorize(request.headers)
                if self._is_stopping:
                    raise Unavailable("The server is stopping.", "Try again later.")
            result = await handler(request)
            return _json_response(result) if isinstance(result, dict | list) else result
        except web.HTTPException as error:
            cause = f"{error.reason}: {request.method} {request.path[:200]!a}."
            return _error_response(request, f"{cause} /openapi.json has the routes.", error.status)
        except Exception as error:
            known = unexpected(error)
            if not isinstance(error, ToolkitError):
                progress.warn(f"A request failed. {known.message}")
            status, _ = status_of(known)
            return _error_response(request, str(known).encode(errors="replace").decode(), status)
        finally:
            self._held_bytes -= self._active.pop(id(request))

    async def _read_body(self, request: web.Request) -> bytes:
        limit, chunks, size = self._max_body, [], 0
        if (request.content_length or 0) > limit:
            raise TooLarge(limit)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while chunk := await request.content.readany():
                    size += len(chunk)
                    if size > limit:
                        raise TooLarge(limit)
                    self._reserve(request, len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            raise InputError(f"The body did not arrive within {BODY_SECONDS} s.") from None
        except (web.RequestPayloadError, ConnectionError):
            raise InputError("The body is cut short, or its chunks are malformed.") from None
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        body = bodies.decompress(b"".join(chunks), encoding, limit)
        self._reserve(request, len(body) - size)
        return body

    def _reserve(self, request: web.Request, size: int) -> None:
        """Count more bytes against the limit on all bodies, until the request is answered."""
        self._active[id(request)] += size
        self._held_bytes += size
        if self._held_bytes > BODIES_AT_ONCE * self._max_body:
            raise Unavailable("The server holds all the requests that it can.", "Try again later.")

    async def _read_optional_json(self, request: web.Request) -> Document:
        body = await self._read_body(request)
        return bodies.parse_object(body) if body.strip() else {}

    @_route("GET", "/v2/health/live", is_open=True)
    async def _live(self, _: web.Request) -> Document:
        """Report that the server is up."""
        return {"live": True}

    @_route("GET", "/v2/health/ready", "/health", is_open=True)
    async def _ready(self, _: web.Request) -> web.Response:
        """Report whether all models are ready."""
        return _readiness_response(self._catalog.is_ready and not self._is_stopping, {})

    @_route("GET", "/v2", "/v2/", "/")
    async def _metadata(self, request: web.Request) -> Document:
        """Get the server's name and extensions."""
        # KServe's client asks the root whether the server is alive.
        return self._service.metadata() | ({"status": "alive"} if request.path == "/" else {})

    @_route("GET", "/v2/models")
    async def _models(self, _: web.Request) -> Document:
        """List the models' names."""
        return {"models": self._catalog.names}

    @_route("GET", "/v1/models")
    async def _models_in_both_forms(self, _: web.Request) -> Document:
        """List the models' names, and the models in OpenAI's form."""
        names = self._catalog.names
        described = [search.openai_model(self._catalog.find(name)) for name in names]
        return {"models": names, "object": "list", "data": described}

    @_route("GET", "/v2/models/stats", *_model_paths("/stats"))
    async def _statistics(self, request: web.Request) -> Document:
        """Get the statistics of the model in the path, or else of every model."""
        return self._service.statistics(**request.match_info)

    @_route("GET", *_model_paths(), gives="Model")
    async def _model_metadata(self, request: web.Request) -> Document:
        """Get a model's inputs and outputs."""
        return self._service.model_metadata(**request.match_info)

    @_route("GET", *_model_paths("/ready"), "/v1/models/{name}")
    async def _model_ready(self, request: web.Request) -> web.Response:
        """Report whether a model is ready."""
        model = self._catalog.find(**request.match_info)
        more = search.openai_model(model) if request.path.startswith("/v1") else {}
        return _readiness_response(model.is_ready, {"name": model.name, **more})

    @_route("GET", *_model_paths("/config"))
    async def _config(self, request: web.Request) -> Document:
        """Get a model's configuration."""
        return self._service.config(**request.match_info)

    @_route("POST", *_model_paths("/infer"), takes="InferRequest", gives="InferResponse")
    async def _infer(self, request: web.Request) -> web.Response:
        """Run a model on tensors."""
        model = self._catalog.find(**request.match_info)
        model.check_capacity()
        body = await self._read_body(request)
        if (json_length := request.headers.get(JSON_LENGTH)) == "0":
            # This is Triton's raw binary request, which gets all the outputs in binary.
            document: Document = {"parameters": {"binary_data_output": True}}
            inputs = raw_input(model, body)
        else:
            document, inputs = bodies.read_body(body, json_length, "inputs")
        requested = {
            name: member(entry, "parameters", dict)
            for name, entry in bodies.named_entries(document, "outputs").items()
        }
        parameters = member(document, "parameters", dict)
        all_binary = member(parameters, "binary_data_output", bool)
        reply: Document = {"model_name": model.name, "model_version": model.plan.version}
        if "id" in document:
            reply["id"] = member(document, "id", str)
        if warning := infer_warning(document, parameters):
            reply["parameters"] = {"warning": warning}
        # Tensors as JSON lists take much memory, which is freed before the request waits.
        del document
        classes = {name: member(asked, "classification", int) for name, asked in requested.items()}
        outputs = await infer(model, inputs, classes)
        binary = {n for n in outputs if requested.get(n, {}).get("binary_data", all_binary)}
        body, headers = bodies.write_body(reply, "outputs", outputs, binary)
        response = web.Response(body=body, headers=headers)
        # Tensors compress poorly, so only a client that asks for exactly one coding gets it.
        if (coding := request.headers.get("Accept-Encoding")) in ("gzip", "deflate"):
            response.enable_compression(web.ContentCoding(coding))
        return response

    @_route("POST", "/v1/models/{name}:predict", takes="PredictRequest", gives="PredictResponse")
    async def _predict(self, request: web.Request) -> Document:
        """Run a model's pipeline on texts, images or rows."""
        model = self._catalog.find(**request.match_info)
        model.check_capacity()
        return await predictions.predict(model, await self._read_body(request), request.query)

    async def _answer(self, answer: _Handler, request: web.Request) -> Any:
        body = await self._read_body(request)
        return await answer(self._catalog, body, request.query.get("model"))

    @_route("POST", "/v1/embeddings", takes="OpenAiEmbeddings")
    async def _openai_embeddings(self, request: web.Request) -> Any:
        """Embed texts, as OpenAI's API does."""
        return await self._answer(search.openai_embeddings, request)

    @_route("POST", "/embed", "/", takes="TeiEmbed", gives="List")
    async def _tei_embed(self, request: web.Request) -> Any:
        """Embed texts, as Text Embeddings Inference does."""
        return await self._answer(search.tei_embed, request)

    @_route("POST", "/rerank", takes="TeiRerank", gives="List")
    async def _tei_rerank(self, request: web.Request) -> Any:
        """Rank texts by their relevance to a query, as Text Embeddings Inference does."""
        return await self._answer(search.tei_rerank, request)

    @_route("GET", "/info")
    async def _tei_info(self, request: web.Request) -> Document:
        """Describe an embedding model or a reranker, as Text Embeddings Inference does."""
        return search.tei_info(self._catalog, request.query.get("model"))

    @_route("POST", "/v1/rerank", "/v2/rerank", takes="CohereRerank")
    async def _cohere_rerank(self, request: web.Request) -> Any:
        """Rank documents by their relevance to a query, as the APIs of Cohere and Jina do."""
        return await self._answer(search.cohere_rerank, request)

    @_route("POST", "/v1/chat/completions", takes="OpenAiChat")
    async def _openai_chat(self, request: web.Request) -> Any:
        """Answer in a conversation, as OpenAI's API does."""
        return await self._generate(generation.chat, request)

    @_route("POST", "/v1/completions", takes="OpenAiCompletion")
    async def _openai_completion(self, request: web.Request) -> Any:
        """Continue a prompt, as OpenAI's API does."""
        return await self._generate(generation.completion, request)

    async def _generate(self, answer: _Handler, request: web.Request) -> Any:
        found = await self._answer(answer, request)
        return found if isinstance(found, dict) else await send_events(request, found)

    @_route("POST", "/v1/audio/transcriptions", takes="OpenAiTranscription")
    async def _openai_transcription(self, request: web.Request) -> Any:
        """Transcribe a recording, as OpenAI's API does."""
        form = request.headers.get("Content-Type", "")
        found = await self._answer(partial(generation.transcription, content_type=form), request)
        return web.Response(text=found) if isinstance(found, str) else found

    @_route("POST", "/v2/repository/index", gives="Index")
    async def _index(self, request: web.Request) -> list[dict[str, str]]:
        """List the models and their states."""
        return self._catalog.index(member(await self._read_optional_json(request), "ready", bool))

    @_route("POST", "/v2/repository/models/{name}/load", "/v2/repository/models/{name}/unload")
    async def _load_or_unload(self, request: web.Request) -> Document:
        """Load or unload a model of the repository."""
        parameters = member(await self._read_optional_json(request), "parameters", dict)
        is_load = request.path.endswith("/load")
        return await self._service.load_or_unload(request.match_info["name"], is_load, parameters)

    @_route("GET", "/metrics", gives="Text")
    async def _prometheus(self, _: web.Request) -> web.Response:
        """Get the Prometheus metrics."""
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._metrics.text(), headers=headers)

    @_route("GET", "/openapi.json")
    async def _openapi(self, _: web.Request) -> Document:
        """Get this description."""
        return describe(_ROUTES, self._service.needs_key)


def _json_response(document: object, status: int = 200) -> web.Response:
    body, headers = bodies.to_json(document), _ERROR_HEADERS.get(status)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def _error_response(request: web.Request, text: str, status: int) -> web.Response:
    form = _ERROR_FORMS.get(request.path)
    return _json_response(form(text, status) if form else {"error": text}, status)


def _readiness_response(is_ready: bool, document: Document) -> web.Response:
    if is_ready:
        return _json_response({**document, "ready": True})
    reason = "It is starting, stopping, or restarting a worker."
    return _json_response({**document, "ready": False, "error": reason}, 503)
