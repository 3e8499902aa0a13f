"""Pushing an index to a registry that hands out tokens, as the public ones do."""

import json
import threading
from base64 import b64encode
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from toolkit.deploy.registry import push_index
from toolkit.errors import SystemFault

OCI = "application/vnd.oci.image.manifest.v1+json"
LOGIN = b64encode(b"me:secret").decode()


class Registry(BaseHTTPRequestHandler):
    def handle(self):
        # A client that tries TLS first is turned away at once.
        if self.rfile.peek(1)[:1] != b"\x16":
            super().handle()

    def do_GET(self):
        url, given = urlsplit(self.path), self.headers["Authorization"]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if url.path == "/token":
            is_right = parse_qs(url.query)["scope"] == ["repository:team/net:pull,push"]
            self.answer(200 if is_right and given == f"Basic {LOGIN}" else 401, b'{"token": "t"}')
        elif given != "Bearer t":
            self.answer(401, b"")
        else:
            self.server.stored[self.command, self.path] = self.headers["Content-Type"], body
            self.answer(200, b'{"layers": []}')

    do_PUT = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", OCI)
        realm = f"http://{self.headers['Host']}/token"
        self.send_header("WWW-Authenticate", f'Bearer realm="{realm}",service="test"')
        self.end_headers()
        self.wfile.write(body)


def test_an_index_is_pushed_with_a_token_for_dockers_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    digests = {"amd64": f"sha256:{'a' * 64}", "arm64": f"sha256:{'b' * 64}"}
    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        server.stored, host = {}, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            (tmp_path / "config.json").write_text("{}")
            with pytest.raises(SystemFault, match=r"(?s)401.*docker login"):
                push_index(f"{host}/team/net:1", digests, {})
            (tmp_path / "config.json").write_text(json.dumps({"auths": {host: {"auth": LOGIN}}}))
            digest = push_index(f"{host}/team/net:1", digests, {})
        finally:
            server.shutdown()
    kind, body = server.stored["PUT", "/v2/team/net/manifests/1"]
    assert kind == "application/vnd.oci.image.index.v1+json"
    assert digest == f"sha256:{sha256(body).hexdigest()}"
    listed = json.loads(body)["manifests"]
    assert {own["platform"]["architecture"]: own["digest"] for own in listed} == digests
    assert {own["size"] for own in listed} == {len(b'{"layers": []}')}
