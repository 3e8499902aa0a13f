"""The bodies of requests for embeddings and reranking, as each API defines them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from toolkit.errors import InputError
from toolkit.serving.api.predictions import MAX_INSTANCES
from toolkit.serving.api.requests import JsonRequest, as_inputs

_SOME = Field(min_length=1, max_length=MAX_INSTANCES)
_TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
_Inputs = Annotated[list[str] | list[_TokenIds], _SOME, BeforeValidator(as_inputs)]


class SearchRequest(JsonRequest):
    # Whether a text that is too long is cut, rather than refused.
    truncate: bool = True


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
