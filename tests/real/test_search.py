"""Embeddings and rerankers, against sentence-transformers."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import toolkit
from tests.reference import assert_alike, checkpoint_of

pytestmark = pytest.mark.real

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million registered inhabitants.",
    "Naïve café 😀 talk in 東京!",
    "The river runs past the old mill and on to the sea. " * 6,
]
WITH_STEPS = """
import json, sys, torch, transformers
from sentence_transformers import SentenceTransformer, models
folder, vocabulary, texts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
torch.manual_seed(0)
config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2,
    intermediate_size=64, initializer_range=0.3)
transformers.BertModel(config).save_pretrained(folder + "/base")
transformers.AutoTokenizer.from_pretrained(vocabulary).save_pretrained(folder + "/base")
pooling = models.Pooling(32, pooling_mode_max_tokens=True, pooling_mode_weightedmean_tokens=True,
    pooling_mode_mean_sqrt_len_tokens=True, pooling_mode_lasttoken=True, include_prompt=False)
modules = [models.Transformer(folder + "/base", max_seq_length=128), pooling, models.Dense(160, 24),
    models.Normalize(), models.Dense(24, 16, False, torch.nn.GELU()), models.Normalize()]
prompts = {"query": "Find this: ", "document": "A page: ", "topic": "The topic of "}
SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="topic").save(
    folder + "/model", create_model_card=False)
model = SentenceTransformer(folder + "/model")
found = [model.encode(texts), model.encode_query(texts), model.encode_document(texts),
    model.encode(texts, prompt="Mine: ", truncate_dim=8)]
print(json.dumps([own.tolist() for own in found]))
"""
ENCODE = """
import json, sys
from sentence_transformers import SentenceTransformer
texts = json.loads(sys.argv[2])
print(json.dumps(SentenceTransformer(sys.argv[1]).encode(texts, prompt=sys.argv[3]).tolist()))
"""
RANK = """
import json, sys
from sentence_transformers import CrossEncoder
found = CrossEncoder(sys.argv[1]).rank(sys.argv[2], json.loads(sys.argv[3]), return_documents=True)
print(json.dumps(found, default=float))
"""


def test_dense_steps_pooling_modes_and_prompts(in_transformers_4, tmp_path):
    arguments = tmp_path, checkpoint_of("minilm"), json.dumps(TEXTS)
    wanted = json.loads(in_transformers_4(WITH_STEPS, *arguments))
    calls = [{}, {"prompt": "query"}, {"prompt": "document"}, {"prompt": "Mine: ", "dimensions": 8}]
    with toolkit.pipeline(model=tmp_path / "model", pooling=True) as embed:
        for options, want in zip(calls, wanted, strict=True):
            assert_allclose(embed(TEXTS, **options), want, atol=1e-4)


def test_e5_has_its_prompts(in_transformers_4, cli, tmp_path):
    for name, prompt in {"query": "query: ", "document": "passage: "}.items():
        output = tmp_path / "vectors.npy"
        assert cli("run", "e5-small", *TEXTS, "--prompt", name, "--output", output).code == 0
        want = in_transformers_4(ENCODE, checkpoint_of("e5-small"), json.dumps(TEXTS), prompt)
        assert_allclose(np.load(output), json.loads(want), atol=1e-4)


def test_a_cross_encoder_ranks_and_is_still_a_classifier_on_request(in_transformers_4):
    folder = checkpoint_of("ms-marco-minilm")
    want = json.loads(in_transformers_4(RANK, folder, QUERY, json.dumps(TEXTS)))
    # Its files alone show that it is a reranker.
    with toolkit.pipeline(model=folder) as rerank:
        assert_alike(rerank.rank(QUERY, TEXTS, return_documents=True), want)
    with toolkit.pipeline("text-classification", "ms-marco-minilm") as classify:
        found = classify({"text": QUERY, "text_pair": want[0]["text"]})
    assert found["score"] == pytest.approx(1 / (1 + np.exp(-want[0]["score"])), abs=1e-4)


def test_reranking_finds_scifacts_evidence(shared):
    (row,) = toolkit.evaluate("ms-marco-minilm", shared / "data/scifact", depth=5, limit=20).rows
    assert (row.metric, row.samples) == ("ndcg@10", 20)
    assert row.value > 45
