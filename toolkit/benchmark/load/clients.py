"""Clients for any server of the Open Inference Protocol, over HTTP or gRPC."""

import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, urlsplit

from toolkit.backends import Tensors
from toolkit.errors import InputError, SystemFault, first_words

# One request. It returns None, or else why it failed.
Call = Callable[[], Awaitable[str | None]]


class Client(Protocol):
    protocol: str

    async def names(self) -> list[str]: ...
    async def metadata(self, name: str) -> dict[str, Any]: ...
    async def caller(self, name: str, inputs: Tensors) -> Call:
        """A call that has worked once."""


@asynccontextmanager
async def connected(url: str, api_key: str | None, timeout: float) -> AsyncIterator[Client]:
    """SSL_CERT_FILE names the certificates to trust, if the system's will not do."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_sound = (
            parts.scheme in ("http", "https", "grpc", "grpcs")
            and parts.hostname
            and parts.port != 0
        )
    except ValueError:
        is_sound = False
    if not is_sound:
        raise InputError(f"--url cannot be {url!r}.", "Give http://HOST:PORT or grpc://HOST:PORT.")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    if parts.scheme.startswith("http"):
        import aiohttp

        tls: Any = ssl.create_default_context() if parts.scheme == "https" else False
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls),
            headers=headers,
            timeout=aiohttp.ClientTimeout(timeout),
            skip_auto_headers=["Accept-Encoding"],
        ) as session:
            yield _Http(session, f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}")
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    import grpc

    from toolkit.protocol.messages import CHANNEL_OPTIONS

    options = [
        *CHANNEL_OPTIONS,
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", 0),
    ]
    if parts.scheme == "grpc":
        channel = grpc.aio.insecure_channel(parts.netloc, options)
    else:
        roots = Path(own).read_bytes() if (own := os.environ.get("SSL_CERT_FILE")) else None
        channel = grpc.aio.secure_channel(
            parts.netloc, grpc.ssl_channel_credentials(roots), options
        )
    async with channel:
        yield _Grpc(channel, url, tuple(headers.items()), timeout)


def _unreachable(url: str, cause: str) -> SystemFault:
    return SystemFault(
        f"{url} does not answer: {cause.rstrip('.')}.", "Check that the server is up, and its port."
    )


def _refused(what: str, cause: str) -> InputError:
    return InputError(
        f"The server refused {what}: {cause.rstrip('.')}.",
        "Check the model's name, --api-key, and the inputs' --shape.",
    )


class _Http:
    protocol = "http"

    def __init__(self, session: Any, url: str) -> None:
        self._session, self._url = session, url

    async def _ask(self, method: str, path: str, **more: Any) -> tuple[int, bytes]:
        import aiohttp

        try:
            async with self._session.request(
                method, self._url + path, allow_redirects=False, **more
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _unreachable(self._url, first_words(error)) from None

    async def _json(self, method: str, path: str, **more: Any) -> Any:
        import orjson

        status, body = await self._ask(method, path, **more)
        try:
            if status == 200:
                return orjson.loads(body)
        except orjson.JSONDecodeError:
            pass
        raise _refused(path, _cause(status, body))

    async def names(self) -> list[str]:
        return [
            own["name"]
            for own in await self._json("POST", "/v2/repository/index", json={"ready": True})
        ]

    async def metadata(self, name: str) -> dict[str, Any]:
        return dict(await self._json("GET", f"/v2/models/{quote(name, '')}"))

    async def caller(self, name: str, inputs: Tensors) -> Call:
        from toolkit.protocol.bodies import write_body

        async def call() -> str | None:
            try:
                status, answer = await self._ask("POST", path, data=body, headers=headers)
            except SystemFault as error:
                return error.message
            return None if status == 200 else _cause(status, answer)

        path = f"/v2/models/{quote(name, '')}/infer"
        # Not every server has binary tensors.
        for self.protocol, binary in (("http", inputs), ("http-json", {})):
            head = {"parameters": {"binary_data_output": True}} if binary else {}
            body, headers = write_body(head, "inputs", inputs, binary)
            if (cause := await call()) is None:
                return call
        raise _refused("the inputs", cause or "")


def _cause(status: int, body: bytes) -> str:
    return f"HTTP {status} {' '.join(body[:300].decode(errors='replace').split())}"


class _Grpc:
    protocol = "grpc"

    def __init__(self, channel: Any, url: str, metadata: tuple[Any, ...], timeout: float) -> None:
        self._channel, self._url = channel, url
        self._options = {"metadata": metadata, "timeout": timeout}

    def _method(self, name: str) -> Any:
        from toolkit.protocol.messages import SERVICE

        return self._channel.unary_unary(f"/{SERVICE}/{name}")

    async def _ask(self, method: str, **fields: Any) -> Any:
        import grpc

        from toolkit.protocol.messages import message

        request = message(f"{method}Request")(**fields).SerializeToString()
        try:
            return message(f"{method}Response").FromString(
                await self._method(method)(request, **self._options)
            )
        except grpc.RpcError as error:
            if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                raise _unreachable(self._url, error.details()[:200]) from None
            raise _refused(method, error.details()) from None

    async def names(self) -> list[str]:
        return [own.name for own in (await self._ask("RepositoryIndex", ready=True)).models]

    async def metadata(self, name: str) -> dict[str, Any]:
        found = await self._ask("ModelMetadata", name=name)
        return {
            "inputs": [
                {"name": i.name, "datatype": i.datatype, "shape": list(i.shape)}
                for i in found.inputs
            ]
        }

    async def caller(self, name: str, inputs: Tensors) -> Call:
        import grpc

        from toolkit.protocol.messages import message, write_tensors

        request = message("ModelInferRequest")(model_name=name)
        write_tensors(inputs, request.inputs, request.raw)
        data, method = request.SerializeToString(), self._method("ModelInfer")

        async def call() -> str | None:
            try:
                await method(data, **self._options)
            except grpc.RpcError as error:
                return f"{error.code().name} {error.details()[:300]}"
            return None

        if cause := await call():
            raise _refused("the inputs", cause)
        return call
