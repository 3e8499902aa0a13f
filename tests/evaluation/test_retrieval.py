"""Retrieval metrics, against pytrec_eval on what bare ONNX Runtime gives."""

import json
import shutil

import numpy as np
import pytest
import pytrec_eval

import toolkit
from tests import search
from tests.search import DOCUMENTS, QUERIES, SPLITS, judged, unit, write_lines
from toolkit.data.corpora import documents_in
from toolkit.data.queries import QueryOptions, read_queries
from toolkit.errors import InputError
from toolkit.tasks.common.retrieval import Retrieval

TEST = SPLITS["test"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return search.beir_folder(tmp_path_factory.mktemp("beir"))


def trec_eval(qrels, run):
    def mean(measure, own):
        found = pytrec_eval.RelevanceEvaluator(qrels, {measure}).evaluate(own)
        return 100 * np.mean([scores[measure.replace(".", "_")] for scores in found.values()])

    first_ten = {
        query: dict(sorted(own.items(), key=lambda item: item[::-1], reverse=True)[:10])
        for query, own in run.items()
    }
    metrics = mean("ndcg_cut.10", run), mean("recall.100", run), mean("recip_rank", first_ten)
    return pytest.approx(dict(zip(Retrieval.metrics, metrics, strict=True)), abs=1e-6)


def values(row):
    return {name: estimate.value for name, estimate in row.metrics.items()}


def cosine_run(queries, documents, names):
    scores = (unit(np.array(queries, float)) @ unit(np.array(documents, float)).T).tolist()
    return {q: dict(zip(DOCUMENTS, own, strict=True)) for q, own in zip(names, scores, strict=True)}


def reranked(reranker, candidates):
    def scores(query, names):
        found = search.logits(reranker, QUERIES[query], map(DOCUMENTS.get, names))
        return dict(zip(names, found, strict=True))

    return {query: scores(query, names) for query, names in candidates.items()}


def evaluate(project, data, **options):
    return toolkit.evaluate(project.model, data, **project.description, **options)


@pytest.mark.parametrize("split", SPLITS)
def test_an_embedders_metrics_are_trec_evals_with_its_prompts(embedder, folder, split):
    qrels, prompts = SPLITS[split], {"query_prompt": "law ", "document_prompt": "food "}
    (row,) = evaluate(embedder, folder, split=split, **prompts).rows
    queries = search.vectors(embedder, (f"law {QUERIES[name]}" for name in qrels))
    documents = search.vectors(embedder, (f"food {text}" for text in DOCUMENTS.values()))
    assert values(row) == trec_eval(qrels, cosine_run(queries, documents, qrels))
    assert (row.metric, row.samples) == ("ndcg@10", len(qrels))
    assert 0 < row.low < row.value < row.high


def test_a_variants_queries_are_also_scored_in_floats_index(embedder, folder, cli, home):
    bundle = toolkit.get(embedder.model, variant="float", **embedder.description).bundle
    arguments = ("eval", bundle.path, "--data", folder, "--variant", "int8")
    (row,) = cli(*arguments, "--json").json["rows"]
    with toolkit.pipeline(model=bundle.path, variant="int8", pooling=True) as int8:
        queries = int8([QUERIES[name] for name in TEST])
    run = cosine_run(queries, search.vectors(embedder, DOCUMENTS.values()), TEST)
    mixed = row["on_baseline_index"]
    assert {name: own["value"] for name, own in mixed["metrics"].items()} == trec_eval(TEST, run)

    indexes = {file: file.stat().st_ino for file in home.glob("corpora/*.vectors")}
    again = cli(*arguments)
    assert "in the index of onnxruntime float" in again.out
    assert "Indexing" not in again.err
    assert len(indexes) == 2
    assert indexes == {file: file.stat().st_ino for file in indexes}


def test_without_judgments_the_top_tens_are_compared(embedder, folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("qrels"))
    result = evaluate(embedder, bare, variant="pruned", prune=0.7, calibration=folder)
    (row,) = result.rows
    pairs = zip(row.predicted, result.baseline.predicted, strict=True)
    overlap = 10 * np.mean([len({*ours[:10]} & {*theirs[:10]}) for ours, theirs in pairs])
    assert (row.metric, row.samples) == ("agreement", len(QUERIES))
    assert row.value == pytest.approx(overlap)
    assert row.value < 100


def test_a_ruined_ranking_fails_every_metric_and_the_agreement():
    sound = [[[f"d{at}", *map(str, range(99))]] for at in range(30)]
    ruined, labels = [[[f"x{n}" for n in range(100)]]] * 30, [{f"d{at}": 1} for at in range(30)]
    for metric in Retrieval.metrics:
        assert Retrieval.score(sound, labels)[metric].points == 100
        assert Retrieval.score(ruined, labels)[metric].points == 0
    assert Retrieval.agreement(ruined, sound).points == 0
    assert Retrieval.agreement([[list("abcd")]], [[list("dcba")]]).points == 0


def test_a_reranker_reorders_a_runs_best_candidates(reranker, folder, tmp_path):
    names = {query: [f"d{at + 25 * n}" for n in range(6)] for at, query in enumerate(TEST)}
    lines = (f"{q} Q0 {d} 1 {-n} mine" for q, own in names.items() for n, d in enumerate(own))
    run = write_lines(tmp_path / "run.txt", sorted(lines))
    (row,) = evaluate(reranker, folder, candidates=run, depth=4).rows
    best = {query: own[:4] for query, own in names.items()}
    assert values(row) == trec_eval(TEST, reranked(reranker, best))


def test_with_no_run_the_candidates_are_bm25s(reranker, folder):
    (row,) = evaluate(reranker, folder, depth=5, limit=20).rows
    assert (row.samples, set(map(len, row.predicted))) == (20, {5})
    queries = read_queries(folder, QueryOptions(depth=5), "test", reranks=True)
    # A query is the start of one document.
    assert sum(f"d{at}" in own for at, own in enumerate(queries.candidates)) > 20


def test_graded_pairs_are_grouped_by_their_queries(embedder, reranker, tmp_path):
    qrels = {query: TEST[query] for query in list(TEST)[1:]}
    rows = (f"{QUERIES[query]},{DOCUMENTS[name]},{grade}" for query, name, grade in judged(qrels))
    pairs = write_lines(tmp_path / "pairs.csv", ["query,passage,label", *sorted(rows)])
    assert values(evaluate(reranker, pairs).rows[0]) == trec_eval(qrels, reranked(reranker, qrels))
    texts = [QUERIES[name] for name in qrels], DOCUMENTS.values()
    run = cosine_run(*(search.vectors(embedder, own) for own in texts), qrels)
    run = {query: {name: run[query][name] for name in own} for query, own in qrels.items()}
    assert values(evaluate(embedder, pairs).rows[0]) == trec_eval(qrels, run)


def test_pairs_that_share_few_queries_are_not_ranked_among_themselves(embedder, reranker, tmp_path):
    rows = [f"{QUERIES[query]},{DOCUMENTS[f'd{at}']},1" for at, query in enumerate(QUERIES)]
    lines = ["query,passage,label", *rows, f"{QUERIES['q0']},law1 law2,0"]
    pairs = write_lines(tmp_path / "pairs.csv", lines)
    assert evaluate(reranker, pairs, variant="int8").rows[0].metric == "agreement"
    (row,) = evaluate(embedder, pairs).rows
    assert (row.samples, set(map(len, row.predicted))) == (40, {41})
    assert row.value < 100


def test_a_pipe_is_read_once(embedder_bundle, reranker_bundle, cli):
    rows = (f"{QUERIES[query]},{DOCUMENTS[name]},{grade}\n" for query, name, grade in judged(TEST))
    text = "query,passage,label\n" + "".join(list(rows)[4:])
    for bundle in (embedder_bundle, reranker_bundle):
        ran = cli("eval", bundle.path, "--data", "/dev/stdin", "--json", input=text)
        assert ran.json["rows"][0]["samples"] == len(TEST) - 1


def test_calibration_avoids_the_test_queries_or_says_so(folder, tmp_path, caplog):
    own = shutil.copytree(folder, tmp_path / "own")
    dev = (own / "qrels/train.tsv").rename(own / "qrels/dev.tsv")
    assert len(read_queries(own, QueryOptions(), "train", reranks=False)) == len(SPLITS["train"])
    dev.unlink()
    assert len(read_queries(own, QueryOptions(), "train", reranks=False)) == len(TEST)
    assert "only test queries" in caplog.text


def content(folder, **options):
    found = read_queries(folder, QueryOptions(**options), "test", reranks=False)
    return found.inputs, list(map(json.loads, found.labels)), list(documents_in(found.corpus))


@pytest.mark.parametrize(
    ("name", "header", "form"),
    [
        ("qrels.txt", [], "{} 0 {} {}"),
        ("qrels.test.tsv", [], "{}\t0\t{}\t{}\r"),
        ("qrels/test.csv", ["\ufeffScore;Query ID;Doc ID"], "{2};{0};{1}"),
        ("qrels/test.jsonl", [], '{{"query-id": "{}", "corpus-id": "{}", "score": {}}}'),
    ],
)
def test_trecs_files_are_read_as_beirs(folder, tmp_path, name, header, form):
    write_lines(tmp_path / "collection.tsv", map("\t".join, DOCUMENTS.items()))
    write_lines(tmp_path / "queries.tsv", map("\t".join, QUERIES.items()))
    write_lines(tmp_path / name, [*header, *(form.format(*row) for row in judged(TEST))])
    assert content(tmp_path) == content(folder)


@pytest.mark.parametrize(
    ("option", "lines", "message"),
    [
        ("qrels", ["q0 0 d0 high"], "line 1, has 'high' in place of a number"),
        ("qrels", ["q0 d0"], "has 2 fields"),
        ("qrels", ["q0 d0 1", "q0 d0 2"], "line 2, .* a second, different number"),
        ("qrels", ["nobody d0 1"], "names queries that .* 'nobody'"),
        ("qrels", ["q0 nothing 1"], "none of the corpus's documents"),
        ("candidates", ["q0 Q0 nothing 1 1 a"], "names documents that .* 'nothing'"),
        ("candidates", ["q30 Q0 d0 1 1 a"], "none of the queries"),
    ],
)
def test_files_that_do_not_fit_are_named(folder, tmp_path, option, lines, message):
    with pytest.raises(InputError, match=message):
        content(folder, **{option: write_lines(tmp_path / "own.txt", lines)})


def test_options_and_models_that_do_not_fit_are_named(embedder, text_bundle, folder):
    with pytest.raises(InputError, match=r"no file for the split 'dev'.*qrels/test.tsv"):
        evaluate(embedder, folder, split="dev")
    with pytest.raises(InputError, match="--split is for a folder of queries"):
        evaluate(embedder, folder / "queries.jsonl", split="test")
    with pytest.raises(InputError, match="holds queries and a corpus"):
        toolkit.evaluate(text_bundle.path, folder)
