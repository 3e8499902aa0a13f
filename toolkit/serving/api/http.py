"""The HTTP port."""

import asyncio
import logging
import re
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from toolkit import progress
from toolkit.errors import InputError, ToolkitError, unexpected
from toolkit.protocol import bodies
from toolkit.protocol.bodies import JSON_LENGTH, TooLarge, member
from toolkit.serving.api import predictions, unused_keys
from toolkit.serving.api.metrics import Metrics
from toolkit.serving.api.openapi import Route, description
from toolkit.serving.api.service import Service, infer
from toolkit.serving.refusals import Unavailable, status_of
from toolkit.serving.served import Served

BODY_SECONDS = 30
# All the bodies that are being read or answered may hold this many times the largest.
BODIES_AT_ONCE = 16

_Handler = Callable[[web.Request], Awaitable[Any]]
_MODEL, _VERSION = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"


def _json(document: object, status: int = 200) -> web.Response:
    return web.Response(
        body=bodies.to_json(document), status=status, content_type="application/json"
    )


class HttpPort:
    def __init__(self, service: Service, max_body: int, has_key: bool) -> None:
        self._service, self._catalog, self._max_body = service, service.catalog, max_body
        self._metrics, self._has_key = Metrics(service.catalog), has_key
        self._held = self._active = 0
        self._is_closing = False
        app = web.Application(middlewares=[self._guarded])
        self._open: set[Any] = set()
        for route in self._routes():
            # A name must not swallow the verb that follows its colon.
            added = app.router.add_route(
                route.method, route.path.replace("{name}", "{name:[^/:]+}"), route.handler
            )
            self._open |= {added} if route.is_open else set()
        # It would log each malformed request with a traceback.
        (quiet := logging.getLogger("toolkit.http")).disabled = True
        self._runner = web.AppRunner(
            app,
            handle_signals=False,
            access_log=None,
            logger=quiet,
            auto_decompress=False,
            handler_cancellation=True,
            read_bufsize=1 << 20,
            keepalive_timeout=300,
            shutdown_timeout=5,
        )

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, host, port, ssl_context=tls, backlog=1024)
        try:
            await self._site.start()
        except BaseException:
            await self._runner.cleanup()
            raise
        return int(self._runner.addresses[0][1])

    async def drain(self) -> None:
        """Take no more, and wait for the requests that have begun."""
        self._is_closing = True
        await self._site.stop()
        while self._active:
            await asyncio.sleep(0.01)
        await self._runner.cleanup()

    def _routes(self) -> Iterator[Route]:
        yield Route("GET", "/v2/health/live", self._live, "Whether it is up.", is_open=True)
        yield Route(
            "GET", "/v2/health/ready", self._ready, "Whether all models are ready.", is_open=True
        )
        for path in ("/v2", "/v2/", "/"):
            yield Route("GET", path, self._metadata, "The server's name and extensions.")
        for path in ("/v2/models", "/v1/models"):
            yield Route("GET", path, self._models, "The models' names.")
        yield Route("GET", "/v2/models/stats", self._statistics, "Every model's statistics.")
        for path in (_MODEL, _VERSION):
            yield Route("GET", path, self._model, "A model's inputs and outputs.", gives="Model")
            yield Route("GET", f"{path}/ready", self._model_ready, "Whether a model is ready.")
            yield Route("GET", f"{path}/config", self._config, "A model's configuration.")
            yield Route("GET", f"{path}/stats", self._statistics, "A model's statistics.")
            yield Route(
                "POST",
                f"{path}/infer",
                self._infer,
                "Run a model on tensors.",
                "InferRequest",
                "InferResponse",
            )
        yield Route(
            "POST",
            "/v2/repository/index",
            self._index,
            "The models and their states.",
            gives="Index",
        )
        for verb in ("load", "unload"):
            yield Route(
                "POST",
                f"/v2/repository/models/{{name}}/{verb}",
                self._change,
                f"{verb.title()} a model.",
            )
        yield Route("GET", "/v1/models/{name}", self._model_ready, "Whether a model is ready.")
        yield Route(
            "POST",
            "/v1/models/{name}:predict",
            self._predict,
            "Run a model's pipeline on texts, photos or rows.",
            "PredictRequest",
            "PredictResponse",
        )
        yield Route("GET", "/metrics", self._scrape, "Prometheus metrics.", gives="Text")
        yield Route("GET", "/openapi.json", self._openapi, "This description.")

    @web.middleware
    async def _guarded(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        self._active += 1
        try:
            if request.match_info.route not in self._open:
                self._service.authorize(request.headers)
                if self._is_closing:
                    raise Unavailable("The server is stopping.", "Try again later.")
            response: web.StreamResponse = await handler(request)
        except web.HTTPException as error:
            words = f"{error.reason}: {request.method} {request.path[:200]!a}."
            words += " /openapi.json has the routes."
            response = _json({"error": words}, error.status)
        except Exception as error:
            response = self._refusal(error)
        finally:
            self._active -= 1
        return response

    def _refusal(self, error: Exception) -> web.Response:
        known = unexpected(error)
        if not isinstance(error, ToolkitError):
            progress.warn(f"A request failed. {known.message}")
        status = 413 if isinstance(known, TooLarge) else status_of(known)
        response = _json({"error": str(known).encode(errors="replace").decode()}, status)
        extra = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            503: {"Retry-After": "1"},
        }
        response.headers.update(extra.get(status, {}))
        return response

    @contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        own = 0

        def hold(size: int) -> None:
            nonlocal own
            own, self._held = own + size, self._held + size
            if self._held > BODIES_AT_ONCE * self._max_body:
                raise Unavailable(
                    "The server holds all the requests that it can.", "Try again later."
                )

        try:
            yield hold
        finally:
            self._held -= own

    async def _body(self, request: web.Request, hold: Callable[[int], None]) -> bytes:
        limit, parts, size = self._max_body, [], 0
        if (request.content_length or 0) > limit:
            raise TooLarge(limit)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while part := await request.content.readany():
                    if (size := size + len(part)) > limit:
                        raise TooLarge(limit)
                    hold(len(part))
                    parts.append(part)
        except TimeoutError:
            raise InputError(f"The body did not arrive within {BODY_SECONDS} s.") from None
        except (web.RequestPayloadError, ConnectionError):
            raise InputError("The body is cut short, or its chunks are malformed.") from None
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        body = bodies.decompressed(b"".join(parts), encoding, limit)
        hold(len(body) - size)
        return body

    async def _optional_document(self, request: web.Request) -> bodies.Document:
        with self._holding() as hold:
            body = await self._body(request, hold)
        return bodies.parse_object(body) if body.strip() else {}

    def _served(self, request: web.Request) -> Served:
        return self._catalog.find(*_model_in(request))

    async def _live(self, _: web.Request) -> web.Response:
        return _json({"live": True})

    async def _ready(self, _: web.Request) -> web.Response:
        return _readiness(self._catalog.is_ready and not self._is_closing, {})

    async def _model_ready(self, request: web.Request) -> web.Response:
        served = self._served(request)
        return _readiness(served.is_ready, {"name": served.plan.name})

    async def _metadata(self, request: web.Request) -> web.Response:
        # KServe's client asks the root whether the server is alive.
        return _json(
            self._service.metadata() | ({"status": "alive"} if request.path == "/" else {})
        )

    async def _models(self, _: web.Request) -> web.Response:
        return _json({"models": self._catalog.names})

    async def _model(self, request: web.Request) -> web.Response:
        return _json(self._service.model_metadata(*_model_in(request)))

    async def _config(self, request: web.Request) -> web.Response:
        return _json(self._service.config(*_model_in(request)))

    async def _statistics(self, request: web.Request) -> web.Response:
        return _json(self._service.statistics(*_model_in(request)))

    async def _index(self, request: web.Request) -> web.Response:
        return _json(
            self._service.index(member(await self._optional_document(request), "ready", bool))
        )

    async def _change(self, request: web.Request) -> web.Response:
        parameters = member(await self._optional_document(request), "parameters", dict)
        is_load = request.path.endswith("/load")
        # A client that gives up must not leave the change half made.
        await asyncio.shield(self._service.change(request.match_info["name"], is_load, parameters))
        return _json({})

    async def _scrape(self, _: web.Request) -> web.Response:
        return web.Response(
            body=self._metrics.text(),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    async def _openapi(self, _: web.Request) -> web.Response:
        return _json(description(self._routes(), self._has_key))

    async def _predict(self, request: web.Request) -> web.Response:
        (served := self._served(request)).check_room()
        with self._holding() as hold:
            found = await predictions.predict(
                served, await self._body(request, hold), request.query
            )
        return _json(found)

    async def _infer(self, request: web.Request) -> web.Response:
        (served := self._served(request)).check_room()
        with self._holding() as hold:
            body = await self._body(request, hold)
            document, inputs = bodies.read_body(body, request.headers.get(JSON_LENGTH), "inputs")
            asked = {
                k: member(own, "parameters", dict)
                for k, own in bodies.named_entries(document, "outputs").items()
            }
            parameters = member(document, "parameters", dict)
            all_binary = member(parameters, "binary_data_output", bool)
            head: bodies.Document = {
                "model_name": served.plan.name,
                "model_version": served.plan.version,
            }
            head |= {"id": member(document, "id", str)} if "id" in document else {}
            if warning := unused_keys.of_infer(document, parameters):
                head["parameters"] = {"warning": warning}
            del document
            wanted = {name: member(own, "classification", int) for name, own in asked.items()}
            outputs = await infer(served, inputs, wanted)
        binary = {name for name in outputs if asked.get(name, {}).get("binary_data", all_binary)}
        body, headers = bodies.write_body(head, "outputs", outputs, binary)
        response = web.Response(body=body, headers=headers)
        # Tensors shrink little, so only a client that asks for one coding alone gets it.
        if coding := re.fullmatch("gzip|deflate", request.headers.get("Accept-Encoding", "")):
            response.enable_compression(web.ContentCoding(coding[0]))
        return response


def _model_in(request: web.Request) -> tuple[str, str | None]:
    return request.match_info.get("name", ""), request.match_info.get("version")


def _readiness(is_ready: bool, more: dict[str, str]) -> web.Response:
    reason = {} if is_ready else {"error": "It is starting, stopping, or restarting a worker."}
    return _json({**more, "ready": is_ready, **reason}, 200 if is_ready else 503)
