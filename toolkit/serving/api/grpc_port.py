"""The gRPC port, which implements the service in protocol/inference.proto."""

import errno
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError

from toolkit.errors import InputError, ToolkitError, unexpected
from toolkit.protocol import messages
from toolkit.protocol.messages import message
from toolkit.serving.api.service import Service, infer
from toolkit.serving.api.unused_keys import infer_warning
from toolkit.serving.errors import status_of

# gRPC would print its own lines beside errors that are reported anyway.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
import grpc

MAX_CALLS = 1024

_OPEN_METHODS = ("ServerLive", "ServerReady")


class GrpcPort:
    def __init__(self, service: Service, max_body: int) -> None:
        self._service, self._catalog = service, service.catalog
        options = [
            *messages.CHANNEL_OPTIONS,
            ("grpc.max_receive_message_length", max_body),
            ("grpc.max_send_message_length", -1),
            # Otherwise a second server could share the port without any error.
            ("grpc.so_reuseport", 0),
        ]
        self._server = grpc.aio.server(options=options, maximum_concurrent_rpcs=MAX_CALLS)
        # Each takes the request, and returns the response or a dict of its fields.
        calls: dict[str, Callable[[Any], Any]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": self._catalog.is_ready},
            "ServerMetadata": lambda _: service.metadata(),
            "ModelReady": self._model_ready,
            "ModelMetadata": lambda request: service.model_metadata(request.name, request.version),
            "ModelInfer": self._infer,
            "ModelConfig": lambda request: {
                "config": service.config(request.name, request.version)
            },
            "ModelStatistics": lambda request: service.statistics(request.name, request.version),
            "RepositoryIndex": lambda request: {"models": self._catalog.index(request.ready)},
            "RepositoryModelLoad": lambda request: self._load_or_unload(request, is_load=True),
            "RepositoryModelUnload": lambda request: self._load_or_unload(request, is_load=False),
        }
        handlers = {
            method.name: grpc.stream_stream_rpc_method_handler(self._stream_infer)
            if method.name == "ModelStreamInfer"
            else self._unary_handler(method, calls[method.name])
            for method in messages.service_methods()
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(messages.SERVICE, handlers)]
        )

    async def start(self, address: str, key: str | Path | None, cert: str | Path | None) -> int:
        """Start listening, with TLS if there is a key and a certificate. Return the port."""
        try:
            if key and cert:
                pair = Path(key).read_bytes(), Path(cert).read_bytes()
                port = self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(errno.EADDRINUSE, "it is in use, or not this machine's") from None
        await self._server.start()
        return int(port)

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)

    def _authorize(self, context: Any) -> None:
        if self._service.needs_key:
            self._service.authorize(dict(context.invocation_metadata() or ()))

    def _unary_handler(self, method: Any, call: Callable[[Any], Any]) -> Any:
        request_type, response_type = method.input_type.name, message(method.output_type.name)
        is_open = method.name in _OPEN_METHODS

        async def handle(data: bytes, context: Any) -> bytes:
            try:
                if not is_open:
                    self._authorize(context)
                response = call(_parse(request_type, data))
                if isinstance(response, Awaitable):
                    response = await response
                if isinstance(response, dict):
                    response = ParseDict(response, response_type(), ignore_unknown_fields=True)
                return bytes(response.SerializeToString())
            except Exception as error:
                await _abort(context, error)
                raise

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _stream_infer(self, stream: AsyncIterator[bytes], context: Any) -> AsyncIterator[Any]:
        try:
            self._authorize(context)
        except ToolkitError as error:
            await _abort(context, error)
        async for data in stream:
            reply = message("ModelStreamInferResponse")()
            try:
                reply.infer_response.CopyFrom(await self._infer(_parse("ModelInferRequest", data)))
            except ToolkitError as error:
                reply.error_message = str(error)
            yield reply.SerializeToString()

    def _model_ready(self, request: Any) -> dict[str, bool]:
        try:
            return {"ready": self._catalog.find(request.name, request.version).is_ready}
        except ToolkitError:
            return {"ready": False}

    async def _load_or_unload(self, request: Any, is_load: bool) -> dict[str, Any]:
        # KServe's client has the model's name in the field where Triton's has the repository's.
        name = request.model_name or request.repository_name
        return await self._service.load_or_unload(name, is_load, request.parameters)

    async def _infer(self, request: Any) -> Any:
        model = self._catalog.find(request.model_name, request.model_version)
        model.check_capacity()
        classes = {
            out.name: out.parameters["classification"].int64_param for out in request.outputs
        }
        inputs = messages.read_tensors(request.inputs, request.raw_input_contents)
        outputs = await infer(model, inputs, classes)
        response = message("ModelInferResponse")(
            model_name=model.name, model_version=model.plan.version, id=request.id
        )
        if warning := infer_warning((), request.parameters):
            response.parameters["warning"].string_param = warning
        messages.write_tensors(outputs, response.outputs, response.raw_output_contents)
        return response


def _parse(message_type: str, data: bytes) -> Any:
    try:
        return message(message_type).FromString(data)
    except DecodeError:
        raise InputError(f"The message is not a valid {message_type}.") from None


async def _abort(context: Any, error: Exception) -> None:
    known = unexpected(error)
    _, code = status_of(known)
    await context.abort(grpc.StatusCode[code], str(known))
