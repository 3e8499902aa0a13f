import itertools
import random

import numpy as np
import pandas
import pyarrow
import pytest

import toolkit
from tests import tiny
from toolkit.errors import InputError

TEXTS = [" ".join(["good", "film"][: 1 + row % 2] * (1 + 7 * row % 9)) for row in range(5000)]
ACIDS = list("ACDEFGHIKLMNPQRSTVWY")


def unpadded(batch):
    pairs = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [ids[mask > 0].tolist() for ids, mask in pairs]


@pytest.mark.parametrize(
    "source",
    [
        list,
        iter,
        np.array,
        lambda texts: pandas.Series(texts, index=range(len(texts), 0, -1), name="anything"),
        lambda texts: pandas.DataFrame({"id": 1, "Review": texts}),
        lambda texts: pyarrow.table({"text": texts}),
        lambda texts: {"sentence": texts},
        lambda texts: ({"text": text} for text in texts),
    ],
)
def test_every_source_gives_the_tokenizers_ids_in_order(source):
    tokenizer = tiny.tokenizer()
    found = list(toolkit.batches(source(TEXTS), tokenizer=tokenizer).map(unpadded))
    assert found == [encoding.ids for encoding in tokenizer.encode_batch(TEXTS)]


def test_batches_feed_a_model_and_carry_their_rows_and_labels(text_bundle, tmp_path):
    pandas.DataFrame({"a": TEXTS, "b": range(5000)}).to_parquet(path := tmp_path / "a.parquet")
    model = toolkit.load(text_bundle.path)
    loader = toolkit.batches(path, model, text_column="a", label_column="b", batch_size=16)
    assert all(batch.labels == tuple(map(str, batch.rows)) for batch in loader)
    assert np.mean([batch["attention_mask"].mean() for batch in loader]) > 0.98
    logits = list(loader.map(lambda batch: model.infer(batch)["logits"]))
    alone = model.infer(tiny.tokens(tiny.tokenizer().encode(TEXTS[4321]).ids))["logits"]
    np.testing.assert_allclose(logits[4321], alone[0], atol=1e-5)


def test_ungrouped_batches_keep_the_order():
    loader = toolkit.batches(TEXTS[:70], tokenizer=tiny.tokenizer(), group_by_length=False)
    assert [batch.rows.tolist() for batch in loader][1:] == [[*range(32, 64)], [*range(64, 70)]]


def test_an_endless_source_streams():
    loader = toolkit.batches(itertools.cycle(TEXTS), vocabulary=["good", "film"])
    assert len(list(itertools.islice(loader.map(unpadded), 3000))) == 3000


@pytest.mark.parametrize("form", ["list", "dict", "file"])
def test_a_vocabulary_of_ones_own(form, tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join(ACIDS))
    forms = {
        "list": ACIDS,
        "dict": {a: i for i, a in enumerate(ACIDS)},
        "file": tmp_path / "vocab.txt",
    }
    rows = [random.Random(row).choices(range(20), k=1 + row % 50) for row in range(300)]
    frame = pandas.DataFrame({"sequence": [" ".join(ACIDS[i] for i in row) for row in rows]})
    assert list(toolkit.batches(frame, vocabulary=forms[form]).map(unpadded)) == rows
    (batch,) = toolkit.batches(["A ?", "C"], vocabulary=forms[form])
    assert batch["input_ids"].tolist() == [[1, 20], [0, 21]]


def test_special_words_and_cuts():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *ACIDS]
    with pytest.warns(UserWarning, match="cut to 4 tokens; the first is row 1"):
        found = list(
            toolkit.batches(["A", "A C D"], vocabulary=vocabulary, max_length=4).map(unpadded)
        )
    assert found == [[2, 4, 3], [2, 4, 5, 3]]


def test_the_bar_counts_every_row(capsys):
    list(toolkit.batches(TEXTS, vocabulary=ACIDS, progress=True))
    assert "5000/5000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (pandas.Series(["a", None]), {}, "row 1, has nothing"),
        (pandas.DataFrame({"x": ["a"], "y": ["b"]}), {}, "'x', 'y'"),
        (["a", ("a", "b")], {}, "row 0, has nothing in the column 'text_pair'"),
        ([("a", "b", "c")], {}, "3 parts"),
        (7, {}, "cannot be read as texts"),
        (["a"], {"batch_size": 0}, "batch_size"),
        (["a"], {"vocabulary": None}, "one of model, tokenizer and vocabulary"),
        (["a"], {"vocabulary": ["a", "a"]}, "'a' twice"),
    ],
)
def test_bad_input(source, options, message):
    with pytest.raises(InputError, match=message):
        list(toolkit.batches(source, **{"vocabulary": ACIDS, **options}))
