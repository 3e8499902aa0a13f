"""The OpenAPI description of the HTTP routes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic.json_schema import models_json_schema

from toolkit import __version__
from toolkit.protocol.tensors import DTYPES, MAX_RANK
from toolkit.serving.api.generation_requests import (
    OpenAiChat,
    OpenAiCompletion,
    OpenAiTranscription,
)
from toolkit.serving.api.search_requests import CohereRerank, OpenAiEmbeddings, TeiEmbed, TeiRerank


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    # The names of the schemas of its request and of its response.
    takes: str | None
    gives: str
    # Whether it needs no API key.
    is_open: bool


def _object(required: str, **properties: Any) -> dict[str, Any]:
    """Return the schema of an object. `required` is a list of names, separated by spaces."""
    return {"type": "object", "properties": properties, "required": required.split()}


def _list(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _reference(schema: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{schema}"}


_TEXT, _ANY = {"type": "string"}, {"type": "object"}
_TENSOR_METADATA = {
    "name": _TEXT,
    "datatype": {"enum": list(DTYPES)},
    "shape": _list({"type": "integer"}) | {"maxItems": MAX_RANK},
}
_SCHEMAS = {
    "Object": _ANY,
    "List": _list({}),
    # OpenAI's clients get an object with the text under `message`.
    "Error": _object("error", error={"type": ["string", "object"]}),
    "Port": _object("name datatype shape", **_TENSOR_METADATA),
    "Tensor": _object("name datatype shape", **_TENSOR_METADATA, parameters=_ANY, data=_list({})),
    "Model": _object(
        "name platform",
        name=_TEXT,
        versions=_list(_TEXT),
        platform=_TEXT,
        inputs=_list(_reference("Port")),
        outputs=_list(_reference("Port")),
    ),
    "InferRequest": _object(
        "inputs",
        id=_TEXT,
        parameters=_ANY,
        inputs=_list(_reference("Tensor")),
        outputs=_list(_object("name", name=_TEXT, parameters=_ANY)),
    ),
    "InferResponse": _object(
        "model_name outputs",
        model_name=_TEXT,
        model_version=_TEXT,
        parameters=_ANY,
        id=_TEXT,
        outputs=_list(_reference("Tensor")),
    ),
    "PredictRequest": _object("instances", instances=_list({}) | {"minItems": 1}, parameters=_ANY),
    "PredictResponse": _object("predictions", predictions=_list({}), warnings=_list(_TEXT)),
    "Index": _list(_object("name", name=_TEXT, version=_TEXT, state=_TEXT, reason=_TEXT)),
}
_BODIES = (OpenAiEmbeddings, TeiEmbed, TeiRerank, CohereRerank, OpenAiChat, OpenAiCompletion)
_BINARY = {"schema": {"type": "string", "contentMediaType": "application/octet-stream"}}
_OTHER_BODIES = {"InferRequest": "application/octet-stream", "PredictRequest": "image/*"}


def _content(schema: str) -> dict[str, Any]:
    if schema == "Text":
        return {"text/plain": {"schema": _TEXT}}
    if schema == "OpenAiTranscription":
        return {"multipart/form-data": {"schema": _reference(schema)}}
    return {"application/json": {"schema": _reference(schema)}}


def _body_schemas() -> dict[str, Any]:
    bodies: list[Any] = [(own, "validation") for own in (*_BODIES, OpenAiTranscription)]
    _, found = models_json_schema(bodies, ref_template="#/components/schemas/{model}")
    schemas: dict[str, Any] = found["$defs"]
    schemas["OpenAiTranscription"]["properties"]["file"] = _BINARY["schema"]
    return schemas


def describe(routes: Iterable[Route], needs_key: bool) -> dict[str, Any]:
    """Return the OpenAPI document for these routes."""
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation: dict[str, Any] = {
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _TEXT}
                for name in re.findall(r"{(\w+)}", route.path)
            ],
            "responses": {
                "200": {"description": "Done.", "content": _content(route.gives)},
                "default": {"description": "Refused or failed.", "content": _content("Error")},
            },
            "security": [{"key": []}] if needs_key and not route.is_open else [],
        }
        if route.takes:
            other = {_OTHER_BODIES[route.takes]: _BINARY} if route.takes in _OTHER_BODIES else {}
            operation["requestBody"] = {"content": _content(route.takes) | other}
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "toolkit", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": _SCHEMAS | _body_schemas(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
