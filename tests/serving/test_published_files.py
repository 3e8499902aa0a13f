from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import toolkit
from tests import tiny
from tests.published import bare_outputs, normal, saved, voice_detector
from tests.serving.servers import ANY_PORTS, ask, request

RATE = np.array(16000)


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    path = voice_detector(tmp_path_factory.mktemp("voice"))
    with toolkit.Server([path], **ANY_PORTS) as server:
        yield path, server.url


def test_concurrent_requests_get_their_own_states_back(voice):
    path, url = voice

    def check(seed):
        inputs = {
            "input": normal(2, 20, seed=seed),
            "state": normal(2, 2, 8, seed=seed),
            "sr": RATE,
        }
        _, answer = ask(url, "/v2/models/published/infer", request(**inputs))
        for own, want in zip(answer["outputs"], bare_outputs(path, **inputs).values(), strict=True):
            np.testing.assert_allclose(np.reshape(own["data"], own["shape"]), want, atol=1e-6)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(12)))


def test_each_instance_brings_its_own_state_and_rate(voice):
    (path, url), frames, state = voice, normal(2, 20), normal(2, 2, 8)
    instances = [
        {"input": frames[at].tolist(), "state": state[:, at].tolist(), "sr": rate}
        for at, rate in enumerate((16000, 8000))
    ]
    _, answer = ask(url, "/v1/models/published:predict", {"instances": instances})
    for at, own in enumerate(answer["predictions"]):
        want = bare_outputs(path, input=frames, state=state, sr=np.array(instances[at]["sr"]))
        np.testing.assert_allclose(own["next_state"], want["next_state"][:, at], atol=1e-6)
    assert len(answer["predictions"]) == 2


def test_a_served_state_can_be_loaded_at_any_batch(voice):
    (row,) = toolkit.bench(url=voice[1], shapes={"input": (1, 20)}, batch=3, duration=0.1).rows
    assert (row.batch, row.error, row.load.failures) == (3, None, 0)


def test_maps_keep_their_keys_and_a_list_of_classes_is_not_shared_out(tmp_path):
    text = """g (float[?, 2] x) => (seq(map(string, float)) chances, int64[2] classes) {
        raw = Softmax(x)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = ["keep", "drop"]>(raw)
        classes = Identity(known)
    }"""
    path, x = saved(tmp_path, text, known=np.array([7, 9])), normal(3, 2)
    want = [
        {"chances": pytest.approx(own), "classes": [7, 9]}
        for own in bare_outputs(path, x=x)["chances"]
    ]
    with toolkit.Server([path], **ANY_PORTS) as server:
        for count in (1, 2, 3):
            body = {"instances": x[:count].tolist()}
            _, answer = ask(server.url, "/v1/models/published:predict", body)
            assert answer["predictions"] == want[:count]


def test_an_exports_own_embedding_is_served_or_named(tmp_path, words):
    text = """g (int64[n, t] input_ids) => (float[n, t, 6] tokens, float[n, 6] sentence_embedding) {
        tokens = Gather(table, input_ids)
        sentence_embedding = ReduceMax<axes = [1], keepdims = 0>(tokens)
    }"""
    path = saved(tmp_path, text, table=normal(len(tiny.VOCABULARY), 6))
    want = bare_outputs(path, input_ids=np.array([tiny.tokenizer().encode("good film").ids]))
    given = {"task": "feature-extraction", "preprocess": words.description["preprocess"]}
    route, body = "/v1/models/published:predict", {"instances": ["good film"]}
    with toolkit.Server([toolkit.get(path, variant="float", **given).path], **ANY_PORTS) as server:
        _, states = ask(server.url, route, body)
        _, pooled = ask(server.url, route, body | {"parameters": {"pooling": True}})
    assert "'sentence_embedding'" in states["warnings"][0]
    assert pooled.keys() == {"predictions"}
    np.testing.assert_allclose(pooled["predictions"], want["sentence_embedding"], 1e-5)
