"""The bodies of requests for embeddings and reranking, as each API defines them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from toolkit.errors import InputError, suggest
from toolkit.protocol.bodies import parse_object
from toolkit.serving.api.predictions import MAX_INSTANCES


def _as_inputs(given: Any) -> Any:
    """Put a single text, or a single list of token ids, in a list."""
    is_ids = isinstance(given, list) and given and isinstance(given[0], int)
    return [given] if isinstance(given, str) or is_ids else given


_SOME = Field(min_length=1, max_length=MAX_INSTANCES)
_TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
_Inputs = Annotated[list[str] | list[_TokenIds], _SOME, BeforeValidator(_as_inputs)]
_HINTS = {
    "input": "Send a text, a list of texts, or lists of token ids.",
    "inputs": "Send a text, a list of texts, or lists of token ids.",
    "documents": 'Send a list of texts, or of objects such as {"text": "..."}.',
}


class SearchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    model: str | None = None
    # Whether a text that is too long is cut, rather than refused.
    truncate: bool = True

    @classmethod
    def of(cls, body: bytes) -> Self:
        # Clients send null for an option that was not set.
        document = {key: value for key, value in parse_object(body).items() if value is not None}
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
        # A misspelt key explains a missing one.
        problem = min(problems, key=lambda own: own["type"] != "extra_forbidden")
        key = str(problem["loc"][0])[:100]
        if problem["type"] == "extra_forbidden":
            raise InputError(f"The key {key!r} is unknown.", suggest(key, cls.model_fields))
        if key not in document:
            raise InputError(f"The request lacks the key {key!r}.")
        if document[key] == []:
            raise InputError(f"{key!r} is an empty list.", "Send at least one text.")
        raise InputError(f"{key!r} is not valid: {problem['msg']}.", _HINTS.get(key, ""))


class EmbeddingRequest(SearchRequest):
    dimensions: PositiveInt | None = None
    normalize: bool | None = None
    prompt_name: str | None = None


class OpenAiEmbeddings(EmbeddingRequest):
    input: _Inputs
    encoding_format: Literal["float", "base64"] = "float"
    # OpenAI keeps this to trace abuse. It changes no answer.
    user: str | None = None


class TeiEmbed(EmbeddingRequest):
    inputs: _Inputs
    encoding_format: Literal["float"] = "float"
    truncation_direction: Literal["right", "Right"] = "right"


class TeiRerank(SearchRequest):
    query: str
    texts: Annotated[list[str], _SOME]
    raw_scores: bool = False
    return_text: bool = False
    truncation_direction: Literal["right", "Right"] = "right"


class CohereRerank(SearchRequest):
    query: str
    documents: Annotated[list[str | dict[str, Any]], _SOME]
    top_n: PositiveInt | None = None
    return_documents: bool = False
    rank_fields: Annotated[list[str], _SOME] = Field(default=["text"])
    max_tokens_per_doc: PositiveInt | None = None
    # A long document is cut, and never scored in several chunks.
    max_chunks_per_doc: Literal[1] = 1
    # Cohere serves urgent requests first. Here they are served in the order of their arrival.
    priority: int | None = None

    def texts(self) -> list[str]:
        return [own if isinstance(own, str) else self._text_of(own) for own in self.documents]

    def _text_of(self, document: dict[str, Any]) -> str:
        for name in self.rank_fields:
            if not isinstance(document.get(name), str):
                raise InputError(
                    f"A document has no text under {name[:100]!r}.", "Name its keys in rank_fields."
                )
        return " ".join(document[name] for name in self.rank_fields)
