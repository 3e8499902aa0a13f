"""The unmodified clients of Triton and KServe, with their default settings."""

import numpy as np
import pytest

import toolkit
from tests import tiny
from tests.serving.servers import ANY_PORTS

pytestmark = pytest.mark.real

TRITON = """
import importlib, sys
import numpy as np
from tritonclient.utils import InferenceServerException

kind, address, file = sys.argv[1:]
triton, case = importlib.import_module(f"tritonclient.{kind}"), np.load(file)
client, is_http = triton.InferenceServerClient(address), kind == "http"
plainly = {} if is_http else {"as_json": True}


def refused(call, phrase):
    try:
        call()
    except InferenceServerException as error:
        assert phrase in str(error), error
    else:
        raise AssertionError(phrase)


assert client.is_server_live() and client.is_server_ready()
assert client.get_server_metadata(**plainly)["name"] == "toolkit"
assert not client.is_model_ready("colours")
client.load_model("colours")
assert client.is_model_ready("colours") and client.is_model_ready("colours", "1")
metadata = client.get_model_metadata("colours", **plainly)
assert list(map(int, metadata["inputs"][0]["shape"])) == [-1, 3, 16, 16]
config = client.get_model_config("colours", **plainly)
assert config.get("config", config)["output"][0]["data_type"] == "TYPE_FP32"

photo = triton.InferInput("photo", [2, 3, 16, 16], "FP32").set_data_from_numpy(case["photo"])
squeezed = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "deflate"}
for options in ({}, squeezed if is_http else {"compression_algorithm": "gzip"}):
    result = client.infer("colours", [photo], request_id="r1", **options)
    np.testing.assert_allclose(result.as_numpy("scores"), case["scores"], atol=1e-5)
assert result.get_response(**plainly)["id"] == "r1"
two = triton.InferRequestedOutput("scores", class_count=2)
ranked = client.infer("colours", [photo], outputs=[two])
best = [int(own.split(b":")[1]) for own in ranked.as_numpy("scores")[:, 0]]
assert best == case["scores"].argmax(1).tolist()
if is_http:
    photo.set_data_from_numpy(case["photo"], binary_data=False)
    wanted = [triton.InferRequestedOutput("scores", binary_data=False)]
    result = client.async_infer("colours", [photo], outputs=wanted).get_result()
    np.testing.assert_allclose(result.as_numpy("scores"), case["scores"], atol=1e-5)
else:
    import queue

    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(result or error))
    client.async_stream_infer("colours", [photo])
    np.testing.assert_allclose(answers.get().as_numpy("scores"), case["scores"], atol=1e-5)
    client.stop_stream()

(stats,) = client.get_inference_statistics("colours", **plainly)["model_stats"]
assert (int(stats["inference_count"]), int(stats["inference_stats"]["success"]["count"])) == (8, 4)
refused(lambda: client.infer("colours", [photo], model_version="7"), "no version '7'")
refused(lambda: client.load_model("../colours"), "" if is_http else "no model named")
refused(lambda: client.load_model("colours", config="{}"), "no parameters")
client.unload_model("colours")
index = client.get_model_repository_index(**plainly)
assert (index if is_http else index["models"])[0]["state"] == "UNAVAILABLE"
"""
KSERVE = """
import asyncio, sys
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

url, address, case = sys.argv[1], sys.argv[2], np.load(sys.argv[3])


async def main():
    rest, rpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(address)
    assert await rest.is_server_live(url) and await rest.is_server_ready(url)
    assert await rest.is_model_ready(url, "colours")
    assert await rpc.is_server_live() and await rpc.is_model_ready("colours")
    for is_binary in (False, True):
        photo = InferInput("photo", [2, 3, 16, 16], "FP32")
        photo.set_data_from_numpy(case["photo"], binary_data=is_binary)
        request = InferRequest("colours", [photo])
        for found in (await rest.infer(url, request, "colours"), await rpc.infer(request)):
            np.testing.assert_allclose(found.outputs[0].as_numpy(), case["scores"], atol=1e-5)
    first = InferenceRESTClient(RESTConfig(protocol="v1"))
    assert await first.is_server_live(url) and await first.is_model_ready(url, "words")
    found = await first.infer(url, {"instances": ["a good film"]}, "words")
    assert found["predictions"][0]["label"] in ("no", "yes")


asyncio.run(main())
"""


@pytest.fixture
def case(colours, tmp_path):
    photo = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)
    np.savez(
        tmp_path / "case.npz", photo=photo, scores=tiny.bare_run(colours.model, {"photo": photo})
    )
    return tmp_path / "case.npz"


@pytest.mark.parametrize("kind", ["http", "grpc"])
def test_tritonclient(in_clients, colour_bundle, case, tmp_path, kind):
    toolkit.get(colour_bundle.path, variant="float", output=tmp_path / "models/colours")
    with toolkit.Server(
        repository=tmp_path / "models", allow_load=True, preload=False, **ANY_PORTS
    ) as own:
        in_clients(
            TRITON,
            kind,
            own.url.removeprefix("http://") if kind == "http" else own.grpc_address,
            case,
        )
        assert own.models == []


def test_kserves_client(in_clients, server, case):
    in_clients(KSERVE, server.url, server.grpc_address, case)
