"""Where a server listens, and who may call it."""

import asyncio
import ipaddress
import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from toolkit import progress
from toolkit.errors import InputError, SystemFault, first_words
from toolkit.serving.catalog import Catalog

HTTP_PORT, GRPC_PORT = 8998, 50051
MAX_BODY_BYTES = 64 << 20


@dataclass(frozen=True)
class Access:
    host: str
    # None turns a port off, and 0 takes any free one.
    http_port: int | None
    grpc_port: int | None
    api_key: str | None
    tls_cert: str | Path | None
    tls_key: str | Path | None
    allow_load: bool
    max_body: int

    def __post_init__(self) -> None:
        for port in (self.http_port, self.grpc_port):
            if port is not None and not (isinstance(port, int) and 0 <= port < 1 << 16):
                raise InputError(f"A port cannot be {port!r}.", "Use 1 to 65535, or 0 for any.")
        if not (isinstance(self.max_body, int) and 0 < self.max_body < 1 << 31):
            raise InputError(f"The largest body cannot be {self.max_body!r}.", "Keep it under 2g.")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise InputError("The API key is empty, or is not one word of ASCII.", "Give another.")
        if not self.host:
            raise InputError("--host is empty.", "Give an address, such as 127.0.0.1 or 0.0.0.0.")
        self.tls_context()
        needed = ("aiohttp", "grpc", "orjson", "prometheus_client") if self.is_listening else ()
        if missing := [name for name in needed if not find_spec(name)]:
            raise SystemFault(
                f"Serving needs {', '.join(missing)}, which this environment lacks.",
                'Install toolkit with its extra: `pip install ".[serve]"` in its folder.',
            )

    @property
    def is_listening(self) -> bool:
        return (self.http_port, self.grpc_port) != (None, None)

    def address(self, port: int, *, to_call: bool = False) -> str:
        host = (
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
            if to_call
            else self.host
        )
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def tls_context(self) -> ssl.SSLContext | None:
        if not (self.tls_cert or self.tls_key):
            return None
        if not (self.tls_cert and self.tls_key):
            raise InputError("TLS needs both --tls-cert and --tls-key.", "Give both PEM files.")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise InputError(
                f"{self.tls_cert} and {self.tls_key} cannot be used: {first_words(error)}.",
                "Give a PEM certificate, and its key without a password.",
            ) from None
        return context


class Ports:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._drains: list[Callable[[], Awaitable[None]]] = []
        self.url: str | None = None
        self.grpc_address: str | None = None

    async def open(self, catalog: Catalog, patience: float) -> None:
        """`patience` is how long a call that has begun may hold up the end."""
        access, has_key = self._access, self._access.api_key is not None
        if not access.is_listening:
            return
        from toolkit.serving.api.grpc_port import GrpcPort
        from toolkit.serving.api.http import HttpPort
        from toolkit.serving.api.service import Service

        service, tls = Service(catalog, access.api_key, access.allow_load), access.tls_context()
        if access.http_port is not None:
            http = HttpPort(service, access.max_body, has_key)
            port = await self._bound(
                http.start(access.host, access.http_port, tls), access.http_port, "http"
            )
            self._drains.append(http.drain)
            self.url = f"http{'s' * bool(tls)}://{access.address(port, to_call=True)}"
        if access.grpc_port is not None:
            rpc = GrpcPort(service, access.max_body, has_key)
            pair = (
                (Path(str(access.tls_key)).read_bytes(), Path(str(access.tls_cert)).read_bytes())
                if tls
                else None
            )
            port = await self._bound(
                rpc.start(access.address(access.grpc_port), pair), access.grpc_port, "grpc"
            )
            self._drains.append(partial(rpc.drain, patience))
            self.grpc_address = access.address(port, to_call=True)
        if not has_key and not _is_loopback(access.host) and "TOOLKIT_IN_IMAGE" not in os.environ:
            progress.warn(f"Anyone who can reach {access.host} can call it. --api-key limits that.")

    async def _bound(self, binding: Awaitable[int], port: int, kind: str) -> int:
        try:
            return await binding
        except OSError as error:
            cause = (
                os.strerror(error.errno) if error.errno and error.errno > 0 else first_words(error)
            )
            raise SystemFault(
                f"Cannot listen on {self._access.address(port)}: {cause}.",
                f"Choose another --{kind}-port or --host.",
            ) from None

    async def close(self) -> None:
        await asyncio.gather(*(drain() for drain in self._drains))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
