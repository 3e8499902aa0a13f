"""The processor of an embedding model, which puts a prompt before each text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from toolkit.bundle import Pooling
from toolkit.data import Examples
from toolkit.data.columns import SCORE_NAMES
from toolkit.errors import InputError
from toolkit.processors.text import TextProcessor
from toolkit.processors.tokenization import Row, span_of


class EmbeddingProcessor(TextProcessor):
    label_names = SCORE_NAMES

    def rows(self, examples: Examples) -> list[Row]:
        pooling = self.info.pooling or Pooling()
        texts = [*examples.inputs, *(examples.pairs or ())]
        return self.prompted_rows(texts, pooling, self.encoder.limit(pooling.max_length))[0]

    def prompted_rows(
        self, inputs: Sequence[Any], pooling: Pooling, limit: int
    ) -> tuple[list[Row], list[int]]:
        """Return a row for each text or list of token ids, and the indices of the cut ones."""
        if inputs and not isinstance(inputs[0], str):
            return self._rows_of_ids(inputs, _cased(pooling.prompt, pooling), limit)
        texts = [_cased(pooling.prompt + text, pooling) for text in inputs]
        return self.encoder.rows(texts, None, limit)

    def prompt_tokens(self, pooling: Pooling) -> int:
        """Count the tokens that come before a text's own, if it has a prompt."""
        if not pooling.prompt:
            return 0
        (encoding,) = self.encoder.encode([_cased(pooling.prompt, pooling)])
        return len(encoding.ids) - bool(self._special_tokens[1])

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer adds before and after a text."""
        (encoding,) = self.encoder.encode(["a"])
        span = span_of(encoding)
        return encoding.ids[: span.start], encoding.ids[span.stop :]

    def _rows_of_ids(
        self, inputs: Sequence[list[int]], prompt: str, limit: int
    ) -> tuple[list[Row], list[int]]:
        """Make rows of a client's token ids, which may or may not have the special tokens."""
        (before, after), size = self._special_tokens, self.encoder.tokenizer.get_vocab_size()
        prompt_ids = self.encoder.encode([prompt.rstrip()], add_special_tokens=False)[0].ids
        room, rows, cut = limit - len(before) - len(after), [], []
        for index, given in enumerate(inputs):
            if max(given) >= size:
                raise InputError(
                    f"The token id {max(given)} is not among the {size:,} of {self.info.name}.",
                    "Send texts, or ids from the model's own tokenizer. LangChain sends texts "
                    "with check_embedding_ctx_length=False.",
                )
            ids = given[len(before) :] if given[: len(before)] == before else given
            ids = prompt_ids + (
                ids[: -len(after)] if after and ids[-len(after) :] == after else ids
            )
            cut += [index] if len(ids) > room else []
            ids = [*before, *ids[:room], *after]
            rows.append(Row(ids, [0] * len(ids)))
        return rows, cut


def _cased(text: str, pooling: Pooling) -> str:
    return text.lower() if pooling.lower_case else text
