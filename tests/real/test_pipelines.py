"""The zoo's pipelines on real text, against Hugging Face's libraries."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.stats import spearmanr

import toolkit
from tests.reference import assert_alike, call, checkpoint_of
from toolkit.data import read_texts
from toolkit.data.columns import SCORE_NAMES, TAG_NAMES

pytestmark = pytest.mark.real

ODD = [
    "Lovely.",
    "A naïve, joyless slog 😞👨‍👩‍👧 by Zoë Müller of São Paulo",
    "東京 and Москва were fine, said Angela Merkel; القاهرة was not.",
    "  spaces\tand\nlines, [SEP] and e\u0301 in New   York ",
]


@pytest.fixture(scope="module")
def article(shared):
    """Its paragraphs, each with its questions."""
    return json.loads((shared / "data/squad/dev.json").read_text())["data"][0]["paragraphs"]


@pytest.fixture(scope="module")
def long_text(article):
    return " 😀 ".join(paragraph["context"] for paragraph in article[:9])


def test_text_classification(as_transformers, long_text):
    pair = {"text": "I liked it.", "text_pair": "It was dire."}
    calls = [
        call(ODD[0]),
        call(""),
        call(ODD, batch_size=2),
        call(ODD[1], top_k=None),
        call(ODD[1], top_k=1),
        call(ODD, top_k=2, function_to_apply="sigmoid"),
        call(inputs=ODD[:1], function_to_apply="none"),
        call(pair),
        call([pair, pair], top_k=None),
        call([long_text, ODD[2]], truncation=True),
        call({"text": long_text, "text_pair": long_text[:900]}, truncation=True, max_length=65),
    ]
    as_transformers("sentiment-analysis", "distilbert-sst2", calls)
    as_transformers("text-classification", "distilbert-sst2", calls[:3], top_k=None)


def test_question_answering(as_transformers, article, long_text):
    asked = [{"question": p["qas"][0]["question"], "context": p["context"]} for p in article[:12]]
    late = {"question": asked[8]["question"], "context": long_text}
    odd = {"question": "Who said it?", "context": " ".join(ODD)}
    calls = [
        call(**asked[0]),
        call(asked),
        call(asked[:1]),
        call(asked[1], top_k=3),
        call(question=[own["question"] for own in asked[:2]], context=asked[0]["context"], top_k=2),
        call(**late, top_k=3),
        call(**late, max_seq_len=100, doc_stride=30, max_answer_len=4, align_to_words=False),
        call(**odd, top_k=2, handle_impossible_answer=True),
    ]
    found = as_transformers("question-answering", "distilbert-squad", calls)[5][0]
    assert long_text[found["start"] : found["end"]] == found["answer"]
    assert found["start"] > 3000


def test_entities(as_transformers, long_text):
    ways = ("none", "simple", "first", "average", "max")
    calls = [
        call(ODD[1]),
        call(ODD[2], ignore_labels=[]),
        *(call([*ODD, long_text[:1500]], aggregation_strategy=way) for way in ways),
        call(long_text, aggregation_strategy="first", stride=64),
        call(["Jean", "Valjean", "left", "Toulon"], is_split_into_words=True),
    ]
    as_transformers("ner", "bert-ner", calls)


def test_entities_are_found_to_the_end_of_any_text(long_text):
    text, tag = f"{long_text} Then Marie Curie flew to Warsaw.", toolkit.pipeline("ner")
    found = tag(text, aggregation_strategy="first")
    assert [text[own["start"] : own["end"]] for own in found[-2:]] == ["Marie Curie", "Warsaw"]
    tokens = tag(text, ignore_labels=[])
    assert len(tokens) > 1200
    assert [own["index"] for own in tokens] == list(range(1, len(tokens) + 1))
    assert "".join(text[own["start"] : own["end"]] for own in tokens) == "".join(text.split())


EMBED = """
import json, sys
from sentence_transformers import SentenceTransformer
print(json.dumps(SentenceTransformer(sys.argv[1]).encode(json.loads(sys.argv[2])).tolist()))
"""


def test_features(as_transformers, in_transformers_4, long_text):
    calls = [call(ODD[0]), call(ODD), call(long_text, truncation=True)]
    as_transformers("feature-extraction", "minilm", calls)
    texts = [*ODD, long_text]
    want = json.loads(in_transformers_4(EMBED, checkpoint_of("minilm"), json.dumps(texts)))
    with pytest.warns(UserWarning, match="1 of 5 texts were cut to 256 tokens"):
        assert_alike(toolkit.pipeline("feature-extraction", pooling=True)(texts), want)


def test_zero_shot(as_transformers):
    labels = ["travel", "cooking", "film"]
    calls = [
        call(ODD[2], labels),
        call(ODD[:2], candidate_labels="travel, film", multi_label=True),
        call(sequences=ODD[1], candidate_labels=["sad"], hypothesis_template="It is {}!"),
    ]
    as_transformers("zero-shot-classification", "bart-mnli", calls)


def test_images(as_transformers, shared):
    paths = list(map(str, sorted((shared / "data/imagenet/calib").glob("*/*"))[::400]))
    want = as_transformers(
        "image-classification", "resnet50", [call(paths[0]), call(paths, top_k=2)]
    )
    classify = toolkit.pipeline("image-classification")
    with Image.open(paths[0]) as image:
        pixels = np.asarray(image)
        forms = [image, pixels, pixels.transpose(2, 0, 1), pixels / 255]
        assert_alike(
            [*map(classify, forms), *classify(forms), *classify(pixels[None])], want[:1] * 9
        )


@pytest.mark.parametrize("task", ["sentiment-analysis", "ner", "feature-extraction"])
def test_an_int8_answer_does_not_depend_on_its_neighbours(task, shared):
    texts = list(read_texts(shared / "data/sst2/dev.tsv").inputs[:60])
    run = toolkit.pipeline(task, variant="int8")
    assert_alike(run(texts), [run([text])[0] for text in texts], tolerance=1e-6)


def test_no_torch_is_in_the_process():
    script = (
        "import sys; from toolkit import pipeline; print(pipeline('sentiment-analysis', onnx=True)"
        "('Lovely.')[0]['label'], {'torch', 'transformers', 'pandas'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("POSITIVE set()\n", "")


SCORE = """
import json, sys
from seqeval.metrics import f1_score
from transformers.data.metrics.squad_metrics import compute_exact, compute_f1
kind, found, right = json.load(open(sys.argv[1]))
def mean(score):
    return sum(max(score(r, a) for r in own) for a, own in zip(found, right)) / len(found)
