"""The load generator's HTTP client."""

import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, quote

import aiohttp
import orjson

from toolkit.backends import Tensors
from toolkit.benchmark.load.clients import Call, refused_error, unreachable_error
from toolkit.errors import SystemFault, first_words
from toolkit.protocol.bodies import write_body

_JSON = {"Content-Type": "application/json"}


class HttpClient:
    protocol = "http"

    def __init__(self, url: SplitResult, headers: dict[str, str], timeout: float) -> None:
        self._url = f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"
        tls: Any = ssl.create_default_context() if url.scheme == "https" else False
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls),
            headers=headers,
            timeout=aiohttp.ClientTimeout(timeout),
            skip_auto_headers=["Accept-Encoding"],
        )

    async def close(self) -> None:
        await self._session.close()

    async def ready_models(self) -> list[str]:
        index = await self._fetch_json("/v2/repository/index", b'{"ready": true}')
        return [entry["name"] for entry in index]

    async def model_metadata(self, name: str) -> dict[str, Any]:
        return dict(await self._fetch_json(f"/v2/models/{quote(name, '')}"))

    async def prepare_call(self, name: str, inputs: Tensors) -> Call:
        async def call() -> str | None:
            try:
                status, answer = await self._send(path, body, headers)
            except SystemFault as error:
                return error.message
            return None if status == 200 else _describe_failure(status, answer)

        path = f"/v2/models/{quote(name, '')}/infer"
        # Binary tensors are an extension that not every server has, so JSON is tried next.
        for protocol, binary in (("http", inputs), ("http-json", {})):
            document = {"parameters": {"binary_data_output": True}} if binary else {}
            body, headers = write_body(document, "inputs", inputs, binary)
            if (cause := await call()) is None:
                self.protocol = protocol
                return call
        raise refused_error("the inputs", cause or "")

    async def _send(
        self, path: str, body: bytes | None, headers: dict[str, str] | None
    ) -> tuple[int, bytes]:
        method = "POST" if body else "GET"
        try:
            async with self._session.request(
                method, self._url + path, data=body, headers=headers, allow_redirects=False
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise unreachable_error(self._url, first_words(error)) from None

    async def _fetch_json(self, path: str, body: bytes | None = None) -> Any:
        status, answer = await self._send(path, body, _JSON if body else None)
        if status == 200:
            with suppress(orjson.JSONDecodeError):
                return orjson.loads(answer)
        raise refused_error(path, _describe_failure(status, answer))


def _describe_failure(status: int, body: bytes) -> str:
    return f"HTTP {status} {' '.join(body[:300].decode(errors='replace').split())}"
