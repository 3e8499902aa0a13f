"""A tiny embedding model, a tiny reranker, and a data set in BEIR's layout to search."""

import json

import numpy as np
from onnx import numpy_helper

from tests import tiny, topics
from toolkit.hardware import detect
from toolkit.models.recipes import apply_steps
from toolkit.models.steps.step import StepContext

DOCUMENTS = {f"d{at}": text for at, text in enumerate(topics.texts(150, 3, (0, 1, 2, 3)))}
# Copies of one text have equal scores, which trec_eval orders by their ids.
DOCUMENTS |= {f"copy{at}": DOCUMENTS["d0"] for at in range(3)}
QUERIES = {f"q{at}": " ".join(DOCUMENTS[f"d{at}"].split()[:3]) for at in range(40)}
QRELS = {
    f"q{at}": {f"d{at}": 2, f"d{at + 50}": 1, f"d{at + 100}": 0, f"d{at + 1}": -1}
    for at in range(40)
}
SPLITS = {"test": dict(list(QRELS.items())[:25]), "train": dict(list(QRELS.items())[25:])}


def _described(model, path, task):
    topics.tokenizer().save(str(tokenizer := path.with_name("tokenizer.json")))
    return tiny.Project(tiny.save(model, path), {"task": task, "preprocess": tokenizer})


def embedder(folder):
    model = topics.network()
    del model.graph.node[-3:]
    model.graph.initializer.remove(next(w for w in model.graph.initializer if w.name == "head"))
    model.graph.output[0].CopyFrom(
        tiny.helper.make_tensor_value_info("x4", 1, ["batch", "length", 32])
    )
    return _described(model, folder / "embedder.onnx", "feature-extraction")


def reranker(folder):
    model = topics.network()
    (head,) = (own for own in model.graph.initializer if own.name == "head")
    weights = np.random.default_rng(5).normal(0, 1, (32, 1)).astype(np.float32)
    head.CopyFrom(numpy_helper.from_array(weights, "head"))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    return _described(model, folder / "reranker.onnx", "reranking")


def states(project, text):
    return tiny.bare_run(project.model, topics.encode([text]))[0]


def vectors(project, texts):
    return np.array([states(project, text).mean(axis=0) for text in texts])


def logits(project, query, documents):
    return [tiny.bare_run(project.model, topics.encode([(query, d)])).item() for d in documents]


def expit(values):
    return 1 / (1 + np.exp(-np.asarray(values)))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def judged(qrels):
    return [(query, name, grade) for query, own in qrels.items() for name, grade in own.items()]


def beir_folder(folder):
    def document(name, text):
        title, rest = text.split(" ", 1)
        return json.dumps({"_id": name, "title": title, "text": rest, "metadata": {}})

    write_lines(folder / "corpus.jsonl", map(document, DOCUMENTS, DOCUMENTS.values()))
    queries = (json.dumps({"_id": name, "text": text}) for name, text in QUERIES.items())
    write_lines(folder / "queries.jsonl", queries)
    for split, qrels in SPLITS.items():
        rows = [("query-id", "corpus-id", "score"), *judged(qrels)]
        write_lines(folder / f"qrels/{split}.tsv", ("\t".join(map(str, row)) for row in rows))
    return folder


def with_step(bundle, step):
    return apply_steps(bundle, [step], StepContext(bundle, (detect(),)))
