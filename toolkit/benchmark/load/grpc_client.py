"""The load generator's gRPC client."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

from toolkit.backends import Tensors
from toolkit.benchmark.load.clients import Call, refused_error, unreachable_error
from toolkit.protocol.messages import CHANNEL_OPTIONS, SERVICE, message, write_tensors

# gRPC would print its own lines beside errors that are reported anyway.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
import grpc

_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
)


class GrpcClient:
    protocol = "grpc"

    def __init__(self, url: SplitResult, headers: dict[str, str], timeout: float) -> None:
        self._url = url.geturl()
        self._call_options = {"metadata": tuple(headers.items()), "timeout": timeout}
        if url.scheme == "grpc":
            self._channel = grpc.aio.insecure_channel(url.netloc, _OPTIONS)
        else:
            # Python's ssl module reads this variable by itself, and gRPC does not.
            file = os.environ.get("SSL_CERT_FILE")
            credentials = grpc.ssl_channel_credentials(Path(file).read_bytes() if file else None)
            self._channel = grpc.aio.secure_channel(url.netloc, credentials, _OPTIONS)

    async def close(self) -> None:
        await self._channel.close()

    async def ready_models(self) -> list[str]:
        index = await self._fetch("RepositoryIndex", {"ready": True})
        return [entry.name for entry in index.models]

    async def model_metadata(self, name: str) -> dict[str, Any]:
        inputs = (await self._fetch("ModelMetadata", {"name": name})).inputs
        return {
            "inputs": [{"name": i.name, "datatype": i.datatype, "shape": i.shape} for i in inputs]
        }

    async def prepare_call(self, name: str, inputs: Tensors) -> Call:
        request = message("ModelInferRequest")(model_name=name)
        write_tensors(inputs, request.inputs, request.raw_input_contents)
        data = request.SerializeToString()
        send = self._channel.unary_unary(f"/{SERVICE}/ModelInfer")

        async def call() -> str | None:
            try:
                await send(data, **self._call_options)
            except grpc.RpcError as error:
                return f"{error.code().name} {error.details()[:300]}"
            return None

        if cause := await call():
            raise refused_error("the inputs", cause)
        return call

    async def _fetch(self, method: str, fields: dict[str, Any]) -> Any:
        send = self._channel.unary_unary(f"/{SERVICE}/{method}")
        data = message(f"{method}Request")(**fields).SerializeToString()
        try:
            return message(f"{method}Response").FromString(await send(data, **self._call_options))
        except grpc.RpcError as error:
            if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                raise unreachable_error(self._url, error.details()[:200]) from None
            raise refused_error(method, error.details()) from None
