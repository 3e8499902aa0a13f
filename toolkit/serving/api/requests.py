"""Validating the body of a request that follows another server's API."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from toolkit.errors import InputError, suggest
from toolkit.protocol.bodies import parse_object

_HINTS = {
    "input": "Send a text, a list of texts, or lists of token ids.",
    "inputs": "Send a text, a list of texts, or lists of token ids.",
    "prompt": "Send a text, a list of texts, or lists of token ids.",
    "documents": 'Send a list of texts, or of objects such as {"text": "..."}.',
    "messages": 'Send a list such as [{"role": "user", "content": "..."}], with texts only.',
}


def as_inputs(given: Any) -> Any:
    """Put a single text, or a single list of token ids, in a list."""
    is_ids = isinstance(given, list) and given and isinstance(given[0], int)
    return [given] if isinstance(given, str) or is_ids else given


class JsonRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    model: str | None = None

    @classmethod
    def of(cls, body: bytes) -> Self:
        return cls.of_document(parse_object(body))

    @classmethod
    def of_document(cls, given: Mapping[str, Any]) -> Self:
        # Clients send null for an option that was not set.
        document = {key: value for key, value in given.items() if value is not None}
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
        # A misspelt key explains a missing one.
        problem = min(problems, key=lambda own: own["type"] != "extra_forbidden")
        key = str(problem["loc"][0])[:100]
        if problem["type"] == "extra_forbidden":
            unknown = str(problem["loc"][-1])[:100]
            raise InputError(f"The key {unknown!r} is unknown.", suggest(unknown, cls.model_fields))
        if key not in document:
            raise InputError(f"The request lacks the key {key!r}.")
        if document[key] == []:
            raise InputError(f"{key!r} is an empty list.", "Send at least one text.")
        raise InputError(f"{key!r} is not valid: {problem['msg']}.", _HINTS.get(key, ""))
