import base64
import gzip
import json

import numpy as np
import pytest
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

import toolkit
from tests import tiny
from tests.serving.servers import ANY_PORTS, ask, request

PHOTO = np.zeros((1, 3, 16, 16), np.float32)
INFER, WORDS = "/v2/models/colours/infer", "/v1/models/words:predict"


def changed(**fields):
    return {"inputs": [request(photo=PHOTO)["inputs"][0] | fields]}


def test_predictions_are_the_pipelines(server, colours, colour_bundle, text_bundle):
    texts = ["a good film", "not funny and dull"]
    with toolkit.pipeline(model=text_bundle.path) as classify:
        assert ask(server.url, WORDS, {"instances": texts}) == (
            200,
            {"predictions": classify(texts)},
        )
        body = {"instances": texts, "parameters": {"top_k": 2}}
        assert ask(server.url, WORDS, body)[1]["predictions"] == classify(texts, top_k=2)
    photo = next(colours.data.glob("green/*"))
    with toolkit.pipeline(model=colour_bundle.path) as classify:
        wanted = 200, {"predictions": [classify(photo, top_k=1)]}
    path, content = "/v1/models/colours:predict?top_k=1", photo.read_bytes()
    assert ask(server.url, path, content) == wanted
    assert (
        ask(server.url, path, {"instances": [{"b64": base64.b64encode(content).decode()}]})
        == wanted
    )


def test_a_photo_is_never_a_path_or_an_address(server, colours, closed_port):
    for instance in (
        str(next(colours.data.glob("red/*"))),
        f"http://127.0.0.1:{closed_port}/a.png",
    ):
        status, body = ask(server.url, "/v1/models/colours:predict", {"instances": [instance]})
        assert (status, "b64" in body["error"]) == (400, True)


def test_rows_and_bare_tensors_are_instances_too(tmp_path):
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression().fit([[0.0, 1], [1, 0]], ["up", "right"])
    dense = tiny.save(tiny.dense(np.eye(2)[::-1]), tmp_path / "swap.onnx")
    with toolkit.Server(
        [fitted, dense], name="rows,swap", backend="sklearn,numpy", **ANY_PORTS
    ) as own:
        found = ask(own.url, "/v1/models/rows:predict", {"instances": [[0, 9], [9, 0]]})[1]
        assert [row["label"] for row in found["predictions"]] == ["up", "right"]
        assert ask(own.url, "/v1/models/swap:predict", {"instances": [[1, 2]]})[1] == {
            "predictions": [[2, 1]]
        }
        tensor = {"name": "X", "datatype": "FP64", "shape": [1, 2], "data": [0, 9]}
        label = ask(own.url, "/v2/models/rows/infer", {"inputs": [tensor]})[1]["outputs"][0]
        assert (label["datatype"], label["data"]) == ("BYTES", ["up"])


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "phrase"),
    [
        (INFER, b"{", {}, 400, "not valid JSON"),
        (INFER, b"[" * 5000, {}, 400, "not valid JSON"),
        (INFER, b"[]", {}, 400, "not a JSON object"),
        (INFER, {}, {}, 400, "lacks the input photo"),
        (INFER, {"inputs": 3}, {}, 400, "must be a list"),
        (INFER, changed(name="other"), {}, 400, "no input 'other'"),
        (INFER, changed(datatype="FP64"), {}, 400, "takes FP32"),
        (INFER, changed(shape=[1, 3, 8, 32], data=[0] * 768), {}, 400, "1x3x8x32"),
        (INFER, changed(shape=[0, 3, 16, 16], data=[]), {}, 400, "0x3x16x16"),
        (INFER, changed() | {"outputs": [{"name": "y"}]}, {}, 400, "no output 'y'"),
        (INFER, changed() | {"id": 5}, {}, 400, "'id'"),
        (INFER, changed(), {"Inference-Header-Content-Length": "99999"}, 400, "not a length"),
        (INFER, b"plain", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (INFER, bytes(2 << 20), {}, 413, "over the limit"),
        (INFER, gzip.compress(bytes(2 << 20)), {"Content-Encoding": "gzip"}, 413, "decompressed"),
        (
            "/v2/models/words/infer",
            request(**tiny.tokens([2, 9999])),
            {},
            400,
            "out of data bounds",
        ),
        ("/v2/models/nothing/infer", {}, {}, 404, "colours, words"),
        ("/v2/nothing", None, {}, 404, "/openapi.json"),
        (INFER, None, {}, 405, "GET"),
        (WORDS, {"instances": []}, {}, 400, "'instances'"),
        (WORDS, {"instances": ["a", None]}, {}, 400, "row 1"),
        (WORDS, {"instances": ["a"], "parameters": {"topk": 1}}, {}, 400, "top_k"),
        (WORDS, b'{"instances": ' + b"[" * 99 + b"]" * 99 + b"}", {}, 400, "nested deeper"),
        ("/v1/models/colours:predict", b"no photo", {}, 400, "The content"),
        ("/v2/repository/models/colours/unload", b"", {}, 403, "--allow-load"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_a_bad_request_is_told_its_fault(server, path, body, headers, status, phrase):
    found, document = ask(server.url, path, body, headers)
    assert (found, phrase in document["error"]) == (status, True), document
    assert ask(server.url, INFER, request(photo=PHOTO))[0] == 200


def test_metrics_count_each_models_requests(server):
    def counts():
        families = text_string_to_metric_families(ask(server.url, "/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return {
            s.labels["model"]: s.value for s in samples if s.name == "toolkit_request_seconds_count"
        }

    before = counts()
    ask(server.url, INFER, request(photo=PHOTO))
    assert counts() == {**before, "colours": before["colours"] + 1}


def test_the_description_is_valid_and_each_route_in_it_answers(server):
    document = ask(server.url, "/openapi.json")[1]
    validate(json.loads(json.dumps(document)))
    for path in (path for path, verbs in document["paths"].items() if "get" in verbs):
        # /info describes only an embedding model or a reranker.
        status = 400 if path == "/info" else 200
        assert ask(server.url, path.format(name="words", version=1))[0] == status, path
