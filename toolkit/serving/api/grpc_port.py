"""The gRPC port."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError

from toolkit.errors import InputError, ToolkitError, unexpected
from toolkit.protocol.messages import CHANNEL_OPTIONS, SERVICE, message, read_tensors, write_tensors
from toolkit.serving.api import unused_keys
from toolkit.serving.api.service import Service, infer
from toolkit.serving.refusals import status_of

# It would print its own lines beside errors that are reported anyway.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
import grpc

_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_OPEN = ("ServerLive", "ServerReady")
MAX_CALLS = 1024


class GrpcPort:
    def __init__(self, service: Service, max_body: int, has_key: bool) -> None:
        self._service, self._catalog, self._has_key = service, service.catalog, has_key
        limits = ("grpc.max_receive_message_length", max_body), ("grpc.max_send_message_length", -1)
        # Otherwise a second server would share the port in silence.
        options = [*CHANNEL_OPTIONS, *limits, ("grpc.so_reuseport", 0)]
        self._server = grpc.aio.server(options=options, maximum_concurrent_rpcs=MAX_CALLS)
        calls: dict[str, Callable[[Any], Any]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": self._catalog.is_ready},
            "ServerMetadata": lambda _: service.metadata(),
            "ModelReady": self._model_ready,
            "ModelMetadata": lambda own: service.model_metadata(own.name, own.version),
            "ModelConfig": lambda own: {"config": service.config(own.name, own.version)},
            "ModelStatistics": lambda own: service.statistics(own.name, own.version),
            "RepositoryIndex": lambda own: {"models": service.index(own.ready)},
            "RepositoryModelLoad": lambda own: self._change(own, True),
            "RepositoryModelUnload": lambda own: self._change(own, False),
            "ModelInfer": self._infer,
        }
        handlers = {
            n: grpc.unary_unary_rpc_method_handler(self._unary(n, c)) for n, c in calls.items()
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, handlers)]
        )

    async def start(self, address: str, tls: tuple[bytes, bytes] | None) -> int:
        """`tls` is the key and the certificate."""
        try:
            if tls:
                port: int = self._server.add_secure_port(
                    address, grpc.ssl_server_credentials([tls])
                )
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(errno.EADDRINUSE, "it is in use, or not this machine's") from None
        await self._server.start()
        return port

    async def drain(self, seconds: float) -> None:
        await self._server.stop(seconds)

    def _authorize(self, context: Any) -> None:
        if self._has_key:
            self._service.authorize(dict(context.invocation_metadata() or ()))

    def _unary(
        self, name: str, call: Callable[[Any], Any]
    ) -> Callable[[bytes, Any], Awaitable[bytes]]:
        async def handle(data: bytes, context: Any) -> bytes:
            try:
                if name not in _OPEN:
                    self._authorize(context)
                found = call(_parsed(name, data))
                found = await found if isinstance(found, Awaitable) else found
                if isinstance(found, dict):
                    found = ParseDict(
                        found, message(f"{name}Response")(), ignore_unknown_fields=True
                    )
                return bytes(found.SerializeToString())
            except Exception as error:
                await _abort(context, error)
                raise

        return handle

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
        try:
            self._authorize(context)
        except ToolkitError as error:
            await _abort(context, error)
        async for data in requests:
            reply = message("ModelStreamInferResponse")()
            try:
                reply.infer_response.CopyFrom(await self._infer(_parsed("ModelInfer", data)))
            except ToolkitError as error:
                reply.error_message = str(error)
            yield reply.SerializeToString()

    def _model_ready(self, request: Any) -> dict[str, bool]:
        try:
            return {"ready": self._catalog.find(request.name, request.version).is_ready}
        except ToolkitError:
            return {"ready": False}

    async def _change(self, request: Any, is_load: bool) -> dict[str, Any]:
        # KServe's client has the model's name in the field where Triton's has the repository's.
        name = request.model_name or request.repository_name
        await asyncio.shield(self._service.change(name, is_load, request.parameters))
        return {}

    async def _infer(self, request: Any) -> Any:
        (served := self._catalog.find(request.model_name, request.model_version)).check_room()
        wanted = {
            own.name: own.parameters["classification"].int64_param
            if "classification" in own.parameters
            else 0
            for own in request.outputs
        }
        outputs = await infer(served, read_tensors(request.inputs, request.raw), wanted)
        names = {"model_name": served.plan.name, "model_version": served.plan.version}
        response = message("ModelInferResponse")(id=request.id, **names)
        if warning := unused_keys.of_infer((), request.parameters):
            response.parameters["warning"].string_param = warning
        write_tensors(outputs, response.outputs, response.raw)
        return response


def _parsed(name: str, data: bytes) -> Any:
    try:
        return message(f"{name}Request").FromString(data)
    except DecodeError:
        raise InputError(f"The message is not a valid {name}Request.") from None


async def _abort(context: Any, error: Exception) -> None:
    known = unexpected(error)
    await context.abort(grpc.StatusCode[_CODES.get(status_of(known), "INTERNAL")], str(known))
