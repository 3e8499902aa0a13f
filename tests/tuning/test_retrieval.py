"""`tune` on queries and documents, and the Steps that it tries for them."""

import json

import numpy as np
import pytest

import toolkit
from tests import search, topics
from tests.search import DOCUMENTS, unit, write_lines
from toolkit.bundle.cascade import Rescoring
from toolkit.data import Columns
from toolkit.data.corpora import documents_in
from toolkit.tasks import task_of
from toolkit.tasks.common.relevance import dcg, predicted_losses
from toolkit.tasks.common.retrieval import Retrieval, ranked
from toolkit.tuning import retrieval_data, retrieval_search, timing
from toolkit.tuning.rescoring import missed_points, queries_at_risk
from toolkit.tuning.retrieval_data import with_fewer_queries, with_smaller_corpus
from toolkit.tuning.split import split

# Each document repeats a few words, so its start says nearly all that the rest does.
SHORT = topics.texts(120, 7, (0, 1, 2, 3))
LONG = {f"d{at}": " ".join((text.split()[:5] * 40)[:120]) for at, text in enumerate(SHORT)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    queries = {f"q{at}": " ".join(SHORT[at].split()[:5]) for at in range(100)}
    for name, texts in (("corpus", LONG), ("queries", queries)):
        rows = (json.dumps({"_id": key, "text": text}) for key, text in texts.items())
        write_lines(folder / f"{name}.jsonl", rows)
    write_lines(folder / "qrels/train.tsv", (f"q{at} 0 d{at} 1" for at in range(90)))
    write_lines(folder / "qrels/test.tsv", (f"q{at} 0 d{at} 1" for at in range(90, 100)))
    return folder


@pytest.fixture
def tune(monkeypatch):
    """A search with few candidates, which are timed only briefly."""
    monkeypatch.setattr(retrieval_search, "_WEIGHT_RATIOS", (0.3,))
    monkeypatch.setattr(retrieval_search, "_SHORTENED_SHARES", (0.5,))
    monkeypatch.setattr(retrieval_search, "_STAGE_SHARES", (0.22,))
    monkeypatch.setattr(retrieval_data, "_RERANKING_SHARE", 0)
    monkeypatch.setattr(timing.Timer, "explore", lambda *_: None)
    measure = timing.measure_with_control
    monkeypatch.setattr(timing, "measure_with_control", lambda c, _, t: measure(c, 0.05, t))

    def run(project, folder, **options):
        options |= {"budget": 280, "backend": "onnxruntime", **project.description}
        return toolkit.tune(project.model, folder, **options)

    return run


@pytest.mark.slow
def test_an_embedder_is_gated_by_ndcg_on_the_training_queries(tune, embedder, folder):
    result = tune(embedder, folder, max_drop=3)
    assert result.metric == "ndcg@10"
    assert len(result.split.search) == len(result.split.confirm) == 30

    vectors = unit(search.vectors(embedder, LONG.values()))
    queries = [" ".join(SHORT[at].split()[:5]) for at in result.split.search]
    scores = unit(search.vectors(embedder, queries)) @ vectors.T
    ranks = (scores > scores[range(30), result.split.search][:, None]).sum(axis=1)
    (source, *_) = (row for row in result.candidates if row.name == "float")
    assert source.search.value == pytest.approx(100 * np.mean((ranks < 10) / np.log2(ranks + 2)))

    shortened = [row for row in result.candidates if row.positions]
    assert shortened and all(row.search.predicted_drop is not None for row in shortened)
    assert any(row.search.agreement < 100 for row in shortened)


@pytest.mark.slow
@pytest.mark.parametrize("cascade", [True, False])
def test_a_reranker_is_tried_as_a_cascade_unless_that_is_turned_off(
    tune, reranker, folder, cascade
):
    result = tune(reranker, folder, max_drop=20, depth=40, cascade=cascade)
    assert result.metric == "ndcg@10"
    cascades = [row for row in result.candidates if "then the best" in row.name]
    assert bool(cascades) == cascade
    for row in cascades:
        share = int(row.name.split()[-1]) / 40
        assert [(s.name, s.share) for s in row.stages] == [("excerpt", 1 - share), ("model", share)]


def test_a_first_stage_is_charged_for_the_relevant_documents_that_it_misses():
    names = [f"d{at:02}" for at in range(20)]
    short = [[names, list(range(0, -20, -1))]] * 4
    judgments = [{"d00": 1}, {"d09": 1, "d15": 0}, {"d14": 1}, {"elsewhere": 1}]
    assert queries_at_risk(short, [names] * 4, judgments) == {2}

    full = {2: ranked(dict(zip(*short[2], strict=True)) | {"d14": 5})}
    losses = np.array([0, 0, 100, 0])
    for count, expected in (14, losses.mean() + losses.std() / 2), (15, 0):
        rule = Rescoring(tokens=8, count=count, depth=20)
        assert missed_points(short, full, judgments, rule) == pytest.approx(expected)


def parts_of(bundle, folder, **options):
    return split(bundle, task_of(bundle).read_for_tuning(folder, Columns(), options), None, 0)


def test_a_corpus_that_is_cut_down_keeps_every_relevant_document(embedder_bundle, tmp_path):
    search.beir_folder(tmp_path)
    more = (json.dumps({"_id": f"x{at}", "text": f"law{at % 25}"}) for at in range(900))
    lines = (tmp_path / "corpus.jsonl").read_text().splitlines()
    write_lines(tmp_path / "corpus.jsonl", [*more, *lines])
    parts = parts_of(embedder_bundle, tmp_path)
    assert with_smaller_corpus(parts, 0.001, 900) is parts

    cut = with_smaller_corpus(parts, 1, 900)
    kept = dict(documents_in(cut.confirm.examples.corpus))
    grades = [json.loads(own) for part in (cut.search, cut.confirm) for own in part.examples.labels]
    assert len(kept) == 300 and len(grades) == 10
    assert {name for own in grades for name, grade in own.items() if grade > 0} <= kept.keys()
    words = set(" ".join([*cut.search.examples.inputs, *cut.confirm.examples.inputs]).split())
    rivals = [text for name, text in kept.items() if name not in DOCUMENTS]
    assert len(words & {*rivals}) > 2 and sum(own in words for own in rivals) > len(rivals) / 2


def test_a_reranker_calibrates_on_no_query_that_it_is_scored_on(reranker_bundle, folder):
    parts = with_fewer_queries(parts_of(reranker_bundle, folder, depth=20), 1, 900)
    assert len(parts.search) == len(parts.confirm) == 16
    scored = {*parts.search.examples.inputs, *parts.confirm.examples.inputs}
    assert len(parts.spare) == 28 and scored.isdisjoint(parts.spare.examples.inputs)
    assert len(parts.spare.examples.candidates) == 28
    assert parts.calibration.examples.pairs
    assert scored.isdisjoint([*parts.calibration.examples.inputs, *parts.training.inputs])


@pytest.mark.parametrize("noise", [0.3, 1.0, 3.0])
def test_the_predicted_loss_is_the_true_one_where_relevance_follows_the_scores(noise):
    random, names = np.random.default_rng(0), np.array(list(map(str, range(40))))
    scores = -np.sort(-random.normal(0, 3, (4000, 40)))
    relevant = (scores / 1.5 + random.gumbel(size=scores.shape)).argmax(axis=1)
    orders = np.argsort(-scores - random.normal(0, noise, scores.shape))
    gains = [sum(map(dcg, own[:, :10] == relevant[:, None])) for own in (orders, np.sort(orders))]

    floats = [dict(zip(names, own, strict=True)) for own in scores[:400]]
    judgments = [{names[at]: 1} for at in relevant[:400]]
    predicted = predicted_losses(names[orders[:400]].tolist(), floats, judgments, 10).mean()
    assert predicted == pytest.approx(1 - gains[0] / gains[1], rel=0.2, abs=0.004)


def test_the_same_losses_on_fewer_queries_give_a_higher_bound():
    floats, swapped = [["a", "b"], [3.0, 0.0]], [["b", "a"], [3.0, 0.0]]

    def bound(copies):
        answers, count = ([floats] * 9 + [swapped]) * copies, 10 * copies
        return Retrieval.predicted_loss(answers, [floats] * count, [{"a": 1}] * count)

    true_loss = 0.1 * (1 - 1 / np.log2(3))
    assert bound(1000) == pytest.approx(true_loss, rel=0.1) and bound(4) > 1.9 * true_loss
