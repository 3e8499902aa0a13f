import os
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import trustme

import toolkit
from tests import tiny
from tests.serving.servers import ANY_PORTS, ask, request, running, slow_net, slowly, workers_of
from tests.waiting import is_alive, wait_until
from toolkit.errors import InputError
from toolkit.hardware import plan_layout


@pytest.mark.parametrize("name", ["photos", "texts"])
def test_it_is_on_loopback_and_its_curl_command_works(colour_bundle, text_bundle, name):
    env = {**os.environ, "TOOLKIT_API_KEY": "s3cret", "no_proxy": "*"}
    with running({"photos": colour_bundle, "texts": text_bundle}[name].path, env=env) as (
        process,
        _,
        line,
    ):
        listening = psutil.Process(process.pid).net_connections()
        assert {own.laddr.ip.removeprefix("::ffff:") for own in listening} == {"127.0.0.1"}
        ran = subprocess.run(
            line.partition("Try: ")[2], shell=True, env=env, capture_output=True, text=True
        )
        assert '"label":' in ran.stdout
        assert "s3cret" not in line
        workers = workers_of(process.pid)
    wait_until(lambda: not any(map(is_alive, workers)))


def test_sigterm_finishes_what_was_accepted(tmp_path):
    with (
        running(slow_net(tmp_path / "slow.onnx"), "--instances=1") as (process, url, _),
        ThreadPoolExecutor() as pool,
    ):
        (worker,) = workers_of(process.pid)
        worker.suspend()
        calls = [
            pool.submit(ask, url, "/v2/models/slow/infer", request(**slowly(n))) for n in (5, 6, 7)
        ]
        wait_until(
            lambda: b'toolkit_queue_length{model="slow",version="1"} 2' in ask(url, "/metrics")[1]
        )
        process.send_signal(signal.SIGTERM)
        wait_until(
            lambda: all(c.status != "LISTEN" for c in psutil.Process(process.pid).net_connections())
        )
        worker.resume()
        assert [call.result()[1]["outputs"][0]["data"][0] for call in calls] == [5, 6, 7]
        assert process.wait() == 0
        assert not is_alive(worker)


def test_the_key_and_tls_guard_both_ports(colour_bundle, tmp_path, monkeypatch):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    for name, pem in (
        ("ca", authority.cert_pem),
        ("cert", issued.cert_chain_pems[0]),
        ("key", issued.private_key_pem),
    ):
        pem.write_to_path(tmp_path / name)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    files = {"tls_cert": tmp_path / "cert", "tls_key": tmp_path / "key"}
    with toolkit.Server(colour_bundle.path, api_key="s3cret", **files, **ANY_PORTS) as server:
        context = ssl.create_default_context()
        assert ask(server.url, "/v2/health/ready", context=context)[0] == 200
        for path in ("/v2/models/colours", "/metrics", "/nothing"):
            assert ask(server.url, path, headers={"X-API-Key": "wrong"}, context=context)[0] == 401
        for url in (server.url, f"grpcs://{server.grpc_address}"):
            assert toolkit.bench(url=url, api_key="s3cret", duration=0.1).rows[0].load.failures == 0
            with pytest.raises(InputError, match="API key"):
                toolkit.bench(url=url)
            with pytest.raises(toolkit.SystemFault, match="does not answer"):
                toolkit.bench(url=url.replace("s://", "://"), api_key="s3cret")


@pytest.mark.parametrize("kind", ["http", "grpc"])
def test_a_port_in_use_is_named(cli, colour_bundle, kind):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = "--http-port=0", "--grpc-port=0", f"--{kind}-port={taken.getsockname()[1]}"
        cli("serve", colour_bundle.path, *ports).refused(3, "Cannot listen", f"--{kind}-port")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"name": "a/b"}, "name"),
        ({"name": "a,a"}, "share a name"),
        ({"tls_key": "x"}, "both"),
        ({"api_key": ""}, "empty"),
    ],
)
def test_bad_options_are_refused(colour_bundle, options, phrase):
    with pytest.raises(InputError, match=phrase):
        toolkit.Server(colour_bundle.path, **options, **ANY_PORTS)


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [("config.pbtxt", "\n", "x"), ("Config.TOML", '[[inputs]]\nname = "in"\nshape = [2]', "in")],
)
def test_a_config_may_be_empty_or_named_in_capitals(tmp_path, file, text, name):
    (tmp_path / "net/1").mkdir(parents=True)
    tiny.save(tiny.dense(np.eye(2)), tmp_path / "net/1/model.onnx")
    (tmp_path / "net" / file).write_text(text)
    with toolkit.Server(repository=tmp_path, **ANY_PORTS) as server:
        assert ask(server.url, "/v2/models/net")[1]["inputs"][0]["name"] == name


def test_a_repository_in_amds_and_tritons_layouts(tmp_path):
    root = tmp_path / "models"
    for place, factor in (("amd/1", 2), ("triton/2", 3), ("triton/10", 4), ("../outside/1", 5)):
        (root / place).mkdir(parents=True)
        model = tiny.dense(factor * np.eye(2))
        tiny.save(model, root / place / "model.onnx")
    (root / "amd/config.toml").write_text(
        'platform = "onnx_onnxv1"\n[[inputs]]\nname = "in"\ndatatype = "FP32"\nshape = [2]\n'
        '[[outputs]]\nname = "out"\ndatatype = "FP32"\nshape = [2]\n'
    )
    (root / "triton/config.pbtxt").write_text(
        'platform: "onnxruntime_onnx" max_batch_size: 8 dynamic_batching { }\n'
        'input [ { name: "x" data_type: TYPE_FP32 dims: [ 2 ] } ]\n'
        "instance_group [ { count: 1, kind: KIND_CPU } ]\n"
    )
    (root / "broken/1").mkdir(parents=True)
    (root / "broken/1/model.onnx").write_text("no model")
    (root / "linked").symlink_to(tmp_path / "outside")
    with toolkit.Server(repository=root, allow_load=True, **ANY_PORTS) as server:

        def answer(path, **inputs):
            (output,) = ask(server.url, f"/v2/models/{path}/infer", request(**inputs))[1]["outputs"]
            return output["name"], output["data"]

        x = np.ones((1, 2), np.float32)
        assert answer("amd", **{"in": x}) == ("out", [2, 2])
        assert [answer(path, x=x)[1][0] for path in ("triton", "triton/versions/2")] == [4, 3]
        index = {own["name"]: own for own in ask(server.url, "/v2/repository/index", b"")[1]}
        assert "not an ONNX model" in index["broken"]["reason"]
        assert "out of the repository" in index["linked"]["reason"]
        assert ask(server.url, "/v2/health/ready")[0] == 200
        for name in ("..%2Foutside", "%2E%2E", "linked"):
            assert ask(server.url, f"/v2/repository/models/{name}/load", b"")[0] in (403, 404)

        tiny.save(tiny.dense(7 * np.eye(2)), root / "amd/1/model.onnx")
        assert ask(server.url, "/v2/repository/models/amd/load", b"")[0] == 200
        assert answer("amd", **{"in": x})[1] == [7, 7]
        assert len(workers_of()) == 3 * plan_layout(toolkit.detect(), None, "auto").instances
