"""The routes for embeddings and reranking, by plain HTTP and by their real clients."""

import base64
import json

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from numpy.testing import assert_allclose

import toolkit
from tests import search, topics
from tests.search import expit, unit
from tests.serving.servers import ANY_PORTS, ask

TEXTS = list(search.DOCUMENTS.values())[:6]
QUERY, LONG = "food1 law2", "law3 " * 50
KEY = {"Authorization": "Bearer secret"}
CLIENTS = """
import json, os, sys
os.environ |= {"LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1"}
import cohere, openai
from langchain_openai import OpenAIEmbeddings
url, query, texts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
client = openai.OpenAI(base_url=url + "/v1", api_key="secret")
answer = client.embeddings.create(model="embedder", input=texts)
try:
    client.embeddings.create(model="other", input="a")
except openai.NotFoundError as error:
    code = error.code
chain = OpenAIEmbeddings(
    model="embedder", base_url=url + "/v1", api_key="secret", check_embedding_ctx_length=False)
asked = dict(model="reranker", query=query, documents=texts, top_n=2)
first = cohere.Client("secret", base_url=url).rerank(**asked, return_documents=True).results
second = cohere.ClientV2("secret", base_url=url).rerank(**asked).results
print(json.dumps({
    "openai": [own.embedding for own in answer.data],
    "langchain": [*chain.embed_documents(texts[:-1]), chain.embed_query(texts[-1])],
    "models": [own.id for own in client.models.list()],
    "code": code,
    "v1": [own.document.text for own in first],
    "v2": [own.relevance_score for own in second],
}))
"""


@pytest.fixture(scope="module")
def server(embedder_bundle, reranker_bundle, text_bundle):
    options = {"variant": "float", "max_length": 32}
    embedder = toolkit.get(embedder_bundle.path, query_prompt="law ", **options).bundle
    reranker = toolkit.get(reranker_bundle.path, **options).bundle
    models = [embedder.path, reranker.path, text_bundle.path]
    with toolkit.Server(models, api_key="secret", **ANY_PORTS) as own:
        yield own


@pytest.fixture(scope="module")
def post(server):
    return lambda path, **body: ask(server.url, path, body, KEY)


def test_openais_form(post, embedder):
    texts = list(search.DOCUMENTS.values())
    status, answer = post("/v1/embeddings", model="embedder", input=texts, user="me")
    want = search.vectors(embedder, texts)
    assert (status, answer["object"], answer["model"]) == (200, "list", "embedder")
    assert [own["index"] for own in answer["data"]] == list(range(len(texts)))
    assert_allclose([own["embedding"] for own in answer["data"]], want, atol=1e-5)
    assert answer["usage"]["total_tokens"] == topics.encode(texts)["attention_mask"].sum()
    _, answer = post("/v1/embeddings", input=texts[0], encoding_format="base64", dimensions=5)
    found = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
    assert_allclose(found, want[0, :5], atol=1e-5)


def test_token_ids_give_their_texts_vector_with_or_without_special_tokens(post, embedder):
    ids = topics.tokenizer().encode(TEXTS[0]).ids
    _, answer = post("/v1/embeddings", input=[ids, ids[1:-1]], prompt_name="query")
    want = search.vectors(embedder, [f"law {TEXTS[0]}"] * 2)
    assert_allclose([own["embedding"] for own in answer["data"]], want, atol=1e-5)
    assert len(post("/v1/embeddings", input=ids)[1]["data"]) == 1


def test_hugging_faces_client(server, embedder):
    client = InferenceClient(server.url, provider="hf-inference", token="secret")
    found = client.feature_extraction(TEXTS[0], normalize=True, prompt_name="query")
    assert_allclose(found, unit(search.vectors(embedder, [f"law {TEXTS[0]}"])), atol=1e-5)
    info = client.get_endpoint_info()
    assert (info["model_id"], info["max_input_length"]) == ("embedder", 32)
    assert client.health_check()
    client.close()


