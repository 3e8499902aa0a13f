"""Shortened embeddings, a reranker's cascade, and int8 rows that share a batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import toolkit
from tests import search, topics
from tests.search import expit, with_step
from tests.serving.servers import ANY_PORTS, ask
from toolkit.models.steps.search import Rescore, Shorten
from toolkit.processors.runner import BatchRunner
from toolkit.processors.tokenization import Row
from toolkit.tasks.common.excerpts import excerpts

# No document has a word of the query, so each one's excerpt is its start.
QUERY = "food law"
DOCUMENTS = [" ".join(topics.texts(3, seed, (0, 1, 2, 3))) for seed in range(70)] + ["law1"]


def start(text, words):
    return " ".join(text.split()[:words])


@pytest.fixture(scope="module")
def cascade(reranker_bundle):
    return with_step(reranker_bundle, Rescore(tokens=4, count=5, depth=20))


def expected_scores(reranker, documents, count):
    scores = np.array(search.logits(reranker, QUERY, [start(own, 4) for own in documents]))
    best = np.argsort(-scores)[:count]
    scores[best] = search.logits(reranker, QUERY, [documents[at] for at in best])
    return expit(scores), set(best)


def test_a_shortened_model_embeds_the_start_and_still_gives_every_state(embedder, embedder_bundle):
    text = DOCUMENTS[0]
    with toolkit.pipeline(model=with_step(embedder_bundle, Shorten(8)).path) as embed:
        assert len(embed(text)[0]) == len(search.states(embedder, text)) > 8
        with pytest.warns(UserWarning, match="cut to 8 tokens"):
            found = embed([text], pooling=True)
    assert_allclose(found, search.vectors(embedder, [start(text, 6)]), atol=1e-5)


@pytest.mark.parametrize(
    ("documents", "top_k", "rescored"), [(20, None, 5), (71, None, 18), (20, 9, 9), (4, None, 4)]
)
def test_a_cascade_rescores_the_best_documents(reranker, cascade, documents, top_k, rescored):
    texts = DOCUMENTS[-documents:]
    scores, exact = expected_scores(reranker, texts, rescored)
    with toolkit.pipeline(model=cascade.path) as rerank:
        found = rerank.rank(QUERY, texts, top_k, batch_size=8)
    assert [own["corpus_id"] for own in found] == np.argsort(-scores)[:top_k].tolist()
    for own in found:
        assert own["score"] == pytest.approx(scores[own["corpus_id"]], abs=1e-5)
        is_whole = own["corpus_id"] in exact or texts[own["corpus_id"]] == "law1"
        assert own["stage"] == ("model" if is_whole else "excerpt")


def test_an_excerpt_has_the_start_and_the_surroundings_of_the_rarest_matches():
    def row(document):
        return Row([1, 7, 8, 2, *document, 2], [0] * 4 + [1] * (len(document) + 1))

    first = [*range(100, 110), 8, *range(110, 120), 7, *range(120, 130)]
    rows = [row(first), row([8, 9]), row([8, 9]), row([])]
    found = excerpts(rows, 4, 1, 7)
    assert found == [row([100, 101, 118, 119, 7, 120, 121]), *rows[1:]]


def test_pairs_are_always_scored_in_full(reranker, cascade):
    with toolkit.pipeline(model=cascade.path) as rerank:
        found = rerank.predict([(QUERY, own) for own in DOCUMENTS])
    assert_allclose(found, expit(search.logits(reranker, QUERY, DOCUMENTS)), atol=1e-5)


def test_a_cascade_is_served_and_evaluated(reranker, reranker_bundle, cascade, tmp_path):
    texts = DOCUMENTS[:20]
    with toolkit.Server([cascade.path], **ANY_PORTS) as server:
        found = ask(server.url, "/v2/rerank", {"query": QUERY, "documents": texts})[1]["results"]
    scores = np.sort(expected_scores(reranker, texts, 5)[0])[::-1]
    assert_allclose([own["relevance_score"] for own in found], scores, atol=1e-5)

    data = search.beir_folder(tmp_path)
    (row,) = toolkit.evaluate(cascade.path, data, baseline=reranker_bundle.path, depth=30).rows
    assert 30 < row.agreement < 100


def test_int8_rows_of_different_lengths_share_a_batch_and_keep_their_answers(
    embedder_bundle, monkeypatch
):
    texts, shapes, run = [start(DOCUMENTS[n], n) for n in range(3, 11)], [], BatchRunner.run

    def watched(self, batches, *counts):
        batches = list(batches)
        shapes.extend(inputs["input_ids"].shape for _, inputs in batches)
        return run(self, batches, *counts)

    monkeypatch.setattr(BatchRunner, "run", watched)
    with toolkit.pipeline(model=embedder_bundle.path, variant="int8", pooling=True) as embed:
        together, alone = embed(texts), [embed(text) for text in texts]
    assert shapes == [(4, 8), (4, 12), *[(1, 8)] * 4, *[(1, 12)] * 4]
    assert_array_equal(together, alone)


@pytest.mark.slow
def test_a_distilled_embedder_stays_in_the_vector_space(embedder, embedder_bundle, tmp_path):
    file = search.write_lines(tmp_path / "texts.txt", topics.texts(600, 1, (0, 1, 2, 3)))
    student = toolkit.get(embedder_bundle.path, variant="distilled", calibration=file).bundle
    assert student.info.pruning.ratio >= 0.5
    with toolkit.pipeline(model=student.path, pooling=True) as embed:
        ours, theirs = search.unit(np.array(embed(DOCUMENTS))), search.vectors(embedder, DOCUMENTS)
    assert (ours * search.unit(theirs)).sum(axis=1).min() > 0.97


def test_a_long_call_runs_batches_side_by_side_with_the_same_vectors(embedder, embedder_bundle):
    texts = DOCUMENTS * 5
    model = toolkit.load(embedder_bundle.path, threads=2)
    with toolkit.pipeline(model=model, pooling=True) as embed:
        embed(texts[:3])
        assert model._on_one_thread is None
        assert_allclose(embed(texts), search.vectors(embedder, texts), atol=1e-5)
        assert model._on_one_thread.threads == 1
