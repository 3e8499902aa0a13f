import grpc
import numpy as np
import pytest

from tests.serving.servers import ask, request
from toolkit.protocol.messages import SERVICE, message, write_tensors

PREDICT = "/v1/models/words:predict"
PHOTO = {"photo": np.zeros((1, 3, 16, 16), np.float32)}


@pytest.mark.parametrize(
    "body",
    [
        {"query": "good", "instances": ["a film"]},
        {"query": "good", "texts": ["a film"]},
        {"instances": [{"query": "a", "text": "film"}]},
        {"instances": [{"query": "a", "passage": "film"}]},
    ],
)
def test_a_query_that_the_model_would_not_see_is_refused(server, body):
    status, answer = ask(server.url, PREDICT, body)
    assert status == 400
    assert "'query', which the model would not see" in answer["error"]


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"instances": ["good"], "top_k": 2}, "top_k"),
        ({"instances": [{"text": "good", "context": "a film"}]}, "context"),
        ({"instances": [{"text": "good", "review": "bad"}]}, "review"),
        ({"instances": [{"text": "good", "id": 7}], "signature_name": "serving_default"}, None),
    ],
)
def test_other_unused_keys_are_named_beside_the_predictions(server, body, key):
    _, answer = ask(server.url, PREDICT, body)
    warnings = answer.pop("warnings", [])
    assert [repr(key) in own for own in warnings] == ([True] if key else [])
    assert answer == ask(server.url, PREDICT, {"instances": ["good"]})[1]


def test_an_unused_parameter_of_an_inference_is_named_on_both_ports(server, colour_bundle):
    name, body = colour_bundle.info.name, request(**PHOTO)
    path = f"/v2/models/{name}/infer"
    assert "parameters" not in ask(server.url, path, body)[1]
    _, answer = ask(server.url, path, body | {"parameters": {"sequence_id": 4}})
    assert "'sequence_id'" in answer["parameters"]["warning"]
    sent = message("ModelInferRequest")(model_name=name)
    sent.parameters["sequence_id"].int64_param = 4
    write_tensors(PHOTO, sent.inputs, sent.raw_input_contents)
    with grpc.insecure_channel(server.grpc_address) as channel:
        reply = channel.unary_unary(f"/{SERVICE}/ModelInfer")(sent.SerializeToString())
    reply = message("ModelInferResponse").FromString(reply)
    assert "'sequence_id'" in reply.parameters["warning"].string_param
