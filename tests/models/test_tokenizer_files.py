"""Tokenizers that come without a tokenizer.json."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

import toolkit
from toolkit.errors import InputError
from toolkit.models.sources.hub import find_snapshot
from toolkit.models.sources.tokenizer_files import as_tokenizer_json

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "film", "##s", "cafe"]
TEXTS = ["Hello,  World! It's 3.14 km.", "Ünïcödé ﬁne café, 東京 и Москва 🙂", "a\tb\nc"]
CHECKPOINT = """
import sys, transformers as t
small = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
t.XLMRobertaModel(t.XLMRobertaConfig(vocab_size=250002, **small)).save_pretrained(sys.argv[1])
"""


def tokens(file, texts):
    return [own.ids for own in Tokenizer.from_file(str(file)).encode_batch(texts)]


@pytest.mark.parametrize(
    ("more", "settings", "want"),
    [
        ([], None, [2, 4, 5, 6, 3]),
        (["Film"], None, [2, 7, 5, 1, 3]),
        (["Film"], {"do_lower_case": True, "strip_accents": False}, [2, 4, 5, 1, 3]),
    ],
)
def test_a_vocab_txt_is_read_as_berts(home, tmp_path, more, settings, want):
    (tmp_path / "vocab.txt").write_text(" \r\n".join([*WORDS, *more, ""]), encoding="utf-8-sig")
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokens(as_tokenizer_json(tmp_path), ["Films café"]) == [want]


def test_another_list_of_words_is_refused(home, tmp_path):
    (tmp_path / "labels.txt").write_text("no\nyes\n")
    with pytest.raises(InputError, match=r"no line \[UNK\]"):
        as_tokenizer_json(tmp_path / "labels.txt")


def published(repository, names, folder):
    """Copy these files of a repository, and return the ids that its own tokenizer.json gives."""
    snapshot = find_snapshot(repository, None).fetch([*names, "tokenizer.json"])
    for name in names:
        shutil.copyfile(snapshot / name, folder / name)
    return tokens(snapshot / "tokenizer.json", TEXTS)


@pytest.mark.real
@pytest.mark.parametrize(
    ("repository", "names"),
    [
        ("bert-base-uncased", ["vocab.txt"]),
        ("google-bert/bert-base-cased", ["vocab.txt"]),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt", "config.json"]),
        ("FacebookAI/xlm-roberta-base", ["sentencepiece.bpe.model", "config.json"]),
    ],
)
def test_a_vocabulary_gives_the_tokens_of_the_published_tokenizer(tmp_path, repository, names):
    want = published(repository, names, tmp_path)
    assert tokens(as_tokenizer_json(tmp_path / names[0]), TEXTS) == want


def test_a_checkpoint_with_only_a_sentencepiece_model(in_torch, tmp_path):
    want = published("FacebookAI/xlm-roberta-base", ["sentencepiece.bpe.model"], tmp_path)
    in_torch(CHECKPOINT, tmp_path)
    bundle = toolkit.get(tmp_path, variant="float").bundle
    assert tokens(bundle.path / "tokenizer.json", TEXTS) == want
