"""The settings of models that hear speech or generate text."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from toolkit.bundle.record import Record

ModelKind = Literal["decoder", "encoder-decoder", "whisper"]


class Generation(Record):
    """How to prompt a model that an engine runs, and where its answer ends."""

    kind: ModelKind
    end_ids: tuple[NonNegativeInt, ...] = ()
    # The token that every answer of an encoder-decoder model must start with, as BART's do.
    first_id: NonNegativeInt | None = None
    chat_template: str | None = None
    # The tokens that a chat template may name, such as `bos_token`.
    special_tokens: dict[str, str] = Field(default={})
    # The text that asks T5 for a task, by names such as `summarization` and `translation_en_to_de`.
    prefixes: dict[str, str] = Field(default={})
    # The values that the model's own files, or `tune`, give to some of the task's options.
    defaults: dict[str, int | float] = Field(default={})
    # The bytes of its tables of embeddings, of which a step of decoding reads only a row.
    table_bytes: NonNegativeInt = 0
    # If the model has a shortlist of output tokens: the start of the prompts that it was made for.
    shortlist_prefix: tuple[NonNegativeInt, ...] | None = None
    # The silence that Whisper's encoder sees after a clip. With None, it fills 30 seconds.
    padding_seconds: NonNegativeFloat | None = None


class AudioSettings(Record):
    """How sound becomes a model's input, and for a CTC model, how its classes become text."""

    sample_rate: PositiveInt = 16_000
    # Whether the samples are scaled to a mean of 0 and a variance of 1.
    normalize: bool = False
    blank: NonNegativeInt = 0
    word_delimiter: str = "|"
    # The classes that stand for no text, such as `<s>`.
    unwritten: tuple[NonNegativeInt, ...] = ()
