"""The real Hub client against a small server on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.waiting import wait_until

CONTENT = bytes(range(256)) * 100_000
CHECKSUM = hashlib.sha256(CONTENT).hexdigest()
COMMIT = "c" * 40
FETCH = (
    "import sys; from toolkit.models.sources.hub import download_pinned\n"
    f"print(download_pinned('owner/tiny', '{COMMIT}', {{'weights': sys.argv[1]}}))"
)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        found = self.path == f"/owner/tiny/resolve/{COMMIT}/weights"
        self.send_response(200 if found else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{CHECKSUM}"')
        self.send_header("Content-Length", str(len(CONTENT) * found))
        self.end_headers()
        return found

    def do_GET(self):
        if not self.do_HEAD():
            return
        self.server.downloads += 1
        if self.server.stall:
            self.server.stall = False
            self.wfile.write(CONTENT[: len(CONTENT) // 2])
            self.server.halfway.set()
            self.rfile.read(1)
        else:
            self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(home, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads, server.stall, server.halfway = 0, False, threading.Event()
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


def start(checksum=CHECKSUM, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, "-c", FETCH, checksum], env=os.environ | env, text=True, **pipes
    )


def weights_from(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return Path(out.strip(), "weights")


def test_two_runs_download_once_and_a_third_needs_no_network(hub, closed_port):
    assert all(weights_from(run).read_bytes() == CONTENT for run in [start(), start()])
    assert hub.downloads == 1
    assert weights_from(start(HF_ENDPOINT=f"http://127.0.0.1:{closed_port}")).exists()


def test_the_run_after_a_kill_succeeds_and_leaves_no_scraps(hub, home):
    hub.stall = True
    with start() as killed:
        wait_until(hub.halfway.is_set)
        killed.kill()
    assert weights_from(start()).read_bytes() == CONTENT
    assert not list(home.rglob("*.incomplete"))


def test_a_file_damaged_on_disk_is_fetched_again(hub):
    path = weights_from(start()).resolve()
    path.chmod(0o644)
    path.write_bytes(CONTENT[::-1])
    assert weights_from(start()).read_bytes() == CONTENT


def test_other_content_than_the_zoos_is_refused(hub):
    assert "does not match the zoo's checksum" in start("0" * 64).communicate()[1]


def test_an_unknown_hub_id(hub, cli):
    cli("get", "owner/absent").refused(2, "owner/absent", "HF_TOKEN")


@pytest.mark.parametrize("model", ["resnet50", "owner/tiny"])
def test_no_network(cli, home, closed_port, model):
    ran = cli("get", model, env={"HF_ENDPOINT": f"http://127.0.0.1:{closed_port}"})
    ran.refused(3, "could not be downloaded", "network")
    assert len(ran.err.splitlines()) < 8
    assert not list(home.glob("store/*"))
