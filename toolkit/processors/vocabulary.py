"""A tokenizer of the user's own words, which splits at whitespace."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from toolkit.data.text_files import read_text
from toolkit.errors import InputError

# Words in order, words with their ids, or a file of either: one word a line, or JSON.
Vocabulary = Iterable[str] | Mapping[str, int] | str | os.PathLike[str]

_FORMS = "Give a list of words, a dict of word to id, or a file with one word a line."


def whitespace_tokenizer(vocabulary: Vocabulary) -> Any:
    """The words keep their ids. [PAD] and [UNK] come after them, unless they are among them."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    ids = _ids(vocabulary)

    def known(*names: str) -> str | None:
        return next((name for name in names if name in ids), None)

    for names in (("[PAD]", "<pad>"), ("[UNK]", "<unk>")):
        ids.setdefault(known(*names) or names[0], max(ids.values()) + 1)
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=known("[UNK]", "<unk>")))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    first, last = known("[CLS]", "<cls>", "<s>"), known("[SEP]", "<eos>", "</s>")
    if first and last:
        tokenizer.post_processor = processors.BertProcessing((last, ids[last]), (first, ids[first]))
    return tokenizer


def _ids(vocabulary: Any) -> dict[str, int]:
    if isinstance(vocabulary, str | os.PathLike):
        text = read_text(path := Path(vocabulary))
        try:
            is_json = path.suffix.lower() == ".json"
            vocabulary = (
                json.loads(text) if is_json else list(map(str.strip, text.rstrip().split("\n")))
            )
        except (ValueError, RecursionError):
            raise InputError(f"{path} is not valid JSON.", _FORMS) from None
    if isinstance(vocabulary, set) or not isinstance(vocabulary, Iterable):
        raise InputError(f"A {type(vocabulary).__name__} gives no words in an order.", _FORMS)
    pairs = list(
        vocabulary.items()
        if isinstance(vocabulary, Mapping)
        else ((w, i) for i, w in enumerate(vocabulary))
    )
    for word, index in pairs:
        if not (isinstance(word, str) and word.split() == [word]):
            raise InputError(f"Word {index} of the vocabulary, {word!r}, is not one word.", _FORMS)
        if not (isinstance(index, int) and 0 <= index < 2**31):
            raise InputError(f"The id of {word!r} cannot be {index!r}.", _FORMS)
    if not pairs:
        raise InputError("The vocabulary is empty.", _FORMS)
    for side in zip(*pairs, strict=True):
        ((repeated, count),) = Counter[object](side).most_common(1)
        if count > 1:
            raise InputError(f"The vocabulary has {repeated!r} twice.", "Keep one of them.")
    return dict(pairs)
