"""Where a server listens, who may call it, and the opening and closing of its two ports."""

import asyncio
import ipaddress
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from toolkit import progress
from toolkit.errors import InputError, SystemFault, first_words
from toolkit.protocol import require_serve_extra
from toolkit.serving.catalog import Catalog

HTTP_PORT, GRPC_PORT = 8998, 50051
MAX_BODY_BYTES = 64 << 20

# The address by which a client on this machine reaches a server that listens on every interface.
_LOCAL_ADDRESSES = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}


def every_interface() -> str:
    """Return the address that stands for all of this machine's, with IPv6 if the kernel has it."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


@dataclass(frozen=True)
class PortSettings:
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
        if self.has_ports:
            require_serve_extra("Serving", "prometheus_client")

    @property
    def has_ports(self) -> bool:
        return (self.http_port, self.grpc_port) != (None, None)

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
    def __init__(self, settings: PortSettings) -> None:
        self._settings = settings
        self._stops: list[Callable[[], Awaitable[None]]] = []
        self.url: str | None = None
        self.grpc_address: str | None = None

    async def open(self, catalog: Catalog, grace_seconds: float) -> None:
        """Start listening. At the end, gRPC calls in progress get `grace_seconds` to finish."""
        settings, host = self._settings, self._settings.host
        if not settings.has_ports:
            return
        # A server with no ports works without the libraries that these modules import.
        from toolkit.serving.api.service import Service

        service = Service(catalog, settings.api_key, settings.allow_load)
        if (port := settings.http_port) is not None:
            from toolkit.serving.api.http_port import HttpPort

            http, tls = HttpPort(service, settings.max_body), settings.tls_context()
            address = await self._bind(http.start(host, port, tls), port, "--http-port")
            self.url = f"{'https' if tls else 'http'}://{address}"
            self._stops.append(http.stop)
        if (port := settings.grpc_port) is not None:
            from toolkit.serving.api.grpc_port import GrpcPort

            rpc = GrpcPort(service, settings.max_body)
            starting = rpc.start(_address(host, port), settings.tls_key, settings.tls_cert)
            self.grpc_address = await self._bind(starting, port, "--grpc-port")
            self._stops.append(partial(rpc.stop, grace_seconds))
        if not (settings.api_key or _is_loopback(host) or "TOOLKIT_IN_IMAGE" in os.environ):
            progress.warn(f"Anyone who can reach {host} can call it. --api-key limits that.")

    async def _bind(self, starting: Awaitable[int], port: int, option: str) -> str:
        """Wait for a port to start, and return the address that a local client should call."""
        host = self._settings.host
        try:
            return _address(_LOCAL_ADDRESSES.get(host, host), await starting)
        except OSError as error:
            code = error.errno or 0
            cause = os.strerror(code) if code > 0 else first_words(error)
            raise SystemFault(
                f"Cannot listen on {_address(host, port)}: {cause}.",
                f"Choose another {option} or --host.",
            ) from None

    async def close(self) -> None:
        await asyncio.gather(*(stop() for stop in self._stops))


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
