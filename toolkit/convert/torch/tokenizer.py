"""Making a tokenizer.json of a tokenizer's older files. This runs in the torch build."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.errors import InputError, explain, first_words


@contextmanager
def reading_sentencepiece() -> Iterator[None]:
    """Let transformers convert a SentencePiece model without the sentencepiece package.

    Its converter asks for that package, but parses the file with protobuf alone.
    """
    from importlib import import_module
    from unittest.mock import patch

    with patch.object(import_module("transformers.convert_slow_tokenizer"), "requires_backends"):
        yield


def converted_tokenizer(folder: Path) -> str:
    """Return the text of a tokenizer.json for the tokenizer that a folder holds."""
    from transformers import AutoTokenizer

    try:
        with reading_sentencepiece():
            tokenizer = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("its vocabulary is not under the name that its class expects.")
        return str(tokenizer.backend_tokenizer.to_str())
    except Exception as error:
        raise explain(error) or InputError(
            f"The tokenizer in {folder} could not be read: {first_words(error)}",
            "Put the model's config.json and tokenizer_config.json beside it, or give "
            "--preprocess a tokenizer.json.",
        ) from error
