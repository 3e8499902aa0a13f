"""Writing a multi-platform index to a registry, which the engine's API cannot do."""

import hashlib
import ipaddress
import json
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.request import parse_http_list, parse_keqv_list

import requests
from docker import auth
from docker.errors import DockerException

from toolkit import progress
from toolkit.deploy.references import name_and_tag
from toolkit.errors import SystemFault, first_words

_DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
_OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_OCI_INDEX = "application/vnd.oci.image.index.v1+json"
_CERTIFICATES = Path("/etc/docker/certs.d")
_SECONDS = 60


def push_index(reference: str, digests: Mapping[str, str], settings: Mapping[str, Any]) -> str:
    """Point `reference` at the pushed manifest of each architecture. Return the index's digest.

    `settings` is the engine's `RegistryConfig`, which says which registries it reaches without TLS.
    """
    name, tag = name_and_tag(reference)
    try:
        with progress.step(f"Pushing the index {reference}"), requests.Session() as session:
            repository = _Repository(session, name, settings)
            manifests = [_entry(repository, arch, digest) for arch, digest in digests.items()]
            is_dockers = all(own["mediaType"] == _DOCKER_MANIFEST for own in manifests)
            kind = _DOCKER_INDEX if is_dockers else _OCI_INDEX
            body = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": manifests})
            repository.call("PUT", tag, {"Content-Type": kind}, body.encode())
    except (requests.RequestException, LookupError, ValueError, DockerException) as error:
        raise SystemFault(
            f"The index {reference} could not be pushed: {first_words(error)}.",
            "Its images were pushed. Check `docker login` and try again, or join them with "
            "`docker buildx imagetools create`.",
        ) from error
    return f"sha256:{hashlib.sha256(body.encode()).hexdigest()}"


def _entry(repository: "_Repository", arch: str, digest: str) -> dict[str, Any]:
    accepted = ", ".join((_DOCKER_MANIFEST, _OCI_MANIFEST, _DOCKER_INDEX, _OCI_INDEX))
    response = repository.call("GET", digest, {"Accept": accepted})
    # BuildKit may wrap an image in an index of its own, beside an attestation.
    if inner := response.json().get("manifests"):
        return dict({own["platform"]["architecture"]: own for own in inner}[arch])
    return {
        "mediaType": response.headers["Content-Type"].partition(";")[0],
        "size": len(response.content),
        "digest": digest,
        "platform": {"architecture": arch, "os": "linux"},
    }


class _Repository:
    """The manifests of one repository, reached with the credentials of `docker login`."""

    def __init__(self, session: requests.Session, name: str, settings: Mapping[str, Any]) -> None:
        self._session = session
        self._registry, path = auth.resolve_repository_name(name)
        is_hub = self._registry == auth.INDEX_NAME
        self._path = f"library/{path}" if is_hub and "/" not in path else path
        host = f"registry-1.{self._registry}" if is_hub else self._registry
        self._url, self._authorization = f"https://{host}/v2/", ""
        self._verify: bool | str = str(next((_CERTIFICATES / host).glob("*.crt"), "")) or True
        if _is_insecure(host, settings):
            self._verify = True
            try:
                self._send("GET", self._url, {})
            except (requests.exceptions.SSLError, requests.ConnectionError):
                self._url = f"http://{host}/v2/"

    def call(
        self, method: str, reference: str, headers: dict[str, str], body: bytes | None = None
    ) -> requests.Response:
        url = f"{self._url}{self._path}/manifests/{reference}"
        response = self._send(method, url, headers, body)
        if response.status_code == requests.codes.unauthorized:
            self._authorization = self._answer(response.headers["WWW-Authenticate"])
            response = self._send(method, url, headers, body)
        response.raise_for_status()
        return response

    def _send(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> requests.Response:
        # As a header, it would be replaced by any entry for the host in ~/.netrc.
        def authorize(request: Any) -> Any:
            if self._authorization:
                request.headers["Authorization"] = self._authorization
            return request

        options: dict[str, Any] = {"auth": authorize, "verify": self._verify, "timeout": _SECONDS}
        return self._session.request(method, url, headers=headers, data=body, **options)

    def _answer(self, challenge: str) -> str:
        """Return the Authorization header that a registry's challenge asks for."""
        saved = auth.load_config().resolve_authconfig(self._registry) or {}
        login = {key.lower(): value for key, value in saved.items()}
        pair = (login.get("username") or "").encode(), (login.get("password") or "").encode()
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() == "basic":
            return f"Basic {b64encode(b':'.join(pair)).decode()}"
        fields = parse_keqv_list(parse_http_list(rest))
        query = {
            "service": fields.get("service", ""),
            "scope": f"repository:{self._path}:pull,push",
        }
        options: dict[str, Any] = {"verify": self._verify, "timeout": _SECONDS}
        if token := login.get("identitytoken"):
            query |= {"grant_type": "refresh_token", "refresh_token": token, "client_id": "toolkit"}
            response = self._session.post(fields["realm"], data=query, **options)
        else:
            options["auth"] = pair if any(pair) else None
            response = self._session.get(fields["realm"], params=query, **options)
        response.raise_for_status()
        return f"Bearer {response.json().get('token') or response.json()['access_token']}"


def _is_insecure(host: str, settings: Mapping[str, Any]) -> bool:
    """Say whether the engine would talk to this registry without TLS."""
    name = host.partition(":")[0]
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        networks = map(ipaddress.ip_network, settings.get("InsecureRegistryCIDRs") or ())
        if address.is_loopback or any(address in network for network in networks):
            return True
    listed = (settings.get("IndexConfigs") or {}).get(host, {})
    return name == "localhost" or listed.get("Secure") is False
