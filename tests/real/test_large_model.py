"""A generated model of over 2 GiB, from its checkpoint to a server, compared with transformers.

It needs about 5 GB of memory and 9 GB of disk. Nearly all of it is one embedding table, which is
the harder case: a single tensor is too large for protobuf, and for a 32-bit offset.
"""

import json
import shutil

import numpy as np
import pytest

from tests import tiny
from tests.serving.servers import ask, running

pytestmark = [pytest.mark.real, pytest.mark.slow]

NAME = "large-bert"
TEXTS = ["a warm film", "the film was not good and not funny", "dull"]
MAKE = """
import json, pathlib, sys, torch, transformers as t
folder, (words, texts) = pathlib.Path(sys.argv[1]), map(json.loads, sys.argv[2:])
torch.manual_seed(0)
rows, width = 2_110_000, 256
config = t.BertConfig(vocab_size=1, hidden_size=width, num_hidden_layers=1, num_attention_heads=4,
                      intermediate_size=512, num_labels=3, initializer_range=0.08)
model = t.BertForSequenceClassification(config).eval()
table = torch.empty(rows, width).uniform_(-0.5, 0.5)
model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table))
model.config.vocab_size = rows
# The special tokens are the table's first rows, and the words are its last, past the first 2 GiB.
vocabulary = {word: i if word[0] == "[" else rows - i for i, word in enumerate([*words, "[MASK]"])}
tokenizer = t.BertTokenizer(vocab=vocabulary)
model.save_pretrained(folder)
tokenizer.save_pretrained(folder)
scores = [model(**tokenizer(x, return_tensors="pt")).logits.softmax(-1)[0].tolist() for x in texts]
folder.with_suffix(".json").write_text(json.dumps(scores))
"""


@pytest.fixture
def checkpoint(in_torch, tmp_path, session_home):
    in_torch(MAKE, folder := tmp_path / NAME, json.dumps(tiny.VOCABULARY), json.dumps(TEXTS))
    yield folder
    for path in (folder, *session_home.glob(f"store/{NAME}-*")):
        shutil.rmtree(path)


def in_label_order(predictions):
    return [[own["score"] for own in sorted(top, key=lambda x: x["label"])] for top in predictions]


def test_a_model_over_2_gib_is_exported_quantized_run_and_served(checkpoint, cli):
    expected = np.array(json.loads(checkpoint.with_suffix(".json").read_text()))
    tolerances = {"float": 1e-4, "int8": 0.03}
    # Otherwise a model that read the wrong rows could pass.
    assert np.ptp(expected, axis=0).max() > 5 * tolerances["int8"]

    made = {name: cli("get", checkpoint, "--variant", name, "--json").json for name in tolerances}
    assert made["float"]["size_bytes"] > 2**31
    assert made["int8"]["size_bytes"] < 0.3 * made["float"]["size_bytes"]

    for variant, tolerance in tolerances.items():
        bundle = made[variant]["path"]
        predictions = cli("run", bundle, *TEXTS, "--json").json["predictions"]
        found = in_label_order(prediction["top"] for prediction in predictions)
        np.testing.assert_allclose(found, expected, atol=tolerance)
        with running(bundle, "--instances=1") as (_, url, _):
            status, body = ask(url, f"/v1/models/{NAME}:predict?top_k=3", {"instances": TEXTS})
        assert status == 200, body
        np.testing.assert_allclose(in_label_order(body["predictions"]), expected, atol=tolerance)
