"""The OpenAPI description of the HTTP routes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from toolkit import __version__
from toolkit.protocol.tensors import DTYPES, MAX_RANK


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Any
    summary: str
    # The names of the schemas of its body and of its answer.
    takes: str | None = None
    gives: str = "Object"
    is_open: bool = False


def _object(required: str = "", **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required.split()}


def _list(items: Any, **more: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, **more}


def _named(schema: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{schema}"}


_TEXT, _ANY = {"type": "string"}, {"type": "object"}
_PORT = {
    "name": _TEXT,
    "datatype": {"enum": list(DTYPES)},
    "shape": _list({"type": "integer"}, maxItems=MAX_RANK),
}
_SCHEMAS = {
    "Object": _ANY,
    "Error": _object("error", error=_TEXT),
    "Port": _object("name datatype shape", **_PORT),
    "Tensor": _object("name datatype shape", **_PORT, parameters=_ANY, data=_list({})),
    "Model": _object(
        "name platform",
        name=_TEXT,
        versions=_list(_TEXT),
        platform=_TEXT,
        inputs=_list(_named("Port")),
        outputs=_list(_named("Port")),
    ),
    "InferRequest": _object(
        "inputs",
        id=_TEXT,
        parameters=_ANY,
        inputs=_list(_named("Tensor")),
        outputs=_list(_object("name", name=_TEXT, parameters=_ANY)),
    ),
    "InferResponse": _object(
        "model_name outputs",
        model_name=_TEXT,
        model_version=_TEXT,
        parameters=_ANY,
        id=_TEXT,
        outputs=_list(_named("Tensor")),
    ),
    "PredictRequest": _object("instances", instances=_list({}, minItems=1), parameters=_ANY),
    "PredictResponse": _object("predictions", predictions=_list({}), warnings=_list(_TEXT)),
    "Index": _list(_object("name", name=_TEXT, version=_TEXT, state=_TEXT, reason=_TEXT)),
}
_BINARY = {"schema": {"type": "string", "contentMediaType": "application/octet-stream"}}
_OTHER_BODIES = {"InferRequest": "application/octet-stream", "PredictRequest": "image/*"}


def description(routes: Iterable[Route], has_key: bool) -> dict[str, Any]:
    def json_of(schema: str) -> dict[str, Any]:
        return {"application/json": {"schema": _named(schema)}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        content = (
            {"text/plain": {"schema": _TEXT}} if route.gives == "Text" else json_of(route.gives)
        )
        operation: dict[str, Any] = {
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _TEXT}
                for name in re.findall(r"{(\w+)}", route.path)
            ],
            "responses": {
                "200": {"description": "Done.", "content": content},
                "default": {"description": "Refused or failed.", "content": json_of("Error")},
            },
            "security": [{"key": []}] if has_key and not route.is_open else [],
        }
        if route.takes:
            operation["requestBody"] = {
                "content": json_of(route.takes) | {_OTHER_BODIES[route.takes]: _BINARY}
            }
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "toolkit", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": _SCHEMAS,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
