"""The options of an embedding, and reranking, against what bare ONNX Runtime gives."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import toolkit
from tests import search
from tests.search import expit, unit, write_lines
from toolkit.errors import InputError
from toolkit.models.sources.checkpoints import task_of_checkpoint
from toolkit.tasks.common.pooling_files import read_pooling

TEXTS = list(search.DOCUMENTS.values())[:12]
QUERY = "food1 law2"


@pytest.fixture(scope="module")
def embed(embedder_bundle):
    with toolkit.pipeline(model=embedder_bundle.path, return_tensors=True) as own:
        yield own


def test_an_option_of_the_embedding_asks_for_one_and_none_gives_the_states(embedder, embed):
    states = search.states(embedder, TEXTS[0])
    assert_allclose(embed(TEXTS[0])[0], states, atol=1e-5)
    assert_allclose(embed(TEXTS[0], pooling="max"), states.max(axis=0), atol=1e-5)
    assert_allclose(embed(TEXTS[0], pooling=1), states.mean(axis=0), atol=1e-5)
    want = unit(search.vectors(embedder, [f"law {TEXTS[0]}"])[0, :8])
    assert_allclose(embed(TEXTS[0], prompt="law ", dimensions=8, normalize=True), want, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "median"}, "Use one of mean, cls"),
        ({"dimensions": 33}, "have 32 dimensions"),
        ({"pooling": False, "prompt": "a: "}, "prompt is for embeddings"),
    ],
)
def test_options_that_cannot_hold_are_refused(embed, options, message):
    with pytest.raises(InputError, match=message):
        embed(TEXTS[0], **options)


def test_a_word_that_names_no_prompt_is_pointed_out(embed):
    with pytest.warns(UserWarning, match="no prompt named 'querry'"):
        embed(TEXTS[0], prompt="querry")
    with pytest.warns(UserWarning, match="files have no query prompt"):
        embed(TEXTS[0], prompt="query")


def test_the_options_are_saved_and_can_be_overruled_again(embedder, embedder_bundle, cli, tmp_path):
    options = ["--pooling", "cls", "--normalize", "--query-prompt", "law ", "--prompt", "query"]
    saved, output = tmp_path / "saved", tmp_path / "vectors.npy"
    get = "get", "model", embedder_bundle.path, "--variant", "float", "--output", saved
    assert cli(*get, *options).code == 0
    texts = write_lines(tmp_path / "texts.txt", TEXTS * 200)

    def run(*more):
        assert cli("run", saved, texts, "--output", output, *more).code == 0
        return np.load(output)

    def first_states(prompt):
        return np.array([search.states(embedder, prompt + text)[0] for text in TEXTS] * 200)

    assert_allclose(run(), unit(first_states("law ")), atol=1e-5)
    assert_allclose(run("--no-normalize", "--prompt", ""), first_states(""), atol=1e-5)
    # The tokens' states never had a prompt.
    (found,) = cli("run", saved, TEXTS[0], "--no-pooling", "--json").json["predictions"]
    assert_allclose(found["states"], search.states(embedder, TEXTS[0]), atol=1e-5)
    cli("run", saved, texts, "--no-pooling", "--output", output).refused(2, ".npy file holds")
    assert np.load(output).shape == (2400, 32)


def test_pooling_without_a_mode_is_still_a_flag(embedder_bundle, text_bundle, cli):
    ran = cli("run", embedder_bundle.path, "--no-pooling", "--pooling", TEXTS[0], "--json")
    assert [(own["input"], len(own["embedding"])) for own in ran.json["predictions"]] == [
        (TEXTS[0], 32)
    ]
    assert "'avg' is not a mode" in cli("run", embedder_bundle.path, "--pooling", "avg", "law").err
    cli("run", text_bundle.path, "good", "--no-normalize").refused(2, "for embedding models")


def test_a_repository_of_onnx_files_brings_its_steps_and_prompts(embedder, tmp_path):
    random = np.random.default_rng(0)
    matrix, bias = (random.normal(0, 0.2, shape).astype(np.float32) for shape in ((6, 32), 6))
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3": "Normalize"}
    for name, content in {
        "config.json": {"architectures": ["BertModel"], "vocab_size": 113},
        "modules.json": [{"path": path, "type": f"a.{kind}"} for path, kind in kinds.items()],
        "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
        "2_Dense/config.json": {},
        "config_sentence_transformers.json": {
            "prompts": {"topic": "This is ", "query": ""},
            "default_prompt_name": "topic",
        },
    }.items():
        write_lines(tmp_path / name, [json.dumps(content)])
    weights = tmp_path / "2_Dense/model.safetensors"
    save_file({"linear.weight": matrix, "linear.bias": bias}, weights)
    for file in (embedder.model, embedder.description["preprocess"]):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    found = toolkit.pipeline(model=tmp_path, file="embedder.onnx", pooling=True)(TEXTS[0])
    pooled = search.states(embedder, f"This is {TEXTS[0]}")[3:].mean(axis=0)
    assert_allclose(found, unit(np.tanh(matrix @ pooled + bias)), atol=1e-5)
    weights.unlink()
    assert read_pooling(tmp_path, tmp_path).unsupported == "the file 2_Dense/model.safetensors"


def test_a_reranker_has_cross_encoders_methods(reranker, reranker_bundle):
    want = expit(search.logits(reranker, QUERY, TEXTS))
    with toolkit.pipeline(model=reranker_bundle.path) as rerank:
        assert_allclose(rerank.predict([[QUERY, text] for text in TEXTS]), want, atol=1e-5)
        assert rerank.predict((QUERY, TEXTS[3])) == pytest.approx(want[3], abs=1e-5)
        assert rerank({"query": QUERY, "document": TEXTS[3]})["score"] == pytest.approx(want[3])
        assert rerank.rank(QUERY, iter(TEXTS), top_k=3, return_documents=True) == [
            {"corpus_id": at, "score": pytest.approx(want[at], abs=1e-5), "text": TEXTS[at]}
            for at in np.argsort(-want)[:3]
        ]
        assert rerank.rank(QUERY, []) == []
        with pytest.raises(InputError, match="needs a query"):
            rerank(TEXTS)


def test_run_ranks_the_documents_of_every_chunk(reranker, cli, tmp_path):
    scores = search.logits(reranker, QUERY, TEXTS)
    worst, *_, second, best = np.array(TEXTS)[np.argsort(scores)]
    texts = [second, *[worst] * 2500, best]
    rows = (json.dumps({"corpus_id": f"n{at}", "text": text}) for at, text in enumerate(texts))
    arguments = ["run", reranker.model, "--preprocess", reranker.description["preprocess"]]
    arguments += [write_lines(tmp_path / "documents.jsonl", rows), "--query", QUERY, "--top-k", 2]
    found = cli(*arguments, "--keep-columns", "corpus_id", "--json").json["predictions"]
    assert [(own["input_corpus_id"], own["corpus_id"], own["input"]) for own in found] == [
        ("n2501", 2501, best),
        ("n0", 0, second),
    ]
    assert found[0]["score"] == pytest.approx(expit(max(scores)), abs=1e-5)
    assert f"score {found[0]['score']:.4f}, document 2501" in cli(*arguments).out
    assert cli(*arguments, "--output", tmp_path / "best.parquet").code == 0


def test_a_checkpoint_is_a_reranker_if_cross_encoder_saved_it_with_one_score(tmp_path):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    write_lines(tmp_path / "config.json", [json.dumps(config)])
    assert task_of_checkpoint(tmp_path, "own", None).name == "text-classification"
    write_lines(tmp_path / "config_sentence_transformers.json", ['{"model_type": "CrossEncoder"}'])
    task = task_of_checkpoint(tmp_path, "own", None)
    assert task.name == "reranking"
    with pytest.raises(InputError, match="has 2 classes"):
        task.head.describe(tmp_path, tmp_path, SimpleNamespace(num_labels=2))


def test_a_model_with_classes_is_no_reranker(text_bundle):
    with pytest.raises(InputError, match="one score for each pair"):
        toolkit.pipeline("reranking", text_bundle.path)
    with pytest.raises(InputError, match="Only a reranker"):
        toolkit.pipeline(model=text_bundle.path).rank(QUERY, TEXTS)
