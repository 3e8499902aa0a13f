"""The processor for the prompts of a model that generates text."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from toolkit.bundle import TOKENIZER_FILE
from toolkit.data import Columns, Examples, Feed
from toolkit.errors import InputError
from toolkit.files import value_digest
from toolkit.processors.base import IN_MEMORY
from toolkit.processors.chat import is_conversation
from toolkit.processors.text import REFERENCE_TEXTS, TextProcessor
from toolkit.processors.tokenization import read_tokenizer


class PromptProcessor(TextProcessor):
    """An input is a text, a conversation, or a sequence of token ids."""

    runs_batches_in_parallel = reads_pairs = False

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = read_tokenizer(self.bundle.path / TOKENIZER_FILE)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def check(self) -> None:
        if not (self.info.generation and self.info.text):
            raise InputError(
                f"{self.info.name} is a bare graph, which cannot generate text.",
                "Give the Hugging Face model that it was exported from.",
            )

    @classmethod
    def from_memory(cls, source: Any, columns: Columns, options: Mapping[str, Any]) -> Feed:
        if isinstance(source, list | tuple) and any(map(is_conversation, source)):
            return Feed.of(Examples(IN_MEMORY, tuple(source)))
        return super().from_memory(source, columns, options)

    @classmethod
    def is_one_input(cls, given: Any) -> bool:
        return is_conversation(given) or super().is_one_input(given)

    def digests(self, examples: Examples) -> list[str]:
        texts = (own.casefold().split() if isinstance(own, str) else own for own in examples.inputs)
        return list(map(value_digest, texts))

    def ids_of(self, text: str, *, with_special_tokens: bool = True) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=with_special_tokens).ids)

    def checked_ids(self, ids: Sequence[Any]) -> list[int]:
        count = self.tokenizer.get_vocab_size()
        if not all(isinstance(own, int) and 0 <= own < count for own in ids):
            raise InputError(
                f"A prompt is not a text, a list of messages, or token ids below {count:,}.",
                "Give one of those.",
            )
        return list(ids)

    def made_up_ids(self, length: int) -> list[int]:
        ids = self.ids_of(REFERENCE_TEXTS[2][0], with_special_tokens=False)
        return (ids * (1 + length // len(ids)))[:length]

    def write_sample(self, folder: Path, count: int, length: int | None) -> Path:
        path = folder / "sample.txt"
        path.write_text(f"{self.tokenizer.decode(self.made_up_ids(length or 128))}\n" * count)
        return path
