"""The bodies of requests for completions and transcriptions, as OpenAI's API defines them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from toolkit.serving.api.requests import JsonRequest, as_inputs
from toolkit.tasks.generation.generating import MAX_STOP_LENGTH, MAX_STOPS

MAX_PROMPTS = 64

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Zero = Annotated[float, Field(ge=0, le=0)]


def _joined_parts(given: Any) -> Any:
    """Join a message's parts, if all of them are texts."""
    if isinstance(given, list) and all(isinstance(own, dict) for own in given):
        texts = [own.get("text") if own.get("type") == "text" else None for own in given]
        if all(isinstance(own, str) for own in texts):
            return "\n".join(map(str, texts))
    return given


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    include_usage: bool = False


class Message(BaseModel):
    # A client may send back an answer as it got it, with keys such as `refusal`.
    model_config = ConfigDict(extra="ignore", strict=True, frozen=True)

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined_parts)]
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content,
        }


class GenerationRequest(JsonRequest):
    max_tokens: PositiveInt | None = None
    # With neither of these two, the likeliest token is taken.
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(as_inputs)] = Field(
        default=[]
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # OpenAI keeps this to trace abuse. It changes no answer.
    user: str | None = None
    # Only the usual values of these are supported.
    n: Literal[1] = 1
    frequency_penalty: _Zero = 0
    presence_penalty: _Zero = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = Field(default={})

    def task_options(self, limit: int | None) -> dict[str, Any]:
        options = {
            "max_new_tokens": limit,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": None if self.seed is None else self.seed % (1 << 31),
            "stop": self.stop,
        }
        return {name: value for name, value in options.items() if value is not None}


class OpenAiCompletion(GenerationRequest):
    prompt: Annotated[
        list[str] | list[list[int]],
        Field(min_length=1, max_length=MAX_PROMPTS),
        BeforeValidator(as_inputs),
    ]
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class OpenAiChat(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: PositiveInt | None = None
    logprobs: Literal[False] = False
    store: Literal[False] = False
    response_format: dict[Literal["type"], Literal["text"]] = Field(default={})


class OpenAiTranscription(JsonRequest):
    """The fields of a multipart form, beside `file`."""

    model_config = ConfigDict(strict=False)

    language: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: _Zero = 0
    granularity: Literal["segment"] = Field("segment", alias="timestamp_granularities[]")
    stream: Literal["false"] = "false"
