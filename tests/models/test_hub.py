"""The real Hub client against a small server on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from tests import tiny
from tests.waiting import wait_until
from toolkit.errors import InputError
from toolkit.models.sources.onnx_repositories import chosen_file

CONTENT = bytes(range(256)) * 100_000
CHECKSUM = hashlib.sha256(CONTENT).hexdigest()
COMMIT = "c" * 40
FETCH = (
    "import sys; from toolkit.models.sources.hub import download_pinned\n"
    f"print(download_pinned('owner/tiny', '{COMMIT}', {{'weights': sys.argv[1]}}))"
)


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as the repositories owner/tiny and, by its old id, old-tiny."""

    def do_HEAD(self):
        server = self.server
        server.requests += 1
        if server.is_silent:
            self.rfile.read(1)
            return None
        path = self.path.partition("?")[0].replace("/old-tiny/", "/owner/tiny/")
        name = path.removeprefix(f"/owner/tiny/resolve/{server.commit}/")
        content = server.files.get(name)
        if path.startswith("/api/models/owner/tiny/revision/"):
            siblings = [{"rfilename": own} for own in server.files]
            content = json.dumps({"id": "owner/tiny", "sha": server.commit, "siblings": siblings})
            content = content.encode()
        elif content and self.command == "GET":
            server.downloads.append(name)
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", server.commit)
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD() or b""
        if self.server.stall:
            self.server.stall = False
            self.wfile.write(content[: len(content) // 2])
            self.server.halfway.set()
            self.rfile.read(1)
        else:
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def users_cache(tmp_path, monkeypatch):
    """Where the Hugging Face libraries keep their files if no variable names a place."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "huggingface" / "hub"


@pytest.fixture
def hub(home, users_cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.commit, server.is_silent = {"weights": CONTENT}, COMMIT, False
        server.requests, server.downloads = 0, []
        server.stall, server.halfway = False, threading.Event()
        server.handle_error = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


def cache_as_the_user_would(hub, cache, repository="owner/tiny"):
    """Fill a cache with the real client, and return its files' contents."""
    for name in hub.files:
        hf_hub_download(repository, name, revision=hub.commit, cache_dir=cache, endpoint=hub.url)
    (refs := cache / f"models--{repository.replace('/', '--')}" / "refs").mkdir(exist_ok=True)
    (refs / "main").write_text(hub.commit)
    hub.requests, hub.downloads = 0, []
    return contents(cache)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def onnx_repository(**config):
    config = {"architectures": ["BertForSequenceClassification"], **config}
    config |= {"id2label": {"1": "yes", "0": "no"}, "max_position_embeddings": 12}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": tiny.tokenizer().to_str().encode(),
        "onnx/model.onnx": tiny.text_net().SerializeToString(),
        "onnx/model_wide.onnx": tiny.text_net(width=48).SerializeToString(),
    }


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
    assert hub.downloads == ["weights"]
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
def test_no_network(cli, home, users_cache, closed_port, model):
    ran = cli("get", model, env={"HF_ENDPOINT": f"http://127.0.0.1:{closed_port}"})
    ran.refused(3, "could not be downloaded", "network")
    assert len(ran.err.splitlines()) < 8
    assert not list(home.glob("store/*"))


def test_a_damaged_file_in_the_users_cache_is_neither_used_nor_changed(hub, users_cache):
    cache_as_the_user_would(hub, users_cache)
    blob = next(users_cache.glob("*/snapshots/*/weights")).resolve()
    blob.chmod(0o644)
    blob.write_bytes(b"damaged")
    assert weights_from(start()).read_bytes() == CONTENT
    assert blob.read_bytes() == b"damaged"


def test_a_repository_of_onnx_files_brings_its_task_tokenizer_and_labels(hub, cli):
    hub.files = onnx_repository(problem_type="multi_label_classification")
    text = "a warm film"
    ran = cli("run", "owner/tiny", text, "a " * 30, "--json")
    ids = np.array([tiny.tokenizer().encode(text).ids])
    (logits,) = tiny.bare_run(tiny.text_net(), {"input_ids": ids, "attention_mask": ids * 0 + 1})
    scores = {own["label"]: own["score"] for own in ran.json["predictions"][0]["top"]}
    assert [scores["no"], scores["yes"]] == pytest.approx(1 / (1 + np.exp(-logits.ravel())), 1e-3)
    assert "12 tokens" in ran.err
    assert "onnx/model_wide.onnx" not in hub.downloads
    # Offline, a file that is not cached is not replaced by one that is.
    other = "run", "owner/tiny", text, "--file", "model_wide.onnx"
    cli(*other, env={"HF_HUB_OFFLINE": "1"}).refused(3, "could not be downloaded")


def test_file_chooses_a_graph_and_its_external_weights_come_with_it(hub, cli, tmp_path):
    hub.files = onnx_repository()
    options = {"save_as_external_data": True, "location": "weights.bin"}
    onnx.save(tiny.text_net(width=48), tmp_path / "split.onnx", **options)
    hub.files |= {f"big/{n}": (tmp_path / n).read_bytes() for n in ("split.onnx", "weights.bin")}
    options = "--file", "split.onnx", "--variant", "float", "--output", tmp_path / "out"
    got = cli("get", "owner/tiny", *options)
    assert got.code == 0, got.err
    assert hub.downloads == ["config.json", "tokenizer.json", "big/split.onnx", "big/weights.bin"]
    source = json.loads((tmp_path / "out" / "bundle.json").read_text())["source"]
    assert (source["name"], source["revision"]) == ("owner/tiny/big/split.onnx", COMMIT)


def test_a_manifest_can_choose_a_file_in_a_folder(cli, tmp_path):
    for name, content in onnx_repository().items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    (tmp_path / "mine.toml").write_text('path = "clone"\nfile = "model_wide.onnx"\n')
    (tmp_path / "own.txt").write_text("bad\ngood\n")
    arguments = "run", "mine", "a warm film", "--labels", tmp_path / "own.txt", "--json"
    (prediction,) = cli(*arguments, env={"TOOLKIT_ZOO": str(tmp_path)}).json["predictions"]
    assert {own["label"] for own in prediction["top"]} == {"bad", "good"}


def test_which_onnx_file_is_meant():
    files = ["a/q.onnx", "b/q.onnx", "b/r.onnx", "config.json"]
    assert chosen_file("it", [*files, "onnx/model.onnx"], None) == "onnx/model.onnx"
    assert chosen_file("it", files[2:], None) == chosen_file("it", files, "r.onnx") == "b/r.onnx"
    assert chosen_file("it", files, "./a/q.onnx") == "a/q.onnx"
    for wanted, message in [(None, "3 ONNX.*--file"), ("q.onnx", "2 ONNX"), ("b/r", "b/r.onnx")]:
        with pytest.raises(InputError, match=message):
            chosen_file("it", files, wanted)


def test_the_users_cache_serves_whatever_the_hub_does_and_survives_clean(hub, cli, users_cache):
    hub.files = onnx_repository()
    before = cache_as_the_user_would(hub, users_cache)

    def label(model="owner/tiny", **env):
        return cli("run", model, "good", "--json", env=env).json["predictions"][0]["label"]

    want = label(HF_HUB_OFFLINE="1")
    assert not hub.requests
    hub.is_silent = True
    assert label() == want
    hub.is_silent = False
    # A newer commit with the same files, and the same model under its id with no owner.
    assert label("old-tiny", HF_HUB_CACHE=str(users_cache.with_name("empty"))) == want
    hub.commit, hub.downloads = "d" * 40, []
    assert label() == want
    assert not hub.downloads
    assert cli("clean").code == 0
    assert contents(users_cache) == before


@pytest.mark.parametrize(("variable", "inside"), [("HF_HOME", "hub"), ("HF_HUB_CACHE", "")])
def test_a_named_cache_gets_the_downloads_even_where_clean_looks(hub, cli, home, variable, inside):
    env = {variable: str(home / "downloads" / "mine")}
    weights = weights_from(start(**env)).resolve()
    assert weights.is_relative_to(home / "downloads" / "mine" / inside)
    (home / "locks" / "home.lock").touch()
    assert "is kept" in cli("clean", env=env).err
    assert weights.read_bytes() == CONTENT


def test_a_mistyped_zoo_name_is_not_looked_up(hub, cli):
    cli("get", "resnet5").refused(2, "Did you mean 'resnet50'")
    assert not hub.requests
    cli("get", "bert-base-absent").refused(2, "no model named")
    assert hub.requests == 1


def test_one_gguf_file_of_a_repository_is_chosen_and_fetched(hub, cli):
    hub.files = {"tiny-Q4_0.gguf": b"not one", "tiny-Q8_0.gguf": b"nor this", "README.md": b"Hi"}
    cli("run", "owner/tiny", "Hi").refused(2, "tiny-Q4_0.gguf, tiny-Q8_0.gguf")
    cli("run", "owner/tiny", "Hi", "--file", "tiny-Q8_0.gguf").refused(2, "start as a GGUF file")
    assert hub.downloads == ["tiny-Q8_0.gguf"]


def test_a_project_keeps_to_its_locked_commit_until_it_is_updated(hub, cli, tmp_path, monkeypatch):
    hub.files, asked = onnx_repository(), []
    monkeypatch.setattr(Hub, "log_request", lambda self, *_: asked.append(self.path))
    (tmp_path / "toolkit.toml").write_text('[models.tiny]\nsource = "owner/tiny"\n')

    def locked_commit(*options, **env):
        asked.clear()
        assert cli("apply", tmp_path, "--json", *options, env=env).json
        return json.loads((tmp_path / "toolkit.lock").read_text())["models"]["tiny"]["revision"]

    assert locked_commit() == COMMIT
    locked_commit("--locked", TOOLKIT_HOME=str(tmp_path / "fresh"))
    assert asked and all(COMMIT in path for path in asked)
    hub.commit = "d" * 40
    assert locked_commit() == COMMIT and not asked
    assert locked_commit("--update", "tiny") == "d" * 40