scores = [f1_score(right, found)] if kind == "tags" else [mean(compute_f1), mean(compute_exact)]
print(json.dumps(scores))
"""


def their_scores(in_transformers_4, folder, *spec):
    (folder / "spec.json").write_text(json.dumps(spec))
    return [100 * value for value in json.loads(in_transformers_4(SCORE, folder / "spec.json"))]


def test_eval_scores_answers_as_squad_does(shared, in_transformers_4, tmp_path):
    result = toolkit.evaluate(
        "distilbert-squad", shared / "data/squad/dev.json", limit=80, variant="int8"
    )
    row, answers = result.baseline, [own[0] for own in result.baseline.predicted]
    want = their_scores(in_transformers_4, tmp_path, "answers", answers, result.expected)
    assert [row.metrics[name].value for name in ("f1", "exact_match")] == pytest.approx(want)
    assert 75 < row.low < row.value < row.high
    assert result.rows[0].agreement > 90


def test_eval_scores_entities_as_seqeval_does(shared, in_transformers_4, tmp_path):
    path = shared / "data/wikigold/wikigold.conll.txt"
    row = toolkit.evaluate("bert-ner", path, limit=150).rows[0]
    right = [tags.split() for tags in read_texts(path, label_names=TAG_NAMES).sample(150).labels]
    found = [["O"] * len(tags) for tags in right]
    for tags, spans in zip(found, row.predicted, strict=True):
        for first, end, kind in spans:
            tags[first:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - first - 1)
    assert [row.value] == pytest.approx(
        their_scores(in_transformers_4, tmp_path, "tags", found, right)
    )
    assert row.value > 65


def test_eval_ranks_similarities_as_scipy_does(shared):
    path = shared / "data/stsb/dev.tsv"
    row = toolkit.evaluate("minilm", path, limit=300).rows[0]
    pairs = read_texts(path, label_names=SCORE_NAMES).sample(300)
    embed = toolkit.pipeline("feature-extraction", pooling=True)
    cosines = (np.array(embed(pairs.inputs)) * np.array(embed(pairs.pairs))).sum(axis=1)
    want = 100 * spearmanr(cosines, list(map(float, pairs.labels))).statistic
    assert 80 < row.low < row.value == pytest.approx(want, abs=0.01)


def test_eval_of_zero_shot_and_of_entailment(shared, cli):
    sentences = ["--data", shared / "data/sst2/dev.tsv", "--limit", 12, "--json"]
    cli("eval", "bart-mnli", *sentences).refused(2, "--label-map 0=negative")
    named = cli("eval", "bart-mnli", *sentences, "--label-map", "0=negative,1=positive").json
    pairs = toolkit.evaluate("bart-mnli", shared / "data/mnli/dev_matched.jsonl", limit=12)
    assert min(named["rows"][0]["value"], pairs.rows[0].value) >= 75


def test_a_hub_model_brings_its_own_pooling(in_transformers_4, session_home):
    name = "sentence-transformers/all-MiniLM-L12-v2"
    embed = toolkit.pipeline(model=name, pooling=True)
    assert embed.bundle.info.pooling.max_length == 128
    (folder,) = session_home.glob("downloads/*--all-MiniLM-L12-v2/snapshots/*")
    assert_alike(embed(ODD), json.loads(in_transformers_4(EMBED, folder, json.dumps(ODD))))