def test_the_forms_of_reranking(post, server, reranker):
    logits = np.array(search.logits(reranker, QUERY, TEXTS))
    best = np.argsort(-logits).tolist()
    assert post("/rerank", query=QUERY, texts=TEXTS, raw_scores=True, return_text=True)[1] == [
        {"index": at, "score": pytest.approx(logits[at], abs=1e-5), "text": TEXTS[at]}
        for at in best
    ]
    documents = [{"body": text, "id": at} for at, text in enumerate(TEXTS)]
    more = {"rank_fields": ["body"], "top_n": 1, "return_documents": True}
    (found,) = post("/v1/rerank", query=QUERY, documents=documents, **more)[1]["results"]
    assert found["document"] == documents[found["index"]] == documents[best[0]]
    _, answer = post("/v2/rerank", query=QUERY, documents=TEXTS[:1], max_tokens_per_doc=2)
    (want,) = expit(search.logits(reranker, QUERY, [" ".join(TEXTS[0].split()[:2])]))
    assert answer["results"][0]["relevance_score"] == pytest.approx(want, abs=1e-5)
    assert "reranker" in ask(server.url, "/info?model=reranker", headers=KEY)[1]["model_type"]


def test_a_long_text_is_cut(post, embedder):
    want = search.vectors(embedder, ["law3 " * 30])
    assert_allclose(post("/embed", inputs=LONG)[1], want, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"input": ["a", LONG], "truncate": False}, 400, "Input 1 is longer"),
        ("/v1/embeddings", {"input": []}, 400, "empty list"),
        ("/v1/embeddings", {"input": ["a", 1]}, 400, "'input' is not valid"),
        ("/v1/embeddings", {"input": [[5, 90_000]]}, 400, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"inputs": "a"}, 400, "Did you mean 'input'"),
        ("/v1/embeddings", {"input": "a", "dimensions": 99}, 400, "have 32 dimensions"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "No model named 'other'"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, 400, "needs an embedding model"),
        ("/embed", {"inputs": "a", "prompt_name": "queery"}, 400, "Did you mean 'query'"),
        ("/embed", {"inputs": [[5] * 31], "truncate": False}, 400, "the 32 tokens"),
        ("/rerank", {"query": "a", "texts": [LONG], "truncate": False}, 400, "is longer"),
        ("/rerank?model=words", {"query": "a", "texts": ["b"]}, 400, "needs a reranker"),
        ("/v2/rerank", {"documents": ["b"]}, 400, "lacks the key 'query'"),
        ("/v2/rerank", {"query": "a", "documents": []}, 400, "empty list"),
        ("/v1/rerank", {"query": "a", "documents": [{"id": 1}]}, 400, "no text under 'text'"),
    ],
)
def test_a_bad_request_says_why_in_its_apis_form(post, path, body, status, cause):
    found, answer = post(path, **body)
    text = answer["error"]["message"] if path == "/v1/embeddings" else answer["error"]
    assert (found, cause in text) == (status, True), text


def test_the_key_and_the_metrics_cover_the_routes(server, post):
    def answered():
        _, stats = ask(server.url, "/v2/models/embedder/stats", headers=KEY)
        return stats["model_stats"][0]["inference_count"]

    for path in ("/v1/embeddings", "/embed", "/", "/rerank", "/v1/rerank", "/v2/rerank"):
        assert ask(server.url, path, {})[0] == 401
    assert (ask(server.url, "/info")[0], ask(server.url, "/health")[0]) == (401, 200)
    before = answered()
    post("/embed", inputs=TEXTS)
    assert answered() == before + len(TEXTS)


def test_the_real_clients(in_search_clients, server, embedder, reranker):
    found = json.loads(in_search_clients(CLIENTS, server.url, QUERY, json.dumps(TEXTS)))
    for client in ("openai", "langchain"):
        assert_allclose(found[client], search.vectors(embedder, TEXTS), atol=1e-5)
    assert (found["models"], found["code"]) == (
        ["embedder", "reranker", "words"],
        "model_not_found",
    )
    scores = expit(search.logits(reranker, QUERY, TEXTS))
    best = np.argsort(-scores)[:2]
    assert found["v1"] == [TEXTS[at] for at in best]
    assert_allclose(found["v2"], scores[best], atol=1e-5)
